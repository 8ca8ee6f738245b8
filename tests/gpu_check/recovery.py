"""The pause after a killed rank, under Llama-3.1-8B's shapes with 64 open streams. It needs a whole card."""

import json
import logging
import sys
import tempfile
from pathlib import Path

from tp_engine import LLM
from tp_engine.benchmarks.compare import gpu_suite
from tp_engine.benchmarks.recovery_pause import measure
from tp_engine.kernels.cases.verdict import Check
from tp_engine.planner.spare import has_standby_room

TARGET_SECONDS = 1
TOKENS = 64
# Changes to the config, the engine's options, the number of streams, and their context.
SIZES = {
    "tiny": (gpu_suite.TINY_SHAPE, gpu_suite.TINY_LIMITS | {"device": "cpu"}, 4, 100),
    "full": ({}, {"max_seq_len": 4096, "max_batch_size": 64}, 64, 1000),
}


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.text = ""

    def emit(self, record):
        self.text += f"{record.getMessage()}\n"


def main(size, more_options="{}"):
    changes, options, streams, context = SIZES[size]
    options = options | json.loads(more_options)
    config = json.loads((gpu_suite.SHAPES / gpu_suite.LARGE / "config.json").read_text()) | changes
    log = Lines()
    logging.getLogger("tp_engine").addHandler(log)
    logging.getLogger("tp_engine").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with LLM(folder, random_weights=True, tp_size=1, spare_world=True, **options) as llm:
            has_room = has_standby_room(llm.engine.plan, on_cpu=size == "tiny")
            (pause,) = measure(llm, streams, context, TOKENS)
    print(log.text, file=sys.stderr)
    was_kept = has_room and "has taken over the weights and the KV cache" in log.text
    print(Check(was_kept, "a spare that stood by took over the weights and the KV cache"))
    print(
        Check(pause.seconds < TARGET_SECONDS, f"{streams} streams, {pause}. The target is {TARGET_SECONDS} s")
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
