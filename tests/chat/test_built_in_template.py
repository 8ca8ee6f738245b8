"""The chat template that DeepSeek V3.2 and V4 get, since their folders have none."""

import pytest

from tests.chat.published import make_tokenizer
from tp_engine.checkpoints.tokenizers.files import _built_in_template
from tp_engine.frontend.chat.processor import ChatProcessor
from tp_engine.frontend.chat.request import ChatRequest

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
]
CALL = {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"x": [1], "unit": "m"}'}}
INVOKE = (
    '<｜DSML｜invoke name="add">\n<｜DSML｜parameter name="x" string="false">[1]</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="unit" string="true">m</｜DSML｜parameter>\n</｜DSML｜invoke>'
)


def prompt_of(family, messages, **options):
    (template,) = _built_in_template(family).values()
    return ChatProcessor(make_tokenizer(template)).prepare(ChatRequest(messages=messages, **options))


@pytest.mark.parametrize(("family", "opening"), [("deepseek_v32", "</think>"), ("deepseek_v4", "<think>")])
def test_earlier_reasoning_is_dropped_and_only_v4_thinks_by_default(family, opening):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye")]
    messages = [{"role": role, "content": text} for role, text in turns]
    messages[2]["reasoning_content"] = "A greeting."
    assert prompt_of(family, messages).text == (
        f"{BOS}Be brief.<｜User｜>Hi<｜Assistant｜></think>Hello{EOS}<｜User｜>Bye<｜Assistant｜>{opening}"
    )


@pytest.mark.parametrize(
    ("family", "section", "result"),
    [
        (
            "deepseek_v32",
            "function_calls",
            "\n\n<function_results>\n<result>3</result>\n</function_results>\n\n",
        ),
        ("deepseek_v4", "tool_calls", "<｜User｜><tool_result>3</tool_result><｜Assistant｜>"),
    ],
)
def test_calls_and_results_have_the_familys_marks(family, section, result):
    messages = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "reasoning_content": "Easy.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "3"},
    ]
    prompt = prompt_of(family, messages, tools=TOOLS, chat_template_kwargs={"thinking": True})
    assert prompt.reply.tools.name == family
    assert '{"name": "add"' in prompt.text
    calls = f"<｜DSML｜{section}>\n{INVOKE}\n</｜DSML｜{section}>"
    assert prompt.text.endswith(
        f"<｜User｜>Add.<｜Assistant｜><think>Easy.</think>\n\n{calls}{EOS}{result}<think>"
    )
