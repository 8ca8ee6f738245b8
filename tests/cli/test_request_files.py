"""What a request file may hold. One run of `generate` answers a line of each kind."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tp_engine.benchmarks.adapters import write_random_adapter
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.entrypoints.cli.main import main
from tp_engine.entrypoints.cli.request_files import RequestFile
from tp_engine.errors import InputError

HI = [{"role": "user", "content": "Hi"}]
TOOL = {
    "type": "function",
    "function": {"name": "now", "parameters": {"type": "object", "additionalProperties": False}},
}
YES_OR_NO = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes", "no"]}}}
TURN = "<|turn|>"  # The special token 0.


def batch_line(url, **body):
    return {"method": "POST", "url": url, "body": {"model": "any", **body}}


REQUESTS = {
    "plain": {"input_ids": [5, 6], "max_new_tokens": 3},
    "floats": {"input_ids": [5.0, 6.0], "max_new_tokens": 3.0},
    "max_tokens": {"input_ids": [5, 6], "max_tokens": 3},
    "two lengths": {"input_ids": [5, 6], "max_tokens": 3, "max_new_tokens": 4},
    "n": {"prompt": "a", "n": 3, "temperature": 2, "seed": 1},
    "chat": {"messages": HI},
    "schema": {"messages": HI, "response_format": YES_OR_NO, "max_tokens": 20},
    "tools": {
        "messages": HI,
        "tools": [TOOL],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 90,
    },
    "tools for text": {"prompt": "a", "tools": [TOOL]},
    "special stop": {"prompt": "a", "logit_bias": {"0": 100}, "stop": TURN},
    "batch chat": batch_line("/v1/chat/completions", messages=HI),
    "batch text": batch_line("/v1/completions", prompt=[[5, 6], [7]], max_tokens=3),
    "batch echo": batch_line("/v1/completions", prompt=f"a{TURN}b", echo=True, logprobs=0, max_tokens=0),
    "batch url": batch_line("/v1/moderations", input="a"),
    "batch value": batch_line("/v1/chat/completions", messages=HI, top_p=2),
    "unknown": {"messages": [HI[0] | {"mood": 1}], "new\n": 1, "user": "me"},
    "role": {"messages": [{"role": "User", "content": "Hi"}]},
    "allowed": {"prompt": "a", "allowed_token_ids": [8.0]},
    "batch floats": batch_line("/v1/completions", prompt=[5.0, 6.0], max_tokens=3.0, logprobs=1.0),
    "unsupported": {"prompt": "a", "use_beam_search": True},
    "batch unknown": {"note": 1, **batch_line("/v1/chat/completions", messages=HI, new=1)},
}


@pytest.fixture(scope="module")
def results(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    requests = [{"custom_id" if "url" in line else "id": name, **line} for name, line in REQUESTS.items()]
    (folder / "in.json").write_text(json.dumps(requests, indent=2))
    files = ["-i", str(folder / "in.json"), "-o", str(folder / "out.jsonl")]
    assert main(["generate", str(model), *files, "--temperature", "0", "--max_tokens", "6"]) == 1
    lines = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    results = {line.get("custom_id") or line["id"]: line for line in lines}
    assert list(results) == list(REQUESTS)
    return results


def test_a_length_has_several_names_and_a_whole_number_may_have_a_point(results):
    assert len(results["plain"]["output_ids"]) == 3
    for name in ("floats", "max_tokens"):
        assert results[name]["output_ids"] == results["plain"]["output_ids"]
    assert "request 4: give only one of" in results["two lengths"]["error"]
    assert results["allowed"]["output_ids"] == [8] * 6
    assert results["batch floats"]["response"]["body"]["choices"][0]["text"] == results["plain"]["text"]


def test_a_usual_role_in_another_spelling_fails_its_line(results):
    assert "must be written as 'user'" in results["role"]["error"]


def test_run_batch_takes_the_servers_flags_and_fails_a_line_that_misspells_an_adapter(model, tmp_path):
    adapter = write_random_adapter(tmp_path / "adapter", resolve_model(str(model)).arch)
    body = {"prompt": [5, 6], "max_tokens": 1, "temperature": 0, "logprobs": 0}
    lines = [batch_line("/v1/completions", **body, model=name) for name in ("house", "sql", "sqll")]
    lines.append({"prompt": "a", "model": "sqll"})
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    flags = f"--lora-modules sql={adapter} --served-model-name house --return-tokens-as-token-ids"
    assert main(f"run-batch -i {tmp_path}/in -o {tmp_path}/out --model {model} {flags}".split()) == 1
    base, tuned, misspelt, plain = map(json.loads, (tmp_path / "out").read_text().splitlines())
    bodies = [result["response"]["body"] for result in (base, tuned)]
    assert [body["model"] for body in bodies] == ["house", "sql"]
    first, second = (body["choices"][0]["logprobs"] for body in bodies)
    assert first["token_logprobs"] != second["token_logprobs"]
    assert first["tokens"][0].startswith("token_id:")
    assert "not 'sqll'" in misspelt["error"]["message"] and "not 'sqll'" in plain["error"]


def test_n_gives_several_choices(results):
    choices = results["n"]["choices"]
    assert len({tuple(choice["output_ids"]) for choice in choices}) == 3
    assert results["n"]["text"] == choices[0]["text"]


def test_tools_and_a_response_format_bind_the_reply(results):
    assert json.loads(results["schema"]["text"]) in ("yes", "no")
    (call,) = results["tools"]["tool_calls"]
    assert call["function"]["name"] == "now"
    assert "tools goes with messages" in results["tools for text"]["error"]


def test_a_stop_string_ends_at_the_special_token_that_it_spells(results):
    assert results["special stop"]["output_ids"] == [0]
    assert results["special stop"]["finish_reason"] == "stop"


def test_openais_batch_lines_get_openais_results(results):
    chat = ChatCompletion(**results["batch chat"]["response"]["body"])
    assert chat.choices[0].message.content == results["chat"]["text"]
    assert chat.usage.completion_tokens == 6  # The flag is the default here too.
    text = Completion(**results["batch text"]["response"]["body"])
    assert [choice.index for choice in text.choices] == [0, 1]
    assert text.choices[0].text == results["plain"]["text"]
    for name, cause in (("batch url", "url must be"), ("batch value", "top_p")):
        assert results[name]["response"] is None
        assert cause in results[name]["error"]["message"]


def test_unknown_fields_are_ignored_and_named_and_unsupported_ones_fail_their_line(results):
    assert results["unknown"]["text"] == results["chat"]["text"]
    assert results["unknown"]["ignored_fields"] == ["messages[].mood", "new%0A"]
    assert "ignored_fields" not in results["chat"]
    assert results["batch unknown"]["ignored_fields"] == ["new", "note", "model"]
    assert "no beam search" in results["unsupported"]["error"]


def test_an_echoed_prompts_offsets_count_its_special_tokens(results):
    (choice,) = results["batch echo"]["response"]["body"]["choices"]
    assert choice["text"] == f"a{TURN}b"
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1 + len(TURN)]


FORMS = {
    "lines": "\n".join,
    "array": lambda lines: f"[{', '.join(lines)}]",
    "array on lines": lambda lines: "[\n" + ",\n".join(lines) + "\n]",
    "indented": lambda lines: "\n".join(json.dumps(json.loads(line), indent=2) for line in lines),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, 2])
def test_a_file_reads_the_same_however_it_is_saved(tmp_path, form, encoding, count):
    expected = [{"prompt": "caf\u00e9\u2028[1]"}, {"messages": HI}][:count]
    text = FORMS[form]([json.dumps(request, ensure_ascii=False) for request in expected])
    (tmp_path / "in").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    requests = RequestFile(tmp_path / "in")
    assert [requests.parse(index) for index in range(len(requests))] == expected


@pytest.mark.parametrize(
    "bad", ["[1, 2]", '{"prompt": "cut', '{"prompt": "a"', "prompt", '{"messages": [', "[INFO] x"]
)
def test_a_bad_first_line_fails_alone(tmp_path, bad):
    (tmp_path / "in").write_text(f'{bad}\n{{"prompt": "a"}}\n{{"prompt": "b"}}\n')
    requests = RequestFile(tmp_path / "in")
    assert requests.parse(1) == {"prompt": "a"}
    with pytest.raises(InputError):
        requests.parse(0)


def test_an_array_that_is_cut_off_is_refused_at_its_line(tmp_path):
    (tmp_path / "in").write_text('[\n{"prompt": "a"},\n{"prompt": "b"},\n{"pro')
    with pytest.raises(InputError, match="line 4: this is not valid JSON"):
        RequestFile(tmp_path / "in")
