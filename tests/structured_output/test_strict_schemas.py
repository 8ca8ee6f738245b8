"""A strict schema is enforced or refused. Random schemas meet random values, and jsonschema judges."""

import json
import os
import random

import jsonschema
import pytest

from tests.chat.published import Walker
from tp_engine.errors import InputError
from tp_engine.frontend.chat.reply import ReplyFormat
from tp_engine.frontend.chat.tool_calls.grammar import Schema, reply_grammar

SCHEMAS = int(os.environ.get("TP_ENGINE_RANDOM_SCHEMAS", 150))
WALKER = Walker()
KEYS = ["a", "b", "é/"]
SCALARS = [None, True, False, -3, 0, 1, 2, 6, 1.0, 0.5, 2.5, "", "a", "ab", "b1", "é", "a\n", "😀😀"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
INTEGER = {"type": "integer"}
STRING = {"type": "string"}


def random_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.3:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind < 0.6:
        return {key: random_value(rng, depth - 1) for key in rng.sample([*KEYS, "c"], rng.randrange(4))}
    return rng.choice(SCALARS)


def random_schema(rng, depth, kind, is_inside_value=False):
    """Its keywords are mostly about one `kind` of value, so that they meet."""

    def child():
        return random_schema(rng, depth - 1, rng.choice([kind, "number", "string"]), is_inside_value=True)

    def siblings():
        return [random_schema(rng, depth - 1, kind, is_inside_value) for _ in range(rng.randint(1, 3))]

    def small():
        return rng.randrange(4)

    if depth <= 0:
        leaves = [True, False, {"type": rng.choice(TYPES)}, INTEGER, STRING, {"const": rng.choice(SCALARS)}]
        return rng.choice(leaves + [{"$ref": "#"}, {"$ref": "#/$defs/shared"}] * is_inside_value)
    own = {
        "array": {
            "items": child,
            "prefixItems": lambda: [child() for _ in range(rng.randint(1, 3))],
            "minItems": small,
            "maxItems": small,
        },
        "object": {
            "properties": lambda: {key: child() for key in rng.sample(KEYS, rng.randint(1, 3))},
            "additionalProperties": child,
            "required": lambda: rng.sample(KEYS, rng.randint(1, 2)),
        },
        "number": {
            **dict.fromkeys(
                ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
                lambda: rng.choice([-3, 0, 0.5, 1, 2, 2.5, 6]),
            ),
            "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        },
        "string": {
            "minLength": small,
            "maxLength": small,
            "pattern": lambda: rng.choice(["^a", "b", "^[a-z]*$", "^a|1$", "^.$", "^(a|b)+[0-9]?$"]),
        },
    }[kind]
    combinators = dict.fromkeys(("allOf", "anyOf"), siblings)
    rare = {
        "type": lambda: rng.sample(TYPES, 3),
        "oneOf": siblings,
        "enum": lambda: [random_value(rng) for _ in range(4)],
        "const": lambda: random_value(rng),
        "patternProperties": lambda: {"^a": child()},
        "minProperties": small,
        "maxProperties": small,
        "uniqueItems": lambda: True,
        "not": lambda: {"const": rng.choice(SCALARS)},
    }
    schema = {"type": kind} if rng.random() < 0.6 else {}
    for makers, chance in ((own, 0.45), (combinators, 0.35), (rare, 0.02)):
        schema |= {keyword: make() for keyword, make in makers.items() if rng.random() < chance}
    return schema


def spellings(value, rng):
    """Ways to write a value, and texts that repeat or respell a key."""
    text = json.dumps(value, ensure_ascii=rng.random() < 0.5)
    yield text
    if isinstance(value, dict) and value:
        yield text.replace('"a":', '"\\u0061":').replace("\\u00e9", "\\u00E9").replace('/":', '\\/":')
        yield f"{text[:-1]}, {json.dumps(rng.choice(list(value)))}: {json.dumps(rng.choice(SCALARS))}}}"


def strict_grammar(schema):
    return reply_grammar(ReplyFormat(), Schema(schema, is_strict=True), {}, WALKER.check)


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(WALKER.encode(text)) and matcher.is_accepting()


def test_whatever_a_random_strict_schemas_grammar_accepts_is_valid():
    refused = accepted = barred = 0
    for seed in range(SCHEMAS):
        rng = random.Random(seed)
        kind = rng.choice(["array", "array", "object", "object", "number", "string"])
        schema = random_schema(rng, 2, kind) | {"$defs": {"shared": random_schema(rng, 1, kind)}}
        try:
            matcher = WALKER.start(strict_grammar(schema)).inner
        except InputError:
            refused += 1
            continue
        validator = jsonschema.Draft202012Validator(schema)
        for text in {text for _ in range(120) for text in spellings(random_value(rng), rng)}:
            if accepts(matcher, text):
                accepted += 1
                assert validator.is_valid(json.loads(text)), f"{seed}: {text} under {json.dumps(schema)}"
            else:
                barred += 1
    print(f"{refused} schemas were refused. The others accepted {accepted} texts and barred {barred}.")
    assert min(accepted, barred) > 5 * SCHEMAS


ARRAY = {"type": "array"}
NO_VALUE = {"type": "object", "properties": {"x": {"$ref": "#/$defs/list"}, "y": False}, "required": ["y"]}
INNER = {"$id": "urn:inner", "$defs": {"it": STRING}, "type": "array", "items": {"$ref": "#/$defs/it"}}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (ARRAY | {"allOf": [{"prefixItems": [{}]}], "items": INTEGER}, "[1, 2]", '["a", 2]'),
        (ARRAY | {"allOf": [{"items": INTEGER}], "prefixItems": [{"minimum": 3}]}, "[3, 1]", '["a"]'),
        ({"allOf": [{"prefixItems": [INTEGER]}, {"prefixItems": [{}, STRING]}]}, '[1, "a", 2]', "[1, 2]"),
        ({"allOf": [{"items": {"const": 1}}, {"items": {"const": True}}]}, "[]", "[true]"),
        ({"properties": {"a": INTEGER}}, '{"a": 1, "\\u00e9": "b"}', '{"\\u0061": "b"}'),
        ({"properties": {"é/": INTEGER}}, '{"\\u00e9/": 1, "é": "b"}', '{"\\u00E9\\/": "b"}'),
        ({"$defs": {"it": INTEGER}, "properties": {"x": INNER}}, '{"x": ["a"]}', '{"x": [1]}'),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.25", "0"),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, "-1.25", "-1"),
    ],
)
def test_keywords_that_meet_are_enforced_together(schema, valid, invalid):
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(json.loads(valid)) and not validator.is_valid(json.loads(invalid))
    matcher = WALKER.start(strict_grammar(schema)).inner
    assert accepts(matcher, valid)
    assert not accepts(matcher, invalid)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "minProperties": 2},  # One key, written twice, would pass.
        {"type": "object", "required": list(map(str, range(2001)))},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {
            "$defs": {"none": NO_VALUE, "list": ARRAY | {"items": {"$ref": "#/$defs/none"}}},
            "properties": {"a": {"$ref": "#/$defs/none"}, "b": {"$ref": "#/$defs/list"}},
        },
    ],
)
def test_what_would_be_enforced_wrongly_is_refused(schema):
    with pytest.raises(InputError, match="is strict, but cannot be enforced"):
        strict_grammar(schema)
