"""Sessions of 20 turns in the shapes that Claude Code 2.1 and Codex 0.177 send. The words are our own.

Each is a list of request bodies, in which the history grows by a scripted reply and what came of it.
"""

import json
from copy import deepcopy

TURNS = 20
SEARCH_TURN = 4  # The model loads a deferred tool.
PARALLEL_TURNS = (2, 11)
NOTICE_TURNS = (3, 9, 16)  # The agent adds a system message after the results.
ANSWER_TURNS = (7, 14)  # The model answers, and the user asks for more.

COMMAND = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
CACHED = {"cache_control": {"type": "ephemeral"}}
PATCH_GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(.|\\n)*/'}


def claude_code_session():
    def text(words):
        return {"type": "text", "text": words}

    tools = [
        {"name": "Bash", "description": "Runs a command.", "input_schema": COMMAND},
        {"name": "ToolSearch", "description": "Loads a tool.", "input_schema": QUERY},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    messages = [
        {
            "role": "user",
            "content": [text("<system-reminder>Be careful.</system-reminder>"), text("Mend it.")],
        },
        {"role": "system", "content": "The working directory is /src."},
    ]
    requests = []
    for turn in range(TURNS):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={turn * 7919:05x};"
        body = {
            "system": [text(billing), text("You write code.") | CACHED, text("Test your work.") | CACHED],
            "messages": messages,
            "tools": tools,
            "metadata": {"user_id": "someone"},
            "max_tokens": 32_000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        }
        requests.append(deepcopy(body))

        reply = [{"type": "thinking", "thinking": f"Step {turn}.", "signature": ""}]
        following = []
        if turn % 2 or turn in ANSWER_TURNS:
            reply.append(text(f"Note {turn}."))
        if turn in ANSWER_TURNS:
            following.append(text(f"Now do part {turn}."))
        for number in range(0 if turn in ANSWER_TURNS else 1 + (turn in PARALLEL_TURNS)):
            id = f"call_{turn}_{number}"
            call = {"name": "Bash", "input": {"command": f"make {id}"}}
            result = f"Output {turn}."
            if turn == SEARCH_TURN:
                call = {"name": "ToolSearch", "input": {"query": "fetch"}}
                result = [{"type": "tool_reference", "tool_name": "Fetch"}]
                fetch = {"name": "Fetch", "description": "Gets a page.", "input_schema": QUERY}
                tools.insert(1, fetch | {"defer_loading": True})
            reply.append({"type": "tool_use", "id": id, **call})
            following.append({"type": "tool_result", "tool_use_id": id, "content": result})
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": following}]
        if turn in NOTICE_TURNS:
            messages.append({"role": "system", "content": [text(f"Notice {turn}.")]})
    return requests


def codex_session(**reasoning):
    def message(role, words):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "role": role, "content": [{"type": kind, "text": words}]}

    def function(name, schema):
        return {
            "type": "function",
            "name": name,
            "description": "Helps.",
            "strict": False,
            "parameters": schema,
        }

    def namespace(name, *tools):
        return {"type": "namespace", "name": name, "description": "Some tools.", "tools": list(tools)}

    tools = [
        function("exec_command", COMMAND),
        {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": PATCH_GRAMMAR},
        namespace("goals", function("get_goal", QUERY)),
        {"type": "tool_search", "execution": "client", "description": "Loads a tool.", "parameters": QUERY},
        {"type": "web_search", "external_web_access": False},
    ]
    items = [
        message("developer", "You write code."),
        message("developer", "You may not use the network."),
        message("user", "<environment_context>/src</environment_context>"),
        message("user", "Mend it."),
    ]
    requests = []
    for turn in range(TURNS):
        body = {
            "input": items,
            "tools": tools,
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"effort": "high", "summary": "auto", **reasoning},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "a-session",
            "text": {"verbosity": "low"},
        }
        requests.append(deepcopy(body))

        parts = [{"type": "reasoning_text", "text": f"Step {turn}."}]
        items.append({"type": "reasoning", "summary": [], "content": parts, "encrypted_content": None})
        following = []
        if turn % 2 or turn in ANSWER_TURNS:
            items.append(message("assistant", f"Note {turn}."))
        if turn in ANSWER_TURNS:
            following.append(message("user", f"Now do part {turn}."))
        for number in range(0 if turn in ANSWER_TURNS else 1 + (turn in PARALLEL_TURNS)):
            id = f"call_{turn}_{number}"
            call = {"type": "function_call", "name": "exec_command", "arguments": json.dumps({"command": id})}
            result = {"type": "function_call_output", "output": f"Output {turn}."}
            if turn == SEARCH_TURN:
                call = {"type": "tool_search_call", "execution": "client", "arguments": {"query": "fetch"}}
                found = namespace("web", function("fetch", QUERY) | {"defer_loading": True})
                result = {"type": "tool_search_output", "execution": "client", "tools": [found]}
            elif turn % 5 == 0:
                call = {"type": "custom_tool_call", "name": "apply_patch", "input": f"*** Begin\n+{id}"}
                result["type"] = "custom_tool_call_output"
            items.append(call | {"call_id": id})
            following.append(result | {"call_id": id})
        items += following
        if turn in NOTICE_TURNS:
            items.append(message("developer", f"Notice {turn}."))
    return requests
