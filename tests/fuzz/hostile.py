"""Random requests that are deep, wide or self-referring. A seed and a number always give the same one."""

import json
import random
import re
from typing import Any

from tests.fuzz.fields import EXAMPLES, SHORT, absent_fields, paths_in, value_at, with_value

DEEP = re.compile(r'"NEST (\d+) (\w+)"')  # Stands for JSON that is nested too deeply for Python to write.
NESTINGS = {
    "list": ("[", "]"),
    "object": ('{"a":', "}"),
    "items": ('{"items":', "}"),
    "allOf": ('{"allOf":[', "]}"),
    "properties": ('{"required":["a"],"properties":{"a":', "}}"),
}
ODD_SCALARS = [
    None,
    True,
    0,
    -1,
    2**31,
    2**64,
    10**400,
    -0.5,
    1e308,
    float("nan"),
    "",
    "\ud83d",
    "\0",
    "auto",
]
UNITS = ["a", " ", "\n", "é", "😀", "{", '"', "\\", "<s>", "<tool_call>", "</think>", "{{ 1 }}", "7", "a b"]
KEYWORDS = [
    *("type", "enum", "const", "items", "prefixItems", "minItems", "maxItems", "properties", "required"),
    *("additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "not", "$ref"),
    *("$id", "$defs", "minimum", "maximum", "exclusiveMinimum", "multipleOf", "minLength", "maxLength"),
    *("pattern", "format", "nullable", "x-guidance"),
]
INTEGER = {"type": "integer"}


class Hostile:
    """Makes one request. Most are small, and about one in a hundred is as large as `max_size` allows."""

    def __init__(self, seed: int, number: int, max_size: int) -> None:
        self.rng = random.Random(f"{seed} {number}")
        draw = self.rng.random()
        most = max_size if draw < 0.02 else min(max_size, 3000 if draw < 0.2 else 60)
        self.size = max(1, int(most ** self.rng.uniform(0.6, 1)))  # How often a part is repeated.

    def request(self) -> tuple[str, bytes]:
        makers = [self.with_schema] * 4 + [self.with_grammar] * 2 + [self.mutated] * 5 + [self.multiplied]
        route, body = self.rng.choice(makers)()
        if route.startswith("/v1") and "count" not in route and self.rng.random() < 0.3:
            body = body | {"stream": True}
        return route, DEEP.sub(_nested, json.dumps(body)).encode()

    def with_schema(self) -> tuple[str, dict]:
        """An example, with a hostile schema in place of one of its own."""
        places = [
            (route, body, path)
            for route, body in EXAMPLES
            for path in paths_in(body)
            if path[-1] in ("parameters", "input_schema", "schema", "json")
        ]
        route, body, path = self.rng.choice(places)
        body = with_value(body, path, self.schema())
        if path[-1] != "json":
            body = with_value(body, (*path[:-1], "strict"), self.rng.random() < 0.5)
        if route == "/v1/chat/completions" and "tools" in body:
            body = body | {"tool_choice": self.rng.choice(["auto", "required"])}
        return route, body

    def with_grammar(self) -> tuple[str, dict]:
        route, body = self.rng.choice([example for example in EXAMPLES if SHORT.keys() <= example[1].keys()])
        kind, make = self.rng.choice(
            [("regex", self.regex), ("grammar", self.grammar), ("choice", self.words)]
        )
        return route, body | {"structured_outputs": {kind: make()}}

    def mutated(self) -> tuple[str, dict]:
        """An example in which one place, present or only known, has grown or holds something else."""
        route, body = self.rng.choice(EXAMPLES)
        if self.rng.random() < 0.35:
            return route, with_value(body, self.rng.choice(absent_fields(route, body)), self.junk())
        path = self.rng.choice(list(paths_in(body)))
        value = value_at(body, path)
        if isinstance(value, list) and self.rng.random() < 0.8:
            value = self.rng.choices(self.rng.sample(value, self.rng.randint(1, len(value))), k=self.size)
        elif isinstance(value, str) and self.rng.random() < 0.5:
            value = self.text()
        elif path[-1] not in ("max_tokens", "max_output_tokens"):  # A long reply would only take time.
            value = self.junk()
        return route, with_value(body, path, value)

    def multiplied(self) -> tuple[str, dict]:
        """A small body whose fields multiply."""
        rng = self.rng
        is_huge = self.size > 60  # Then the reply is beyond the budget, and no model has to compute it.
        body = {
            "prompt": [[5] * (1900 if is_huge else self.size)] * rng.choice([2, 30] if is_huge else [1, 3]),
            "n": 128 if is_huge else rng.choice([1, 4]),
            "echo": True,
            "logprobs": 20,
            "max_tokens": rng.choice([0, 2]),
            "logit_bias": dict.fromkeys(map(str, range(min(self.size, 280))), 1),
            "stop_token_ids": list(range(min(self.size, 280))),
        }
        return "/v1/completions", body

    def junk(self) -> Any:
        rng = self.rng
        scalar = rng.choice(ODD_SCALARS)
        makers = [
            lambda: scalar,
            lambda: scalar,
            self.text,
            self.words,
            lambda: self.nest(rng.choice(["list", "object"])),
            lambda: [rng.choice([scalar, [], {}, 5, {"type": scalar}])] * self.size,
            lambda: dict.fromkeys(self.words(), scalar),
            lambda: {rng.choice(["type", "name", "role", "text", "function"]): rng.choice([scalar, [], {}])},
        ]
        return rng.choice(makers)()

    def text(self) -> str:
        return self.rng.choice(UNITS) * self.size * self.rng.choice([1, 30])

    def words(self) -> list[str]:
        return [f"w{index}" for index in range(self.size)]

    def nest(self, kind: str) -> str:
        """Depths near Python's limit are the likeliest to pass one check and fail the next."""
        depth = self.rng.choice([self.size, self.rng.randrange(1, 500), self.rng.randrange(900, 1000)])
        return f"NEST {depth} {kind}"

    def schema(self) -> Any:
        rng = self.rng
        size = self.size
        combinator = rng.choice(["allOf", "anyOf", "oneOf"])
        leaf = rng.choice([INTEGER, {"enum": self.words()}, {"$ref": "#"}, {"$ref": "#/$defs/d0"}, False])

        def chain(length: int, link: Any) -> dict:
            links = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
            return {"$defs": links | {f"d{length}": leaf}, "properties": {"a": {"$ref": "#/$defs/d0"}}}

        makers = [
            lambda: chain(size, lambda next: next),
            lambda: chain(min(size, 30), lambda next: {combinator: [next, next]}),
            lambda: chain(min(size, 30), lambda next: {"allOf": [{"items": next}, {"prefixItems": [next]}]}),
            lambda: chain(size, lambda next: {"properties": {"a": next, "b": next}, "required": ["a"]}),
            lambda: {"properties": {"a": self.nest(rng.choice(list(NESTINGS)))}},
            lambda: {"properties": dict.fromkeys(self.words(), INTEGER), "required": self.words()[::2]},
            lambda: {combinator: [{"properties": {word: {"const": word}}} for word in self.words()]},
            lambda: {"properties": {"a": {"type": "string", "pattern": self.regex()}}, "required": ["a"]},
            lambda: {"properties": {"a": {"minItems": size, "maxItems": size**2, "minLength": size}}},
            lambda: {"properties": {"a": {"type": "number", "multipleOf": size + 0.1, "maximum": 1e300}}},
            lambda: self.soup(3),
            lambda: self.soup(3),
            lambda: self.soup(3),
        ]
        return rng.choice(makers)()

    def soup(self, depth: int) -> Any:
        """Real keywords, with values of any type."""
        rng = self.rng
        if depth == 0:
            return rng.choice([*ODD_SCALARS[:9], "#", "object", "string", "array", 3, ["a"], [[]], INTEGER])
        shapes = [lambda part: part, lambda part: part, lambda part: [part], lambda part: {"a": part}]
        keywords = rng.sample(KEYWORDS, rng.randint(1, 4))
        return {keyword: rng.choice(shapes)(self.soup(rng.randrange(depth))) for keyword in keywords}

    def regex(self) -> str:
        size = self.size
        patterns = [
            "a?" * size,
            "(" * size + "a" + ")*" * size,
            f"(a{{1,{size}}}){{1,{size}}}",
            f"[ab]*a[ab]{{{size}}}",
            f"(\\w{{0,{size}}}\\s?)+",
            "|".join(self.words()),
            "(a|aa)+" * size,
            "".join(
                self.rng.choices([*"ab()[]{}|*+?^$.\\/-,19", "(?i)", "(?=", "\\1", "\\p{L}", "\n"], k=12)
            ),
        ]
        return self.rng.choice(patterns)

    def grammar(self) -> str:
        size = self.size
        parentheses = self.rng.choice([0, 25])

        def chain(rule: str, name: str, start: str = "start: ", defines: str = ":") -> str:
            links = [f"{name}{i}{defines} {rule.replace('@', f'{name}{i + 1}')}" for i in range(size)]
            return "\n".join([f"{start}{name}0", *links, f'{name}{size}{defines} "a"'])

        makers = [
            lambda: chain("(" * parentheses + '@ "a"' + ")" * parentheses, self.rng.choice(["T", "r"])),
            lambda: chain("@ @", self.rng.choice(["T", "r"])),
            lambda: chain('@? @? | "b"', "r"),
            lambda: chain('"a" @ | @', "r", "root ::= ", " ::="),
            lambda: "start: " + "(" * size + '"a"' + ")+" * size,
            lambda: "root ::= " + "(" * size + '"a"' + ")" * size,
            lambda: "start: " + "%lark {\nstart: " * size + '"a"' + "\n}" * size,
            lambda: f'start: ("a"{{0,{size}}}){{0,{size}}}',
            lambda: 'start: start start | start | /./ | ""',
            lambda: "start: T\nT: T" + " T" * size,
            lambda: "start: T\nT: " + " & ".join(f"~/.*w{index}.*/" for index in range(size)),
            lambda: f"start: <[0-{size}]>+ | <s>",
            lambda: f"start: %json {DEEP.sub(_nested, json.dumps(self.schema()))}",
        ]
        return self.rng.choice(makers)()


def _nested(match: re.Match) -> str:
    opening, closing = NESTINGS[match[2]]
    return opening * int(match[1]) + "{}" + closing * int(match[1])
