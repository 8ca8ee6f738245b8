"""Whatever a caller passes becomes plain values where it is checked, or is refused there."""

import enum
import os
import socket
from collections import defaultdict
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch
from msgspec import structs

from tests.tiny import FAMILIES, tiny_model
from tp_engine import InputError, SamplingParams
from tp_engine.config import EngineOptions
from tp_engine.declarations.buffers import Limits
from tp_engine.engine.channel import Channel, decode_from_leader, encode
from tp_engine.engine.handshake import Fatal, Start
from tp_engine.frontend.input_processor import InputProcessor
from tp_engine.frontend.models import resolve
from tp_engine.frontend.text import load_tokenizer
from tp_engine.messages import Stats

LIMITS = Limits(8, 64, 64, 4, 0, "float32", "float32")
HALF_A_PAIR = "\ud83d"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    options, spec, _ = resolve(EngineOptions(model=tiny_model(tmp_path_factory.mktemp("tiny"))), 1)
    return InputProcessor(spec, load_tokenizer(spec), options)


def as_the_leader_gets(message):
    front, leader = socket.socketpair()
    with front, leader:
        front.sendall(encode(message))
        channel = Channel(leader)
        return channel.receive_start() if isinstance(message, Start) else channel.receive_commands()


def request_for(inputs, prompt, params):
    (choice,) = inputs.prepare(prompt, params, LIMITS).choices
    (request,) = as_the_leader_gets([choice.request])
    return structs.replace(request, id=0, prompt_id=0, group=0)


def test_odd_values_mean_what_their_plain_twins_do(inputs):
    class Word(enum.StrEnum):
        END = "end"

    class Count(enum.IntEnum):
        FIVE = 5

    odd = SamplingParams(
        max_tokens=3.0,
        temperature=np.float32(0.5),
        top_p=Fraction(1, 4),
        top_k=Count.FIVE,
        seed=np.uint64(2**63),
        logit_bias=defaultdict(lambda: 0.0, {np.int64(7): torch.tensor(2.0)}),
        stop=[Word.END],
        stop_token_ids=np.array([8, 9]),
        ignore_eos=np.True_,
        json_schema=MappingProxyType({"enum": (Word.END, np.int32(1))}),
    )
    plain = SamplingParams(
        max_tokens=3,
        temperature=0.5,
        top_p=0.25,
        top_k=5,
        seed=2**63,
        logit_bias={7: 2.0},
        stop=["end"],
        stop_token_ids=[8, 9],
        ignore_eos=True,
        json_schema={"enum": ["end", 1]},
    )
    assert repr(odd) == repr(plain)
    assert request_for(inputs, [np.int16(4), Count.FIVE], odd) == request_for(inputs, [4, 5], plain)


def test_a_later_change_does_not_reach_a_request(inputs):
    prompt = [4, 5]
    params = SamplingParams(logit_bias={7: 2.0})
    job = inputs.prepare(prompt, params, LIMITS)
    for changed in (prompt, job.prompt_token_ids):
        changed.append(10**6)
    params.logit_bias[10**6] = "much"
    (request,) = as_the_leader_gets([job.choices[0].request])
    assert request.tokens == [4, 5]
    assert request.params.logit_bias == {7: 2.0}
    with pytest.raises(InputError, match="logit_bias"):
        inputs.prepare([4], params, LIMITS)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stop", HALF_A_PAIR),
        ("stop", [b"bytes"]),
        ("grammar", f'start: "{HALF_A_PAIR}"'),
        ("grammar", 5),
        ("json_schema", {"const": HALF_A_PAIR}),
        ("json_schema", {"const": object()}),
        ("json_schema", {"const": float("nan")}),
        ("max_tokens", 2.5),
        ("max_tokens", np.True_),
        pytest.param("seed", 10**5000, id="seed-huge"),
        ("temperature", np.float32("nan")),
        ("temperature", np.ones(2)),
        ("logit_bias", {"7": 1.0}),
        ("stop_token_ids", "12"),
    ],
)
def test_what_has_no_plain_value_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_kv_cache_reuse", "false"),
        ("overlap_steps", 0),
        ("mpirun_args", ["--oversubscribe"]),
        ("hostfile", HALF_A_PAIR),
        ("dtype", torch.float16),
        ("inject_fault", [5]),
    ],
)
def test_an_option_of_the_wrong_type_is_refused(name, value):
    with pytest.raises(InputError, match=name):
        EngineOptions(model="any", **{name: value})


def test_the_handshake_crosses_unchanged(inputs):
    options = EngineOptions(model=Path("any"), tp_size=np.int64(2), inject_fault="kind=oom,step=3")
    spec = replace(inputs.spec, path=Path(os.fsdecode(b"not utf-8 \xff")))
    start = Start(options, spec, None, Stats(steps=4), frozenset(["a GPU"]))
    assert as_the_leader_gets(start) == start
    error = decode_from_leader(encode(Fatal.of(InputError(f"no {spec.path}")))).error
    assert isinstance(error, InputError)
    assert str(error).startswith("no not utf-8")


def test_embeddings_are_refused_only_where_an_fp8_cache_could_clip_them(inputs, tmp_path):
    options, spec, _ = resolve(EngineOptions(model=tiny_model(tmp_path, **FAMILIES["olmo2-one-kv-head"])), 1)
    without_a_norm = InputProcessor(spec, load_tokenizer(spec), options)
    prompt, params = {"prompt_embeds": np.ones((2, 96))}, SamplingParams(max_tokens=1)
    in_fp8 = replace(LIMITS, kv_dtype="fp8")
    assert inputs.prepare(prompt, params, in_fp8).choices
    assert without_a_norm.prepare(prompt, params, LIMITS).choices
    with pytest.raises(InputError, match="range of an fp8 KV cache"):
        without_a_norm.prepare(prompt, params, in_fp8)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"prompt_is_token_ids": [True]}, "list of 3 booleans"),
        ({"prompt_is_token_ids": ["yes", "no", "no"]}, "list of 3 booleans"),
        ({"prompt_is_token_ids": None}, "To mix tokens with embeddings"),
        ({"prompt_token_ids": [5, 6]}, "2 ids, but prompt_embeds has 3 rows"),
    ],
)
def test_the_parts_of_a_mixed_prompt_must_agree(inputs, changes, named):
    prompt = {
        "prompt_embeds": np.ones((3, 96)),
        "prompt_token_ids": [5, 6, 7],
        "prompt_is_token_ids": torch.tensor([True, False, False]),
    }
    params = SamplingParams(max_tokens=1)
    assert inputs.prepare(prompt, params, LIMITS).choices
    with pytest.raises(InputError, match=named):
        inputs.prepare(prompt | changes, params, LIMITS)
