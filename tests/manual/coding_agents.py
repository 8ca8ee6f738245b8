"""Claude Code and Codex themselves each finish a task against the HTTP server, over a scripted model.

npm install --prefix FOLDER @anthropic-ai/claude-code @openai/codex
python -m tests.manual.coding_agents FOLDER/node_modules/.bin/claude FOLDER/node_modules/.bin/codex

Each program gets an empty home folder and the settings that docs/agents.md gives.
"""

import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from tests.server.scripted import KEY, LIMITS, scripted_server
from tests.server.scripts import template
from tp_engine.frontend.chat.tool_calls.call_writer import write_calls
from tp_engine.frontend.chat.tool_calls.formats import QWEN3_CODER

CONTEXT = 400_000  # The scripted model's tokens are single bytes.
TEXT = 'héllo "you"'
REASONING = "Let me see.\n</think>\n\n"
DONE = f"{REASONING}All done."
CODEX_CONFIG = """model = "{model}"
model_provider = "tp-engine"
model_context_window = {context}

[model_providers.tp-engine]
name = "tp-engine"
base_url = "{url}/v1"
env_key = "TP_ENGINE_API_KEY"
"""
# Under the name of one of OpenAI's models, Codex also offers its custom tools and its tool search.
MODELS = ["local", "gpt-5.5"]


def calls(**arguments_by_name):
    made = [{"function": {"name": name, "arguments": given}} for name, given in arguments_by_name.items()]
    return REASONING + write_calls(QWEN3_CODER, made)


def claude_code(program, url, home, work):
    """Each of these returns a command, its environment, and what the model writes."""
    settings = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": MODELS[0],
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODELS[0],
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    script = [
        calls(Write={"file_path": f"{work}/a.txt", "content": f"{TEXT}\n"}),
        calls(Bash={"command": "cat a.txt"}, Read={"file_path": f"{work}/a.txt"}),
        calls(ToolSearch={"query": "select:NotebookEdit", "max_results": 1}),
        calls(NotebookEdit={"notebook_path": f"{work}/absent.ipynb", "new_source": "1"}),
    ]
    return [program, "-p", "Make a file.", "--allowedTools", "Bash,Write,Read"], settings, script


def codex(program, url, home, work, model=MODELS[0]):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=model, context=CONTEXT, url=url))
    script = [
        calls(exec_command={"cmd": f"echo '{TEXT}' > a.txt"}),
        calls(goals__get_goal={}, exec_command={"cmd": "cat a.txt"}),
    ]
    command = [program, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Make a file."]
    return command, {"TP_ENGINE_API_KEY": KEY}, script


def codex_with_all_its_tools(program, url, home, work):
    command, settings, _ = codex(program, url, home, work, MODELS[1])
    script = [
        calls(apply_patch={"input": f"*** Begin Patch\n*** Add File: a.txt\n+{TEXT}\n*** End Patch"}),
        calls(tool_search={"query": "get goal"}),
        calls(goals__get_goal={}),
    ]
    return command, settings, script


def main(claude_program, codex_program):
    LIMITS.max_seq_len = LIMITS.max_num_tokens = CONTEXT
    runs = {claude_code: claude_program, codex: codex_program, codex_with_all_its_tools: codex_program}
    with scripted_server(max_body_size=10_000_000, served_model_name=MODELS) as server:
        for agent, program in runs.items():
            with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as work:
                command, settings, script = agent(Path(program).resolve(), server.url, Path(home), work)
                llm = server.load(template("qwen3_6"), *script, DONE)
                environment = settings | {"HOME": home, "PATH": os.defpath}
                done = subprocess.run(
                    command, env=environment, cwd=work, input="", capture_output=True, text=True, timeout=300
                )
                assert done.stdout.strip() == "All done.", done.stdout + done.stderr
                assert Path(work, "a.txt").read_text() == f"{TEXT}\n"
                assert all(later.startswith(earlier) for earlier, later in pairwise(llm.prompts))
                print(f"{agent.__name__}: {len(llm.prompts)} requests, each prompt extending the last")


if __name__ == "__main__":
    main(*sys.argv[1:])
