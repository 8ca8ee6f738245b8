"""Base classes for the request bodies of every API.

They validate the fields' names and types. The engine validates the values.
"""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any, ClassVar, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from tp_engine.config import SamplingParams
from tp_engine.config.json_budget import check_costly_values
from tp_engine.config.request_fields import (
    NO_EFFECT,
    IgnoredFields,
    KnownKeys,
    Unsupported,
    refuse_unsupported,
    rename_guided_forms,
)
from tp_engine.entrypoints.server.generation import Generation
from tp_engine.entrypoints.server.logs import REQUEST_ID
from tp_engine.entrypoints.server.reply import Reply, ReplyContext
from tp_engine.errors import InputError
from tp_engine.frontend.chat.known_keys import STRUCTURED_OUTPUTS_KEYS
from tp_engine.structured_output.schemas import objects_in

# A body may give any field of SamplingParams by name, except these, for which each API has its own words.
NOT_BY_NAME = {"json_schema", "strict_schema", "grammar", "logprobs", "request_id", "lora", "output_kind"}
SAMPLING_FIELDS = frozenset(field.name for field in fields(SamplingParams)) - NOT_BY_NAME
# A client that gives one of these expects another answer, so to ignore it would mislead.
HAS_ANOTHER_NAME = {
    "json_schema": Unsupported("Use structured_outputs.", ()),
    "grammar": Unsupported("Use structured_outputs."),
    "lora": Unsupported("Give the adapter's name as the model."),
}


class Strict(BaseModel):
    """A pydantic model that coerces no types and allows no unknown fields.

    `Body` removes the unknown fields before validation, and reports them as ignored.
    """

    model_config = ConfigDict(strict=True, extra="forbid")

    @classmethod
    @cache
    def field_keys(cls) -> KnownKeys:
        """Its fields' names, each with the keys of the `Strict` classes inside it."""
        return {
            field.alias or name: _keys_of(field.annotation) or None
            for name, field in cls.model_fields.items()
        }

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        """Stop validating a list at its first bad item, since each error costs a kilobyte of memory."""
        schema = handler(source)
        for part in objects_in(schema):
            if part.get("type") == "list":
                part["fail_fast"] = True
        return schema

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Body(Strict):
    """The body of any request."""

    # Parameters that ask for something the engine lacks, each with the values at which it asks for nothing.
    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {}
    # Parameters that are ignored and named, each with the values at which it asks for nothing.
    IGNORED: ClassVar[Mapping[str, list[Any]]] = {}
    # The known keys inside fields that are plain JSON. Those of a `Strict` field are found from its class.
    NESTED_KEYS: ClassVar[KnownKeys] = {}
    # This API's names for those of the engine's fields that have another name.
    PARAMETERS: ClassVar[Mapping[str, str]] = {}

    model: str | None = None
    _ignored: IgnoredFields = PrivateAttr(default_factory=IgnoredFields)

    @property
    def ignored(self) -> IgnoredFields:
        """The fields of this request that are ignored. A protocol may add to them until the reply begins."""
        return self._ignored

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> Self:
        """Decode and validate a raw body, or raise InputError."""
        check_costly_values([raw], "The body")
        try:
            given = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The body is not valid JSON: {error}.") from error
        if not isinstance(given, dict):
            raise InputError("The body must be a JSON object.")
        refuse_unsupported(given, {name: Unsupported("", (*values,)) for name, values in cls.NEUTRAL.items()})
        refuse_unsupported(given)
        for name, neutral in cls.IGNORED.items():
            if given.get(name) in neutral:
                del given[name]
        try:
            return cls.from_fields({name: value for name, value in given.items() if name not in NO_EFFECT})
        except ValidationError as error:
            raise _explain(error) from error

    @classmethod
    def from_fields(cls, given: dict[str, Any]) -> Self:
        """Validate decoded fields. A subclass first removes from `given` those that it reads itself."""
        ignored = IgnoredFields()
        ignored.remove_unknown(given, {**cls.field_keys(), **cls.NESTED_KEYS})
        body = cls.model_validate(given)
        body._ignored = ignored
        return body

    def parameters(self) -> Mapping[str, str]:
        """Map the engine's field names to this API's, for error messages."""
        return self.PARAMETERS


class GenerationBody(Body):
    """The body of a request that generates text."""

    # The fields of SamplingParams for which this API's replies have no place.
    UNSUPPORTED_SAMPLING: ClassVar[frozenset[str]] = frozenset()

    stream: bool = False
    metadata: Any = None
    cache_salt: str = Field("", max_length=256)
    request_id: str | None = Field(None, pattern=f"^{REQUEST_ID.pattern}$")
    _sampling: dict[str, Any] = PrivateAttr()

    @classmethod
    def from_fields(cls, given: dict[str, Any]) -> Self:
        refuse_unsupported(given, HAS_ANOTHER_NAME)
        for name in sorted(given.keys() & cls.UNSUPPORTED_SAMPLING):
            if given.pop(name) not in (None, getattr(SamplingParams, name)):
                raise InputError(f"{name} is not a parameter of this API.", name)
        rename_guided_forms(given)
        names = given.keys() & SAMPLING_FIELDS - cls.model_fields.keys()
        sampling = {name: given.pop(name) for name in names}
        body = super().from_fields(given)
        forms = sampling.get("structured_outputs")
        body.ignored.remove_unknown(forms, STRUCTURED_OUTPUTS_KEYS, "structured_outputs")
        body._sampling = {name: value for name, value in sampling.items() if value is not None}
        return body

    @abstractmethod
    def generation(self) -> Generation: ...

    @abstractmethod
    def reply(self, context: ReplyContext) -> Reply: ...

    def sampling_params(self, **own: Any) -> SamplingParams:
        """Build SamplingParams from the body's sampling fields, overridden by each of `own` that is set."""
        given = self._sampling | {name: value for name, value in own.items() if value is not None}
        if given.get("stop") == "":
            del given["stop"]
        if "logit_bias" in given:
            given["logit_bias"] = _by_token_id(given["logit_bias"])
        return SamplingParams(**given)


def _keys_of(annotation: Any) -> KnownKeys:
    """The known keys of the `Strict` classes in a type, such as `list[Tool] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, Strict):
        return annotation.field_keys()
    return {key: nested for part in get_args(annotation) for key, nested in _keys_of(part).items()}


def _by_token_id(bias: object) -> dict[int, Any] | None:
    if not isinstance(bias, dict) or not all(re.fullmatch("-?[0-9]{1,10}", id) for id in bias):
        raise InputError("logit_bias must map token ids to numbers.", "logit_bias")
    return {int(id): value for id, value in bias.items()} or None


def _explain(error: ValidationError) -> InputError:
    first = error.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:200]
    problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
    return InputError(f"{param or 'The body'}: {problem}.", param or None)
