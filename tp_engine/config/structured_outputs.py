"""Structured outputs: the constraints that a request can put on its text, under vLLM's names."""

import json as json_text
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from tp_engine.config.json_budget import check_costly_values
from tp_engine.config.keywords import with_vllm_keywords
from tp_engine.config.request_fields import Unsupported, refuse_unsupported
from tp_engine.config.values import plain_bool, plain_json, plain_str, plain_strings
from tp_engine.errors import InputError

FIELD = "structured_outputs"
MAX_ALTERNATIVES = 100_000
MAX_ALTERNATIVE_LENGTH = 100_000
FIXED_WHITESPACE = Unsupported("JSON may always have a little white space between its values.")
# The settings that vLLM takes beside a form.
UNSUPPORTED_SETTINGS = {
    "disable_any_whitespace": FIXED_WHITESPACE,
    "whitespace_pattern": FIXED_WHITESPACE,
    "disable_additional_properties": Unsupported("Set additionalProperties to false in the schema."),
}


@with_vllm_keywords(accepted=(), unsupported=UNSUPPORTED_SETTINGS)
@dataclass(kw_only=True)
class StructuredOutputsParams:
    """A constraint on a request's output, as in vLLM. Set exactly one field."""

    json: str | Mapping[str, Any] | None = None  # A JSON schema, or its text.
    json_object: bool | None = None  # Any JSON object.
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # In llguidance's Lark, or in GBNF.
    structural_tag: str | Mapping[str, Any] | None = None  # Free text with constrained parts, or its JSON.

    def __post_init__(self) -> None:
        if self.json_object is not None:
            self.json_object = plain_bool(FIELD, self.json_object) or None
        given = [form.name for form in fields(self) if getattr(self, form.name) is not None]
        if len(given) != 1:
            raise InputError(f"{FIELD} takes exactly one of {_form_names()}.", FIELD)
        if self.json is not None:
            self.json = plain_schema(FIELD, _decoded("json", self.json))
        if self.structural_tag is not None:
            self.structural_tag = plain_json(FIELD, _decoded("structural_tag", self.structural_tag))
            if not isinstance(self.structural_tag, dict):
                raise InputError(f"{FIELD}'s structural_tag must be an object, or the JSON of one.", FIELD)
        if self.regex is not None:
            self.regex = plain_str(FIELD, self.regex)
        if self.grammar is not None:
            self.grammar = plain_str(FIELD, self.grammar)
        if self.choice is not None:
            if isinstance(self.choice, str) or not self.choice:
                raise InputError(f"{FIELD}'s choice must be a list of one or more strings.", FIELD)
            self.choice = plain_strings(FIELD, self.choice, MAX_ALTERNATIVES, MAX_ALTERNATIVE_LENGTH)


def _decoded(form: str, value: object) -> object:
    """Parse a constraint that was given as JSON text. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    check_costly_values([value], f"{FIELD}'s {form}", FIELD)
    try:
        return json_text.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{FIELD}'s {form} is not JSON: {error}.", FIELD) from error


def plain_schema(name: str, value: object) -> dict[str, Any]:
    """Validate and copy a JSON schema. The schema `true` becomes the empty schema."""
    schema = plain_json(name, value)
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise InputError(f"{name} must be a JSON schema, which is an object.", name)
    return schema


def plain_structured_outputs(value: object) -> StructuredOutputsParams:
    """A checked copy, from the class or from a mapping of its fields."""
    if isinstance(value, StructuredOutputsParams):
        return replace(value)
    if isinstance(value, Mapping):
        given = {name: form for name, form in value.items() if form is not None}
        refuse_unsupported(given, UNSUPPORTED_SETTINGS)
        if given.keys() <= {form.name for form in fields(StructuredOutputsParams)}:
            return StructuredOutputsParams(**given)
    raise InputError(f"{FIELD} takes exactly one of {_form_names()}, and nothing else.", FIELD)


def _form_names() -> str:
    return ", ".join(form.name for form in fields(StructuredOutputsParams))
