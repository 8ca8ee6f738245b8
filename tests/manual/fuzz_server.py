"""Sends deep, wide and self-referring requests to every route of a server that this starts on loopback.

    python -m tests.manual.fuzz_server [--requests 10000] [--seed 0] [--template qwen3_5_think]

The front runs under a cap on memory. It must not die or grow, no reply may be a 500, /live must answer within
a second, and a bystander's stream must not change. To send request N alone, give --first N --requests 1.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.chat.published import published_templates
from tests.fuzz.siege import Siege
from tests.server.running import serving
from tests.tiny import tiny_model

MAX_SIZE = 100_000  # Repeats of one part, which makes bodies of up to the server's limit of 8 MiB.
MAX_PROBE_SECONDS = 1.0
MAX_GROWTH = 64 * 2**20  # From the second quarter of the run to its last. The first fills the caches.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--template", default="qwen3_5_think", choices=published_templates())
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model(Path(folder, "model"), max_position_embeddings=4096)
        (model / "chat_template.jinja").write_text(published_templates()[flags.template])
        log = Path(folder, "log")
        with serving(
            model, log, "--tp_size 1 --max_seq_len 4096 --max_tokens_in_paged_kvcache 32768"
        ) as server:
            server.logged("serving tiny")
            found = Siege(server, flags.seed, MAX_SIZE).run(range(flags.first, flags.first + flags.requests))
            server.idle()
        if tracebacks := log.read_text().split("Traceback")[1:]:
            endings = {traceback.split("\ntp-engine")[0][-1200:] for traceback in tracebacks}
            found.faults += [f"The log has a traceback: {ending}" for ending in list(endings)[:10]]

    samples = found.front_memory or [0]
    quarters = [median(samples[len(samples) * index // 4 :][: len(samples) // 4 + 1]) for index in range(4)]
    print(f"Statuses: {dict(found.statuses)}")
    print(f"The front's median memory in each quarter, in MiB: {[round(size / 2**20) for size in quarters]}")
    print(f"Its peak: {max(samples) / 2**20:.0f} MiB")
    print(f"The slowest of {len(samples)} probes of /live: {found.slowest_probe:.2f} s")
    print(f"The bystander's streams: {found.bystander_texts.total()}")
    if found.slowest_probe > MAX_PROBE_SECONDS:
        found.faults.append("/live was too slow.")
    if quarters[3] - quarters[1] > MAX_GROWTH:
        found.faults.append("The front grew.")
    print("\n".join(found.faults) or "No faults.")
    return 1 if found.faults else 0


if __name__ == "__main__":
    sys.exit(main())
