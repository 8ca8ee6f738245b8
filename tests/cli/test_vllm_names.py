"""Each of vLLM's flags, request fields and public names works, is accepted, or is refused with a reason.

vllm_names.json lists them. tests/manual/vllm_names.py renews it from a newer release.
"""

import json
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import pytest

import tp_engine
from tp_engine import EngineArgs, InputError
from tp_engine.config import EngineOptions
from tp_engine.config.compat.vllm_names import OWN_NAMES, own_options
from tp_engine.config.compat.vllm_options import BATCH_TABLE, REFUSED, SERVER_TABLE, TABLE
from tp_engine.config.compat.vllm_python import MISSING_METHODS, MISSING_NAMES
from tp_engine.config.request_fields import UNSUPPORTED
from tp_engine.entrypoints.cli.main import command_parser
from tp_engine.entrypoints.server.app import GENERATION_ROUTES, TOKEN_ROUTES

NAMES = json.loads(Path(__file__).with_name("vllm_names.json").read_text())
PAGE = Path("docs/migrating.md").read_text()
ROUTES = GENERATION_ROUTES | TOKEN_ROUTES
REQUIRED = {"prompt": "a", "messages": [{}], "input": "a", "max_tokens": 1, "tokens": [1]}


@pytest.mark.parametrize(("command", "start"), [("serve", ["m"]), ("run-batch", ["m", "-i", "in"])])
def test_every_flag_is_read_with_the_operands_that_vllm_gives_it(command, start):
    parser = command_parser(command)
    unread = []
    for usage in NAMES["engine flags"] + NAMES[f"{command} flags"]:
        try:
            parser.parse([*start, *usage.replace(" X", " 1").split()])
        except InputError as error:
            if not any(words in str(error) for words in ("invalid choice", "JSON object", "Cannot read 1")):
                unread.append(usage)
    assert unread == []


def test_every_engine_keyword_is_taken():
    args = EngineArgs(**dict.fromkeys(NAMES["engine keywords"]))
    assert own_options(vars(args)) == {}


def test_a_refused_option_gives_its_reason_unless_it_asks_for_nothing():
    for option in REFUSED:
        asking, neutral = {bool: (True, False), list: ([0], []), object: ("a", "")}[option.type]
        assert own_options({option.name: neutral}) == {}
        with pytest.raises(InputError) as refusal:
            own_options({option.name: asking})
        assert option.name in str(refusal.value) and option.effect in str(refusal.value)


@pytest.mark.parametrize("route", ROUTES)
def test_no_request_field_is_taken_for_unknown(route):
    schema = ROUTES[route]
    body = {name: value for name, value in REQUIRED.items() if name in schema.model_fields}
    unknown = []
    for name in [*NAMES[route], "no_such_field"]:
        with suppress(InputError):  # Only a known field is refused, for its value or its type.
            unknown += schema.parse(json.dumps(body | {name: 7}).encode()).ignored.names
    assert set(unknown) - schema.IGNORED.keys() == {"no_such_field"}


def test_every_name_of_the_package_is_imported_or_refused_with_a_reason():
    for name in NAMES["package"]:
        if name in MISSING_NAMES:
            with pytest.raises(ImportError, match=MISSING_NAMES[name]):
                getattr(tp_engine, name)
        else:
            assert name in tp_engine.__all__ and getattr(tp_engine, name)


@pytest.mark.parametrize("kind", ["LLM", "AsyncLLMEngine", "LLMEngine"])
def test_every_method_exists_or_is_refused_with_a_reason(kind):
    cls = getattr(tp_engine, kind)
    missing = [name for name in NAMES[kind] if not hasattr(cls, name)]
    assert set(missing) - MISSING_METHODS.keys() == set()
    with pytest.raises(AttributeError, match="has no beam search"):
        cls.__new__(cls).beam_search()


@pytest.mark.parametrize("kind", ["SamplingParams", "StructuredOutputsParams", "LoRARequest"])
def test_every_keyword_of_a_request_is_taken_or_refused_with_a_reason(kind):
    required = {"lora_name": "a"} if kind == "LoRARequest" else {}
    unknown = []
    for name in [*NAMES[kind], "no_such_field"]:
        try:
            getattr(tp_engine, kind)(**required | {name: 7})
        except TypeError:
            unknown.append(name)
        except InputError:
            continue
    assert unknown == ["no_such_field"]


def test_the_docs_show_every_option_with_its_effect():
    lines = PAGE.splitlines()
    for option in (*TABLE, *SERVER_TABLE, *BATCH_TABLE):
        flag = f"`--{option.name.replace('_', '-')}`"
        effect = option.effect.removeprefix("Accepted: ")[1:]
        assert any(flag in line and effect in line for line in lines), flag
    aliases = OWN_NAMES.keys() - {field.name for field in fields(EngineOptions)}
    assert [name for name in aliases if name not in PAGE.replace("-", "_")] == []


def test_the_docs_name_every_missing_field_and_python_name():
    assert [
        name for name in (*UNSUPPORTED, *MISSING_NAMES, *MISSING_METHODS) if f"`{name}`" not in PAGE
    ] == []
