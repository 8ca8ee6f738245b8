"""A schema's grammar takes the valid answers, in any order of keys, and only those. jsonschema judges."""

import json
import random

import jsonschema
import pytest

from tests.chat.published import Walker
from tp_engine.errors import InputError
from tp_engine.frontend.chat.reply import ReplyFormat
from tp_engine.frontend.chat.tool_calls.grammar import Schema, reply_grammar
from tp_engine.structured_output.lark import MAX_UNLISTED_BEFORE_REQUIRED

WALKER = Walker()
INTEGER = {"type": "integer"}
STRING = {"type": "string"}


def grammar_of(schema, is_strict=True):
    return reply_grammar(ReplyFormat(), Schema(schema, is_strict), {}, WALKER.check)


def record(required=(), closed=True, **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return schema | {"additionalProperties": False} if closed else schema


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


CAT = record(["kind", "lives"], kind={"const": "cat"}, lives={"type": "integer", "minimum": 1, "maximum": 9})
DOG = record(["kind"], kind={"const": "dog"}, name={"type": "string", "maxLength": 4})
ENFORCED = {
    "optional keys": record(["path"], path=STRING, offset=INTEGER, limit=INTEGER),
    "open object": record(["a"], closed=False, a=STRING, b=INTEGER) | {"additionalProperties": INTEGER},
    "map": {"type": "object", "additionalProperties": {"type": ["number", "null"]}, "required": ["é"]},
    "union": {
        "$defs": {"cat": CAT, "dog": DOG},
        "type": "array",
        "items": {"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]},
        "minItems": 2,
        "maxItems": 3,
    },
    "tree": record(["v"], v={"type": "boolean"}, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    "intersection": {
        "allOf": [record(["a"], closed=False, a=INTEGER), record(["b"], a={"minimum": 3}, b=STRING)]
    },
    "siblings": record(a=INTEGER, b=INTEGER) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "tuple": {"type": "array", "prefixItems": [INTEGER, STRING], "items": {"type": "null"}, "minItems": 1},
    "closed tuple": {"type": "array", "prefixItems": [INTEGER, STRING], "items": False},
    "constants": {"enum": ['a"é\n', "", 1.5, None, True, {"x": [1, 2], "y": {}}, []]},
    "impossible key": record(a=False, b={"type": "string", "pattern": "^[a-c]{2}$"}),
    "anything": {},
}


@pytest.mark.parametrize("name", ENFORCED)
def test_what_the_grammar_writes_is_valid_and_is_taken_in_any_order_and_layout(name):
    schema = ENFORCED[name]
    grammar = grammar_of(schema)
    rng = random.Random(0)
    texts = [text for _ in range(25) if (text := WALKER.sample(grammar, rng, limit=200))]
    assert len(texts) > 5
    for text in texts:
        value = json.loads(text, parse_float=lambda number: max(-1e300, min(float(number), 1e300)))
        jsonschema.validate(value, schema)
        layout = rng.choice([{}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}])
        if not isinstance(value, dict) or len(value) <= MAX_UNLISTED_BEFORE_REQUIRED + 1:
            assert WALKER.accepts(grammar, json.dumps(shuffled(value, rng), **layout)), text


@pytest.mark.parametrize("closed", [True, False])
def test_optional_keys_in_another_order_are_not_altered(closed):
    grammar = grammar_of(
        record(["path"], closed, path=STRING, offset=INTEGER, limit=INTEGER), is_strict=False
    )
    assert WALKER.accepts(grammar, '{"path": "a", "limit": 5, "offset": 9}')
    assert WALKER.accepts(grammar, '{"path": "a", "other": 5}') != closed
    assert WALKER.accepts(grammar, '{"other": 5, "path": "a"}') != closed
    for wrong in (
        '{"limit": 5}',
        '{"path": "a", "limit": "5"}',
        '{"path": "a", "path": "b"}',
        '{"path": "a",}',
    ):
        assert not WALKER.accepts(grammar, wrong)


PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
UNENFORCEABLE = [
    ({"type": "array", "items": STRING, "uniqueItems": True}, ["a"], [1]),
    ({"oneOf": [record(closed=False, id=INTEGER), record(closed=False, name=STRING)]}, {"id": "x"}, 1),
    ({"type": "string", "not": {"const": "root"}}, "a", 1),
    (PAIR | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"b": 1, "a": 2}, {"a": "1"}),
    (PAIR | {"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"b": "1"}),
    ({"type": "object", "propertyNames": STRING, "additionalProperties": STRING}, {"k": "v"}, {"k": 1}),
    ({"type": "array", "items": INTEGER, "contains": {"const": 1}}, [2, 1], ["1"]),
    ({"type": "string", "format": "path"}, "/a", 1),
    ({"type": "string", "format": "binary", "maxLength": 2}, "ab", "abc"),
    ({"type": "string", "pattern": "^(?!-)[a-z-]+$"}, "a-b", 1),
    ({"type": "colour", "maxLength": 1}, 5, "ab"),
    ({"$ref": "#/nowhere", "type": "string"}, "a", 1),
    ({"$ref": "#/properties/x", "type": "string"}, "a", 1),
    ({"type": "string", "required": True, "minLength": "1"}, "a", 1),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), UNENFORCEABLE)
def test_only_a_strict_schema_is_refused_and_another_is_enforced_as_far_as_can_be(schema, valid, invalid):
    grammar = grammar_of(record(x=schema), is_strict=False)
    assert WALKER.accepts(grammar, json.dumps({"x": valid}))
    assert not WALKER.accepts(grammar, json.dumps({"x": invalid}))
    with pytest.raises(InputError, match="is strict, but cannot be enforced") as refusal:
        grammar_of(record(x=schema))
    assert len(str(refusal.value)) < 300


def test_a_strict_schema_that_only_llguidance_can_enforce_is_enforced():
    schema = {"type": "object", "patternProperties": {"^a": INTEGER}, "additionalProperties": False}
    assert WALKER.accepts(grammar_of(schema), '{"ab": 1}')
    assert not WALKER.accepts(grammar_of(schema), '{"b": 1}')
    assert WALKER.accepts(grammar_of(schema, is_strict=False), '{"ab": 1}')


@pytest.mark.parametrize("count", [510, 2000])
@pytest.mark.parametrize("closed", [True, False])
def test_thousands_of_optional_properties_work(count, closed):
    grammar = grammar_of(record(closed=closed, **{f"p{i}": [STRING, INTEGER][i % 2] for i in range(count)}))
    assert WALKER.accepts(grammar, '{"p509": 1, "p0": "a", "p100": "b"}')
    assert not WALKER.accepts(grammar, '{"p509": "a"}')


def test_a_schema_that_is_not_strict_is_taken_however_large_or_tangled():
    doubling = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 3} for i in range(30)} | {"d30": INTEGER}
    nested = INTEGER
    for _ in range(100):
        nested = record(a=nested)
    for schema, valid in [
        (record(x={"$ref": "#/$defs/d0"}) | {"$defs": doubling}, {"x": 1}),
        (nested, {"a": {}}),
        (record(**{f"p{i}": {"const": i} for i in range(3000)}), {"p2999": 2999, "p1": 1}),
        (record([f"p{i}" for i in range(70)], closed=False), {f"p{69 - i}": 0 for i in range(70)}),
        (record(["x"], x=False), {}),
        ({"anyOf": [record(**{f"p{i}_{j}": INTEGER for j in range(9)}) for i in range(50)]}, {"p7_1": 1}),
        ({"anyOf": [record(**{f"p{i}_{j}": INTEGER for j in range(9)}) for i in range(500)]}, {"p7_1": 1}),
        ({"anyOf": [{"const": f"c{i}", "title": "A choice"} for i in range(990)]}, "c7"),
        ({"enum": [f"c{i}" for i in range(20_000)]}, "c19999"),
    ]:
        assert WALKER.accepts(grammar_of(schema, is_strict=False), json.dumps(valid))
