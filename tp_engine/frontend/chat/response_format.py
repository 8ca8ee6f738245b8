"""Translates OpenAI's `response_format` to sampling parameters."""

from typing import Any

from tp_engine.errors import InputError


def schema_params(response_format: object) -> dict[str, Any]:
    """Return keyword arguments for `SamplingParams`. As at OpenAI, a schema is strict only if it says so."""
    match response_format:
        case {"type": "json_schema", "json_schema": {**named}}:
            schema = named.get("schema")
            is_strict = named.get("strict")
            if isinstance(schema, dict | None) and isinstance(is_strict, bool | None):
                return {"json_schema": schema or {}, "strict_schema": is_strict is True}
        case {"type": "structural_tag"}:
            return {"structured_outputs": {"structural_tag": response_format}}
        case {"json_schema": {}}:
            pass
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
    raise InputError(
        'response_format must have the type "text", "json_object" or "structural_tag", or else the type '
        '"json_schema" and a json_schema such as {"name": NAME, "schema": OBJECT, "strict": false}.',
        "response_format",
    )
