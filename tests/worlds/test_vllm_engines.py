"""vLLM's AsyncLLMEngine and LLMEngine, called as Ray Data and vLLM's examples call them."""

import asyncio
from dataclasses import asdict, replace

import pytest

from tp_engine import AsyncEngineArgs, InputError, LLMEngine, RequestOutputKind, SamplingParams, TokensPrompt
from tp_engine.engine.async_llm_engine import AsyncLLMEngine

PROMPT = TokensPrompt(prompt_token_ids=[5, 6, 7], multi_modal_data=None)
PARAMS = SamplingParams(n=2, max_tokens=8, seed=1, ignore_eos=True, logprobs=1, prompt_logprobs=0)
LONG = replace(PARAMS, max_tokens=None, n=128)


@pytest.fixture(scope="module")
def engine(tiny):
    args = AsyncEngineArgs(model=tiny, max_num_seqs=4, disable_log_stats=True)
    assert args.create_engine_config().scheduler_config.max_num_seqs == 4
    engine = AsyncLLMEngine.from_engine_args(args, stat_loggers=None)
    yield engine
    engine.shutdown()
    assert engine.is_stopped and not engine.errored


def outputs_of(engine, kind):
    async def collect():
        return [output async for output in engine.generate(PROMPT, replace(PARAMS, output_kind=kind), "mine")]

    outputs = asyncio.run(collect())
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert {output.request_id for output in outputs} == {"mine"}
    return outputs


def test_each_kind_of_output_adds_up_to_the_same_result(engine):
    (final,) = outputs_of(engine, RequestOutputKind.FINAL_ONLY)
    assert asdict(final.prompt_logprobs[1][6]).keys() == {"logprob", "rank", "decoded_token"}
    deltas = [choice for output in outputs_of(engine, RequestOutputKind.DELTA) for choice in output.outputs]
    so_far = outputs_of(engine, RequestOutputKind.CUMULATIVE)
    for whole in final.outputs:
        own = [delta for delta in deltas if delta.index == whole.index]
        assert [token for delta in own for token in delta.token_ids] == whole.token_ids
        assert "".join(delta.text for delta in own) == whole.text == so_far[-1].outputs[whole.index].text
        for part in (output.outputs[whole.index] for output in so_far):
            assert part.token_ids == whole.token_ids[: len(part.logprobs or ())]
            assert whole.text.startswith(part.text)


@pytest.mark.parametrize("has_begun", [False, True])
def test_an_aborted_request_ends_and_frees_its_id(engine, has_begun):
    async def run():
        stream = engine.generate(PROMPT, LONG, "long")
        first = asyncio.ensure_future(anext(stream))
        await (first if has_begun else asyncio.sleep(0))
        with pytest.raises(InputError, match="still open"):
            await anext(engine.generate(PROMPT, PARAMS, "long"))
        await engine.abort("long")
        return [await first, *[output async for output in stream]][-1]

    last = asyncio.run(run())
    assert last.finished and last.outputs[-1].finish_reason == "abort"
    assert engine.get_num_unfinished_requests() == 0


def test_a_callers_own_loop_of_steps_gets_the_same_tokens(engine, tiny):
    (expected,) = outputs_of(engine, RequestOutputKind.FINAL_ONLY)
    with LLMEngine(tiny, max_num_seqs=4) as stepped:
        stepped.add_request("kept", PROMPT, PARAMS)
        stepped.add_request("dropped", PROMPT, LONG)
        stepped.abort_request(["dropped"])
        outputs = []
        while stepped.has_unfinished_requests():
            outputs += stepped.step()
    assert {output.request_id for output in outputs} == {"kept"}
    assert [it.token_ids for it in outputs[-1].outputs] == [it.token_ids for it in expected.outputs]
