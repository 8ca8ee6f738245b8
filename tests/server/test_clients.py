"""Every API, and Python, gets the same tokens from real ranks."""

import json

from tests.server.running import MODEL
from tests.server.streams import HELLO, open_streams
from tp_engine import LLM, SamplingParams

TOOLS = [
    {"type": "function", "function": {"name": "lamp", "parameters": {"properties": {"on": {"const": True}}}}}
]


def test_every_api_gives_the_same_greedy_text(server):
    greedy = {"model": MODEL, "extra_body": {"temperature": 0, "ignore_eos": True}}
    prompt = server.fetch("/tokenize", {"messages": HELLO})[1]["tokens"]
    whole = [
        server.client.completions.create(**greedy, prompt=prompt, max_tokens=20).choices[0].text,
        server.client.chat.completions.create(**greedy, messages=HELLO, max_tokens=20)
        .choices[0]
        .message.content,
        server.client.responses.create(**greedy, input=HELLO, max_output_tokens=20).output_text,
        server.anthropic.messages.create(**greedy, messages=HELLO, max_tokens=20).content[0].text,
    ]
    streamed = ["".join(stream) for stream in open_streams(server, 20)]
    assert whole[0] and whole + streamed == [whole[0]] * 8


def test_llm_chat_with_tools_gives_what_the_server_does(server, model):
    given = {"messages": HELLO, "tools": TOOLS, "tool_choice": "required"}
    _, reply = server.fetch("/v1/chat/completions", given | {"seed": 1, "return_token_ids": True})
    (choice,) = reply["choices"]
    with LLM(model, device="cpu", max_tokens_in_paged_kvcache=2048) as llm:
        (result,) = llm.chat(**given, sampling_params=SamplingParams(seed=1))
    (output,) = result.outputs
    assert (result.prompt_token_ids, output.token_ids) == (choice["prompt_token_ids"], choice["token_ids"])
    (call,) = output.tool_calls
    assert (output.content, call.to_json()["function"]) == (
        "",
        choice["message"]["tool_calls"][0]["function"],
    )
    assert json.loads(call.arguments) in ({}, {"on": True})


def test_hundreds_of_optional_properties_work(server):
    properties = {f"p{index}": {"type": "null"} for index in range(510)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    named = {"name": "wide", "schema": schema, "strict": True}
    reply = server.client.chat.completions.create(
        model=MODEL, messages=HELLO, seed=1, response_format={"type": "json_schema", "json_schema": named}
    )
    assert json.loads(reply.choices[0].message.content).keys() <= properties.keys()


def test_prompt_logprobs_have_vllms_shape(server):
    body = {"messages": HELLO, "max_tokens": 1, "prompt_logprobs": 1, "return_token_ids": True}
    _, reply = server.fetch("/v1/chat/completions", body)
    prompt = reply["prompt_token_ids"]
    assert prompt == reply["choices"][0]["prompt_token_ids"]
    echoed = server.complete(prompt, echo=True, logprobs=1, max_tokens=0).choices[0].logprobs
    first, *scores = reply["prompt_logprobs"]
    assert first is None
    own = [score[str(token)]["logprob"] for score, token in zip(scores, prompt[1:], strict=True)]
    assert own == echoed.token_logprobs[1:]
    assert all(1 in (entry["rank"] for entry in score.values()) for score in scores)
    ranks = [score[str(token)]["rank"] for score, token in zip(scores, prompt[1:], strict=True)]
    assert max(ranks) > 2


def test_vllms_fields_shape_the_prompt_the_tokens_and_their_names(server):
    def complete(**given):
        body = {"prompt": "the thing", "max_tokens": 3, "return_token_ids": True} | given
        return server.fetch("/v1/completions", body)[1]["choices"][0]

    bos, *text = complete()["prompt_token_ids"]
    bare = complete(
        add_special_tokens=False, allowed_token_ids=[40], logprobs=0, return_tokens_as_token_ids=True
    )
    assert (bare["prompt_token_ids"], bare["token_ids"]) == (text, [40] * 3)
    assert bare["logprobs"]["tokens"] == ["token_id:40"] * 3

    extra = {"add_special_tokens": True, "return_token_ids": True, "return_prompt_text": True}
    first, *rest = server.client.chat.completions.create(
        model=MODEL, messages=HELLO, max_tokens=2, stream=True, extra_body=extra
    )
    plain = server.fetch("/tokenize", {"messages": HELLO})[1]["tokens"]
    assert first.prompt_token_ids == [bos, *plain] and HELLO[0]["content"] in first.prompt_text
    assert not any("prompt_token_ids" in chunk.model_extra for chunk in rest)
