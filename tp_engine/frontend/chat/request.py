"""The fields of a chat request, other than its sampling parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from tp_engine.config.values import plain_bool, plain_json, plain_str
from tp_engine.errors import InputError
from tp_engine.frontend.chat.tool_calls.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from tp_engine.frontend.chat.tool_types import as_function_tool

# Names that a template gets from the request's other fields.
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


@dataclass(kw_only=True)
class ChatRequest:
    """A chat request, whose fields have OpenAI's and vLLM's names.

    The first four fields are validated later, by `conversation.py` and `tools.py`.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: Any = "auto"
    # These may be called too, but the messages describe them, so the template does not list them.
    unlisted_tools: Sequence[Mapping[str, Any]] = ()
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None  # None follows reasoning_effort, and then the template.
    chat_template_kwargs: Mapping[str, Any] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool | None = None  # None is true, unless the final message is continued.
    continue_final_message: bool = False
    mm_processor_kwargs: Mapping[str, Any] | None = None  # How its images are resized.
    chat_template: str | None = None  # In place of the model's.
    tool_call_parser: str | None = None  # This and the next are found from the template if they are None.
    reasoning_parser: str | None = None

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any]) -> Self:
        """Build a request from a dict, refusing unknown keys. A field that is None counts as absent."""
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise InputError(
                f"A prompt with messages cannot have {unknown[0]!r:.60}. It takes: {', '.join(names)}.",
                "prompt",
            )
        present = {name: value for name, value in given.items() if value is not None}
        return cls(**{"messages": (), **present})

    def __post_init__(self) -> None:
        self.tools = plain_json("tools", self.tools, is_for_prompt=True)
        if isinstance(self.tools, list):
            self.tools = list(map(as_function_tool, self.tools))
        self.unlisted_tools = plain_json("tools", self.unlisted_tools, is_for_prompt=True)
        self.parallel_tool_calls = plain_bool("parallel_tool_calls", self.parallel_tool_calls)
        self.continue_final_message = plain_bool("continue_final_message", self.continue_final_message)
        if self.add_generation_prompt is None:
            self.add_generation_prompt = not self.continue_final_message
        if plain_bool("add_generation_prompt", self.add_generation_prompt) and self.continue_final_message:
            raise InputError(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )
        if self.enable_thinking is not None:
            self.enable_thinking = plain_bool("enable_thinking", self.enable_thinking)
        elif self.reasoning_effort is not None:
            self.enable_thinking = self.reasoning_effort != "none"
        for name in ("reasoning_effort", "chat_template"):
            if getattr(self, name) is not None:
                setattr(self, name, plain_str(name, getattr(self, name)))
        self.documents = plain_json("documents", self.documents, is_for_prompt=True)
        if not isinstance(self.documents, list | None):
            raise InputError("documents must be a list of objects.", "documents")
        self.chat_template_kwargs = check_template_kwargs("chat_template_kwargs", self.chat_template_kwargs)
        check_parser_names(self.tool_call_parser, self.reasoning_parser)


def check_template_kwargs(field: str, given: object) -> dict[str, Any]:
    """Validate extra variables for the chat template, and return them as plain JSON values."""
    variables = {} if given is None else plain_json(field, given, is_for_prompt=True)
    if not isinstance(variables, dict):
        raise InputError(f"{field} must be an object.", field)
    for name in RESERVED_VARIABLES:
        if name in variables:
            raise InputError(f"{field} cannot set {name}, which is a parameter of its own.", field)
    return variables


def check_parser_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    for field, name, known in (
        ("tool_call_parser", tool_call_parser, sorted(TOOL_CALL_PARSERS)),
        ("reasoning_parser", reasoning_parser, sorted(REASONING_PARSERS)),
    ):
        if name is not None and name not in known:
            raise InputError(
                f"{field} must be one of {', '.join(known)}, not {name!r:.60}. "
                "Leave it out to have it found from the chat template.",
                field,
            )
