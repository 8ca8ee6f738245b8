"""vLLM's names in the Python API, and constrained output, on one real engine."""

import json
import re
from dataclasses import replace

import psutil
import pytest
import torch
import transformers

from tests.tiny import tiny_model
from tp_engine import LLM, EngineArgs, FlexibleArgumentParser, InputError, SamplingParams
from tp_engine.inputs import TokensPrompt
from tp_engine.sampling_params import StructuredOutputsParams

GREEDY = SamplingParams(temperature=0, max_tokens=12)
HELLO = [{"role": "user", "content": "Hello"}]
VOCAB = 274  # The tokenizer's 273, and <think>. Its <pad> has no row.
THINK = 273
EOS = 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("api"), vocab_size=VOCAB)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>"])
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(do_sample=True, top_p=0.7, eos_token_id=EOS).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(model):
    """Made as vLLM's basic examples make theirs."""
    parser = FlexibleArgumentParser()
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(model=str(model))
    parser.add_argument_group("Sampling parameters").add_argument("--max-tokens", type=int)
    args = vars(parser.parse_args(["--max-model-len", "128", "--max-tokens=5", "--num-draft-tokens", "3"]))
    assert args.pop("max_tokens") == 5
    with LLM(**args | {"speculative": "ngram", "max_logprobs": 30}) as llm:
        yield llm


def complete(llm, prompt="Hello", **changes):
    return llm.generate(prompt, replace(GREEDY, **changes), use_tqdm=False)[0].outputs[0]


def test_the_default_params_are_the_models_and_can_be_changed(llm):
    params = llm.get_default_sampling_params()
    assert params.top_p == 0.7
    params.max_tokens = 3
    params.min_tokens = 3
    first, second = llm.generate(["Hello", "Bye"], params, priority=[1, 0])
    assert [first.prompt, len(first.outputs[0].token_ids), first.finished] == ["Hello", 3, True]
    assert first.request_id != second.request_id
    assert llm.generate("Hi", replace(params, request_id="mine"))[0].request_id == "mine"


def test_the_tokenizer_writes_the_prompts_that_chat_does(llm):
    tokenizer = llm.get_tokenizer()
    text = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert tokenizer.encode(text, add_special_tokens=False) == llm.chat(HELLO, GREEDY)[0].prompt_token_ids


def test_results_say_why_they_stopped_and_how_likely_they_are(llm):
    free = complete(llm, logprobs=0)
    assert free.cumulative_logprob == pytest.approx(sum(logprob.value for logprob in free.logprobs))
    assert complete(llm).cumulative_logprob is None
    stopped = complete(llm, stop_token_ids=[free.token_ids[2]])
    assert (stopped.finished(), stopped.stop_reason) == (True, free.token_ids[2])
    (letter,) = llm.get_tokenizer().encode("x", add_special_tokens=False)
    kept = complete(llm, logit_bias={letter: 100}, stop="xx", include_stop_str_in_output=True)
    assert (kept.text, kept.stop_reason) == ("xx", "xx")
    assert complete(llm, logit_bias={1: 100}, max_tokens=2, skip_special_tokens=False).text == "<s><s>"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            {"min_tokens": 5, "logit_bias": {EOS: 100}},
            {"min_new_tokens": 5, "sequence_bias": [[[EOS], 100.0]]},
        ),
        ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
    ],
)
def test_edited_logits_give_transformers_tokens(llm, model, ours, theirs):
    prompt = [5, 6, 7, 5, 6, 7, 5]
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    expected = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12, **theirs)
    assert complete(llm, prompt, **ours).token_ids == expected[0, len(prompt) :].tolist()


def test_bad_words_are_not_written(llm):
    a, b = llm.get_tokenizer().encode("ab", add_special_tokens=False)
    eager = {"logit_bias": {a: 100, b: 80}, "max_tokens": 6}
    assert complete(llm, bad_words=["aaa"], **eager).text == "aabaab"
    assert complete(llm, bad_words=["a"], **eager).text == "bbbbbb"


