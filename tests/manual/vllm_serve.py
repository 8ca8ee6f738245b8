"""Starts a server with each of vLLM's command lines, and chats: python -m tests.manual.vllm_serve [MODEL]"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import openai

from tests.cli.vllm_lines import LINES, words_of
from tests.worlds.processes import wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def answer(line: str, model: str, folder: Path) -> str:
    log = folder / "log"
    command = [
        sys.executable,
        "-m",
        "tp_engine.entrypoints.cli",
        "serve",
        *words_of(line, model, folder),
        "--port",
        "0",
    ]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, cwd=folder) as server:
        try:
            wait_until(lambda: "ready at" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            url = re.search(r"listening on (http://[\d.]+:\d+)", log.read_text())[1]
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="0123", max_retries=5)
            name = client.models.list().data[0].id
            reply = client.chat.completions.create(model=name, messages=QUESTION, max_tokens=8, temperature=0)
        finally:
            server.terminate()
    assert server.returncode == 0, log.read_text()
    return reply.choices[0].message.content


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    for line in LINES:
        with tempfile.TemporaryDirectory() as folder:
            print(f"tp-engine serve {line}\n    {answer(line, model, Path(folder))!r}", flush=True)
