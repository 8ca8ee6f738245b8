"""The keys that are known inside the fields of OpenAI's chat requests. Any other is ignored and named."""

from dataclasses import fields

from tp_engine.config import StructuredOutputsParams
from tp_engine.config.request_fields import known_keys
from tp_engine.config.structured_outputs import UNSUPPORTED_SETTINGS

STRUCTURED_OUTPUTS_KEYS = known_keys(
    *(form.name for form in fields(StructuredOutputsParams)), *UNSUPPORTED_SETTINGS
)
SCHEMA_KEYS = known_keys("name", "description", "schema", "strict")
RESPONSE_FORMAT_KEYS = known_keys("type", "format", "structures", "triggers", json_schema=SCHEMA_KEYS)

# A part that is neither text nor an image is refused later, by its type.
PART_KEYS = known_keys(
    "type",
    "text",
    "refusal",
    "thinking",
    "annotations",
    "cache_control",
    "name",
    "tool_name",
    "uuid",
    image_url=known_keys("url", "detail"),
)
CALL_KEYS = known_keys(
    "id", "type", "index", function=known_keys("name", "arguments"), custom=known_keys("name", "input")
)
MESSAGE_KEYS = known_keys(
    *("role", "name", "refusal", "annotations", "audio", "function_call", "tool_call_id", "cache_control"),
    *("reasoning", "reasoning_content", "thinking"),
    *("tools", "prefix", "task"),  # Some templates read these.
    content=PART_KEYS,
    tool_calls=CALL_KEYS,
)
FUNCTION_KEYS = known_keys("name", "description", "parameters", "strict", "return", "defer_loading")
# A tool is OpenAI's, or just its function.
TOOL_KEYS = known_keys(
    "type",
    "cache_control",
    *FUNCTION_KEYS,
    function=FUNCTION_KEYS,
    custom=known_keys("name", "description", "format"),
)
TOOL_CHOICE_KEYS = known_keys(
    "type", "name", "allowed_tools", function=known_keys("name"), custom=known_keys("name")
)

CONVERSATION_KEYS = known_keys(messages=MESSAGE_KEYS, tools=TOOL_KEYS, tool_choice=TOOL_CHOICE_KEYS)
CONSTRAINT_KEYS = known_keys(response_format=RESPONSE_FORMAT_KEYS, structured_outputs=STRUCTURED_OUTPUTS_KEYS)