def test_logprobs_are_dictionaries_with_transformers_values_and_ranks(llm, model):
    params = replace(GREEDY, temperature=3, top_p=1, seed=0, logprobs=30, prompt_logprobs=2)
    (result,) = llm.generate(TokensPrompt(prompt_token_ids=[5, 6, 7, 8]), params)
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    expected = reference(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    positions = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    for token, position, row in zip(tokens[1:], positions, expected, strict=True):
        assert position.value == position[token].logprob
        assert [id for id, _ in position.top] == row.topk(position.top_count).indices.tolist()
        for id, entry in position.items():
            assert entry.logprob == pytest.approx(row[id].item(), abs=1e-4)
            assert entry.rank == 1 + (row > row[id]).sum()
            assert entry.decoded_token == llm.get_tokenizer().decode([id])
    assert [len(position.top) for position in positions[2:4]] == [2, 30]
    assert max(position[token].rank for token, position in zip(tokens[1:], positions, strict=True)) > 31
    with pytest.raises(InputError, match="max_logprobs is 30"):
        complete(llm, logprobs=-1)


def test_allowed_token_ids_give_transformers_tokens(llm, model):
    prompt, allowed = [5, 6, 7, 5, 6, 7, 5], [6, 40, 41, 200]
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    expected = reference.generate(
        torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=12,
        prefix_allowed_tokens_fn=lambda *_: allowed,
    )
    output = complete(llm, prompt, allowed_token_ids=allowed, logit_bias={9: 100})
    assert output.token_ids == expected[0, len(prompt) :].tolist()


def test_allowed_token_ids_and_a_grammar_both_hold_or_the_request_fails(llm):
    allowed = llm.get_tokenizer().encode("bx", add_special_tokens=False)
    assert complete(llm, allowed_token_ids=allowed, grammar="start: /[a-c]{4}/").text == "bbbb"
    ended = complete(llm, allowed_token_ids=allowed, grammar="start: /b[0-9]*/")
    assert (ended.text, ended.finish_reason) == ("b", "stop")
    failed = complete(llm, allowed_token_ids=allowed, grammar="start: /b[0-9]/")
    assert (failed.text, failed.finish_reason) == ("b", "error")
    assert "allowed_token_ids" in failed.error


def test_detokenize_false_gives_the_same_tokens_and_no_text(llm):
    bare = complete(llm, detokenize=False, logprobs=0)
    assert (bare.token_ids, bare.text) == (complete(llm).token_ids, "")
    assert bare.logprobs[0][bare.token_ids[0]].decoded_token is None


def test_a_prompt_may_have_vllms_other_keys(llm):
    ids = list(range(3, 80))

    def answer(**keys):
        return llm.generate(TokensPrompt(prompt_token_ids=ids, **keys), GREEDY)[0]

    assert answer(prompt="its text", cache_salt="a", multi_modal_data=None).prompt == "its text"
    assert [answer(cache_salt=salt).num_cached_tokens for salt in "ab"] == [64, 0]
    with pytest.raises(InputError, match="takes no images"):
        answer(multi_modal_data={"image": "a"})


def test_a_truncated_prompt_keeps_its_end(llm):
    prompt = list(range(3, 200))
    kept = llm.generate(prompt, replace(GREEDY, truncate_prompt_tokens=4))[0]
    assert kept.prompt_token_ids == prompt[-4:]
    assert kept.outputs[0].token_ids == complete(llm, prompt[-4:]).token_ids
    fitted = llm.generate("word " * 10_000, replace(GREEDY, truncate_prompt_tokens=-1))[0]
    assert len(fitted.prompt_token_ids) == 128 - 12


def test_every_choice_has_the_prompts_logprobs(llm):
    params = SamplingParams(n=4, max_tokens=2, prompt_logprobs=1)
    alone = llm.generate("A longer prompt " * 4, replace(params, n=1))[0].prompt_logprobs
    firsts = {}
    for delta in llm.stream("A longer prompt " * 4, params):
        firsts.setdefault(delta.index, list(delta.prompt_logprobs or ()))
    assert list(firsts.values()) == [alone] * 4


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"choice": ["yes", 'a "b"', "é"]}, 'yes|a "b"|é'),
        ({"regex": r"\d{2}/[a-c]\.com\n"}, r"\d{2}/[a-c]\.com\n"),
        ({"json": {"enum": ["yes", "no"]}}, '"yes"|"no"'),
        ({"json": json.dumps({"const": 17})}, "17"),
        ({"grammar": 'root ::= "SELECT " column\ncolumn ::= "a" | "b"'}, "SELECT [ab]"),
        ({"grammar": 'start: <think> "a"'}, "<think>a"),
    ],
)
def test_structured_outputs_hold_though_the_tokenizer_outgrows_the_embedding(llm, form, pattern):
    params = SamplingParams(n=3, seed=0, max_tokens=40, structured_outputs=StructuredOutputsParams(**form))
    for output in llm.generate("Hi", params)[0].outputs:
        assert re.fullmatch(pattern, output.text)
        assert output.finish_reason == "stop"


def test_an_added_token_is_text_to_a_grammar(llm):
    output = complete(llm, grammar="start: /[<>a-z]+/", logit_bias={THINK: 100}, max_tokens=2)
    assert output.token_ids == [THINK, THINK]


def test_a_grammar_that_ends_at_the_last_token_stops(llm):
    reasons = [complete(llm, grammar='start: "xyz"', max_tokens=most).finish_reason for most in (2, 3, 4)]
    assert reasons == ["length", "stop", "stop"]


@pytest.mark.parametrize(
    "given",
    [
        {"grammar": "start: " + " missing" * 2000},
        {"grammar": "start: <no_such_token>"},
        {"grammar": 'start: "' + "a" * 2**20 + '"'},
        {"json_schema": {"type": "colour", "description": "long " * 2000}},
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {"grammar": "root ::= missing"}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"structural_tag": "{}"}},
    ],
    ids=range(8),
)
def test_a_bad_grammar_is_refused_in_a_few_words(llm, given):
    with pytest.raises(InputError) as refusal:
        complete(llm, **given)
    assert refusal.value.field in given
    assert len(str(refusal.value)) < 400


def test_a_stream_survives_the_death_of_the_grammar_process(llm):
    params = SamplingParams(seed=1, max_tokens=100, grammar='start: /[a-m]{40}/ "!" /[n-z]{40}/')
    expected = llm.generate("Hi", params)[0].outputs[0].text
    children = psutil.Process().children(recursive=True)
    (process,) = (child for child in children if "mask_process" in " ".join(child.cmdline()))
    text = ""
    for delta in llm.stream("Hi", params):
        if not text:
            process.kill()
        text += delta.text
    assert text == expected
    assert llm.generate("Hi", params)[0].outputs[0].text == expected


def test_a_schema_that_crashes_its_compiler_fails_alone(llm):
    links = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(3000)}
    schema = {"$defs": links | {"d3000": {"type": "null"}}, "$ref": "#/$defs/d0"}
    with pytest.raises(InputError, match="json_schema cannot be used: it crashed the process"):
        llm.generate("Hi", SamplingParams(json_schema=schema))
    assert llm.generate("Hi", SamplingParams(json_schema={"type": "null"}))[0].outputs[0].text == "null"
