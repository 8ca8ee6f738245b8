"""Runs the engine with its folders full or read-only: `make bad-disks`. It needs root, and takes minutes.

Each case has a mount namespace of its own, so no other process sees its mounts. Every case must give the
tokens and logprobs of a run on a healthy disk.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.tiny import tiny_model

REQUEST = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0, "logprobs": True}
FUNCTIONS = """
set -e
read_only() { mount --rbind "$1" "$1"; mount -o remount,bind,ro "$1"; }
full() { mount -t tmpfs -o size=64k tmpfs "$1"; cat /dev/zero > "$1/filler" 2> /dev/null || true; }
"""
# The name of each case, the shell commands that set it up, more flags, and what the log must say.
CASES = [
    ("a healthy disk", "", "", ""),
    (
        "everything read-only but a new /dev/shm, with no home",
        'mount -t tmpfs tmpfs /dev/shm; read_only "$PWD"; read_only /tmp; mount -o remount,bind,ro /; '
        'cd "$PWD"; export HOME=/nonexistent; unset XDG_CACHE_HOME NUMBA_CACHE_DIR',
        "",
        "",
    ),
    (
        "full caches, temporary folder and statistics",
        'full "$SPARE"; export XDG_CACHE_HOME="$SPARE" NUMBA_CACHE_DIR="$SPARE" TMPDIR="$SPARE"; '
        "mount -t tmpfs tmpfs /var/tmp; read_only /tmp",
        '--stats "$SPARE/stats.json"',
        "The statistics are",
    ),
    ("a full /dev/shm", "full /dev/shm", "", "/dev/shm is full"),
    ("a full log", "exec 2> /dev/full", "", ""),
]


def answer(folder, setup, flags):
    """The result's tokens and logprobs, or None, and the log."""
    generate = (
        f'exec "$0" -m tp_engine.entrypoints.cli generate "$MODEL" --tp_size 2 --input "$INPUT" {flags}'
    )
    variables = {"MODEL": folder / "model", "INPUT": folder / "input.jsonl", "SPARE": folder / "spare"}
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", "\n".join([FUNCTIONS, setup, generate]), sys.executable],
        env=os.environ | {name: str(path) for name, path in variables.items()},
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        return None, f"{done.stderr}exit status {done.returncode}"
    result = json.loads(done.stdout)
    return (result["output_ids"], result["logprobs"]), done.stderr


def main():
    failures = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny_model(folder / "model")
        (folder / "spare").mkdir()
        (folder / "input.jsonl").write_text(json.dumps(REQUEST))
        expected = None
        for case, setup, flags, logged in CASES:
            result, log = answer(folder, setup, flags)
            expected = expected or result
            passed = result is not None and result == expected and logged in log
            print("ok  " if passed else "FAIL", case, flush=True)
            if not passed:
                print(log, flush=True)
                failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
