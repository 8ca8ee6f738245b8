import re
import subprocess
import sys

from tests.server.running import ENVIRONMENT

# The command, with Ctrl-C pressed as the first answer begins. From outside, it might come after the end.
INTERRUPTED = """
import signal, sys
from tp_engine.entrypoints.cli.main import main

def write_and_interrupt(text):
    if text:
        del sys.stdout.write
        sys.stdout.write(text)
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.stdout.write = write_and_interrupt
sys.exit(main())
"""


def test_a_piped_conversation_reuses_its_cache_stops_on_ctrl_c_and_outgrows_its_context(model):
    flags = "--device cpu --tokens_per_block 4 --max_new_tokens 400 --ignore_eos --temperature 1 --seed 1"
    arguments = ["chat", "--model", model, "--system", "Be brief.", "--log_level", "error", *flags.split()]
    lines = ["one", "two", "x" * 3000, "y" * 1400, "/reset", "three", "/exit", "never read"]
    chat = subprocess.run(
        [sys.executable, "-c", INTERRUPTED, *arguments],
        input="\n".join(lines).encode(),
        capture_output=True,
        env=ENVIRONMENT,
    )
    answers = chat.stdout.decode(errors="replace")
    notes = chat.stderr.decode()
    stopped, second, refused, forgotten, _, afresh = notes.splitlines()
    assert stopped.endswith("stopped]")
    assert "tokens/s" in second and "cut off at max_new_tokens" in second
    assert int(re.search(r"(\d+) of \d+ prompt tokens reused", second)[1]) >= 32
    assert "not answered" in refused and "maximum context length is 2048" in refused
    assert "outgrew the context of 2048 tokens" in forgotten
    assert int(re.search(r"of (\d+) prompt", afresh)[1]) < 50
    assert not re.search("[\x00-\x08\x0b-\x1f]", answers)
    assert chat.returncode == 1
