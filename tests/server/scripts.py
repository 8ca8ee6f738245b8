"""A conversation about the weather, and what the model of each chat template writes in it."""

import json

from tests.chat.published import published_templates

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASK = [{"role": "user", "content": "Is it cold?"}]
OSLO = {"city": "Oslo"}
JSON_OSLO = json.dumps(OSLO)
REASONING = "I should look."
ANSWER = "Yes, é -4."

THINK = f"<think>\n{REASONING}\n</think>\n\n"
HERMES_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {JSON_OSLO}}}\n</tool_call>'
HARMONY_REASONING = f"<|channel|>analysis<|message|>{REASONING}<|end|><|start|>assistant"
# For a published template: what its model writes to call the tool, and then to answer.
SCRIPTS = {
    "qwen3": (THINK + HERMES_CALL, THINK + ANSWER),
    "qwen3_6": (
        f"{REASONING}\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "</function>\n</tool_call>",
        f"{REASONING}\n</think>\n\n{ANSWER}",
    ),
    "glm4moe": (
        f"\n{THINK}<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>",
        ANSWER,
    ),
    "llama3_1": (f'{{"name": "weather", "parameters": {JSON_OSLO}}}', ANSWER),
    "mistral_nemo": (f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON_OSLO}}}]', ANSWER),
    "mistral_medium_3_5": (f"[THINK]{REASONING}[/THINK][TOOL_CALLS]weather[ARGS]{JSON_OSLO}", ANSWER),
    "gemma4_v5": (
        f'<|channel>thought\n{REASONING}\n<channel|><|tool_call>call:weather{{city:<|"|>Oslo<|"|>}}<tool_call|>',
        ANSWER,
    ),
    "gptoss": (
        f"{HARMONY_REASONING}<|channel|>commentary to=functions.weather <|constrain|>json"
        f"<|message|>{JSON_OSLO}",
        f"{HARMONY_REASONING}<|channel|>final<|message|>{ANSWER}",
    ),
    "deepseekv3_v4": (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        f"```json\n{JSON_OSLO}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ANSWER,
    ),
    "deepseekv3_v5": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{JSON_OSLO}<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
        ANSWER,
    ),
    "deepseekv4_1_flash": (
        f'{REASONING}</think>\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="weather">\n'
        '<｜DSML｜ parameter name="city" string="true">Oslo</｜DSML｜ parameter>\n'
        "</｜DSML｜ invoke>\n</｜DSML｜ calls>",
        f"{REASONING}</think>{ANSWER}",
    ),
    "granite": (f'<|tool_call|>[{{"name": "weather", "arguments": {JSON_OSLO}}}]', ANSWER),
    "kimi": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
        f"{JSON_OSLO}<|tool_call_end|><|tool_calls_section_end|>",
        ANSWER,
    ),
    "gemma3": (HERMES_CALL, ANSWER),  # It has no tools of its own.
}
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
OWN_TEMPLATES = {
    "granite": "Call with <|tool_call|> and a list. {{ tools | tojson }}" + TURNS + "{% endfor %}",
    "kimi": "{{ tools | tojson }}"
    + TURNS
    + "{% for c in m.tool_calls %}<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>"
    "<|tool_calls_section_end|>{% endfor %}{% endfor %}",
    "switch": TURNS + "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{{ reasoning_effort }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
}


def template(name):
    return OWN_TEMPLATES.get(name) or published_templates()[name]
