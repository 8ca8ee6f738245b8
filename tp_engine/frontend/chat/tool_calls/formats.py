"""The reasoning and tool-call formats of each model family, which the grammar and the parser both read.

A pattern is literal text with slots, such as `$name`. Any white space may stand where it has a line break or
a `~`. When a call is written out, the line break is kept and the `~` is dropped.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache


class Slot(Enum):
    """The places in a pattern that are not literal text."""

    GAP = "~"
    NAME = "$name"
    ID = "$id"
    KEY = "$key"
    ARGUMENTS = "$arguments"


Piece = str | Slot


@lru_cache(maxsize=4096)
def pieces_of(pattern: str) -> tuple[Piece, ...]:
    """Split a pattern into its literal texts and its slots."""
    slots = {slot.value: slot for slot in Slot}
    parts = re.split(r"(~|\$name|\$id|\$key|\$arguments)", re.sub("~ |\n+", "~", pattern))
    return tuple(slots.get(part, part) for part in parts if part)


def pattern_of(pieces: tuple[Piece, ...]) -> str:
    """The inverse of `pieces_of`."""
    return "".join(piece if isinstance(piece, str) else piece.value for piece in pieces)


class Notation(Enum):
    """Ways to write a call's arguments as one value."""

    JSON = auto()  # {"city": "Oslo"}
    GEMMA = auto()  # {city:<|"|>Oslo<|"|>}
    PYTHON = auto()  # (city="Oslo")


GEMMA_QUOTE = '<|"|>'
CONSTANTS = ("true", "false", "null", "True", "False", "None")
WORD = re.compile(r"[A-Za-z_/]*")  # A value that begins with one is among the CONSTANTS.
MAX_SPACE_AFTER_CLOSE = 40  # Characters between a closing tag and the mark that makes it end a value.


def bare_key_regex(key_end: str) -> str:
    """The keys that need no quotes in Gemma's or Python's notation, where a key ends at `key_end`.

    Such a key cannot begin as a string, a comma or a closing bracket does, or have a space at either end.
    """
    first = rf"""([^{key_end} \t\r\n'",)}}\]<]|<[^{key_end} \n|]|<\|[^{key_end} \n"])"""
    return rf"({first}([^{key_end}\n]*[^{key_end} \n])?|<)"


def can_be_bare(key: str, key_end: str) -> bool:
    """Whether a key that a schema lists needs no quotes. It may hold a colon that no value could follow."""
    first, *later = key.split(":") if key_end == ":" else [key]
    words = [WORD.findall(part)[0] for part in later]
    is_whole = not any(word in ("", *CONSTANTS) for word in words)
    return is_whole and re.fullmatch(bare_key_regex(key_end), "_".join([first, *later])) is not None


@dataclass(frozen=True, kw_only=True)
class Tags:
    """An XML-like notation in which each argument stands between tags: a string raw, any other value as JSON.

    A string has no escapes, so it may contain `close`. That tag ends the value only if it is followed by the
    next argument's `lead`, or by the `end` of the arguments.
    """

    open: str  # A pattern with $key.
    key_end: str  # The text that follows $key in `open` and in `open_json`.
    close: str
    end: str  # The text that follows $arguments in the format's calls.
    open_json: str | None = None  # If the tag itself tells JSON from strings. Otherwise the schema must.
    padding: str = ""  # On both sides of a value, and no part of it.

    @property
    def lead(self) -> str:
        """The text before a key."""
        return self.open.partition(Slot.KEY.value)[0]

    def after_key(self, pattern: str) -> str:
        """The part of `open` or `open_json` that follows `key_end`."""
        return pattern.partition(Slot.KEY.value + self.key_end)[2]


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How one model family writes tool calls.

    A section of calls is one of `openers`, then `start`, then the calls separated by `between`, and then
    `end`.
    """

    name: str
    openers: tuple[str, ...]  # An empty one lets a section begin the answer with no mark.
    start: str = ""
    calls: tuple[str, ...]  # Patterns. The first is the usual one.
    bare_opener: str | None = None  # The start of `calls`, if models also write a call outside a section.
    between: str | None = None  # None if each call has a section of its own.
    end: str = ""
    arguments: Notation | Tags = Notation.JSON
    call_id: str = "call_{random}"  # Or from the function's {name} and the call's {number} in the chat.
    hint: str | None = None  # A regex that finds the format in a template which only describes it.

    @property
    def separator(self) -> str | None:
        """The pattern between two calls of a section. Calls with a bare opener can always share one."""
        return "~" if self.between is None and self.bare_opener else self.between

    @property
    def first_marks(self) -> tuple[str, ...]:
        """The ways in which a call's arguments can begin."""
        if isinstance(self.arguments, Tags):
            return (self.arguments.lead, self.arguments.end)
        return ("(",) if self.arguments is Notation.PYTHON else ("{",)

    def head_and_tail(self, pattern: str) -> tuple[str, str]:
        """Split a call's pattern into the parts before and after its arguments.

        With `Tags`, the tags' `end` counts as part of the arguments.
        """
        head, _, tail = pattern.partition(Slot.ARGUMENTS.value)
        if isinstance(self.arguments, Tags):
            tail = tail.partition(self.arguments.end)[2]
        return head, tail

    @property
    def marks(self) -> str:
        """All the text that the format is made of."""
        marks = [*self.openers, self.start, *self.calls, self.between or "", self.end]
        if isinstance(self.arguments, Tags):
            marks += [self.arguments.open, self.arguments.close]
        if self.arguments is Notation.GEMMA:
            marks.append(GEMMA_QUOTE)
        return " ".join(marks)


def has_name_first(pattern: str) -> bool:
    return pattern.index(Slot.NAME.value) < pattern.index(Slot.ARGUMENTS.value)


NAME_FIRST = '{~"name":~ "$name",~ "arguments":~ $arguments~}'
NAME_LAST = '{~"arguments":~ $arguments,~ "name":~ "$name"~}'

HERMES = ToolFormat(
    name="hermes",
    openers=("<tool_call>",),
    start="\n",
    calls=(NAME_FIRST, NAME_LAST),
    end="\n</tool_call>",
    hint="</tool_call>",
)
QWEN3_CODER = ToolFormat(
    name="qwen3_coder",
    openers=("<tool_call>",),
    start="\n",
    calls=("<function=$name>\n$arguments\n</function>",),
    bare_opener="<function=",
    end="\n</tool_call>",
    arguments=Tags(
        open="<parameter=$key>", key_end=">", close="</parameter>", end="</function>", padding="\n"
    ),
)
GLM = ToolFormat(
    name="glm",
    openers=("<tool_call>",),
    calls=("$name\n$arguments\n</tool_call>",),
    arguments=Tags(
        open="<arg_key>$key</arg_key>\n<arg_value>",
        key_end="</arg_key>",
        close="</arg_value>",
        end="</tool_call>",
    ),
)
LLAMA = ToolFormat(
    name="llama",
    openers=("", "<|python_tag|>"),
    calls=(
        '{~"name":~ "$name",~ "parameters":~ $arguments~}',
        '{~"type":~ "function",~ "name":~ "$name",~ "parameters":~ $arguments~}',
        NAME_FIRST,
    ),
    between=";~ ",
)
MISTRAL = ToolFormat(
    name="mistral",
    openers=("[TOOL_CALLS]",),
    calls=("$name[ARGS]~$arguments", "$name[CALL_ID]$id[ARGS]~$arguments"),
    call_id="{random:.9}",
)
MISTRAL_LIST = ToolFormat(
    name="mistral_list",
    openers=("[TOOL_CALLS]",),
    start="~[~",
    calls=(NAME_FIRST, '{~"name":~ "$name",~ "arguments":~ $arguments,~ "id":~ "$id"~}', NAME_LAST),
    between=",~ ",
    end="~]",
    call_id="{random:.9}",
)
GRANITE = ToolFormat(
    name="granite",
    openers=("<|tool_call|>", "<tool_call>", ""),  # The small models often leave it out.
    start="~[~",
    calls=(NAME_FIRST, NAME_LAST),
    between=",~ ",
    end="~]",
    hint=r"<\|tool_call\|>|<tool_call> followed by a JSON list",
)
NEMOTRON = ToolFormat(
    name="nemotron_json",
    openers=("<TOOLCALL>",),
    start="~[~",
    calls=(NAME_FIRST, NAME_LAST),
    between=",~ ",
    end="~]~</TOOLCALL>",
)
GEMMA4 = ToolFormat(
    name="gemma4",
    openers=("<|tool_call>",),
    calls=("call:$name$arguments<tool_call|>",),
    arguments=Notation.GEMMA,
)
# gpt-oss. Its reply is a list of messages, of which a call is the last. harmony.py has the other headers.
HARMONY = ToolFormat(
    name="harmony",
    openers=("",),
    calls=(" to=functions.$name<|channel|>commentary json<|message|>$arguments",),
)
DEEPSEEK_V3 = ToolFormat(
    name="deepseek_v3",
    openers=("<｜tool▁calls▁begin｜>",),
    calls=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",),
    bare_opener="<｜tool▁call▁begin｜>",
    between="\n",
    end="~<｜tool▁calls▁end｜>",
)
DEEPSEEK_V31 = ToolFormat(
    name="deepseek_v31",
    openers=("<｜tool▁calls▁begin｜>",),
    calls=("<｜tool▁call▁begin｜>$name<｜tool▁sep｜>~$arguments~<｜tool▁call▁end｜>",),
    bare_opener="<｜tool▁call▁begin｜>",
    between="~",
    end="~<｜tool▁calls▁end｜>",
)


def _dsml(name: str, section: str, prefix: str = "｜DSML｜") -> ToolFormat:
    return ToolFormat(
        name=name,
        openers=(f"<{prefix}{section}>",),
        start="\n",
        calls=(f'<{prefix}invoke name="$name">\n$arguments\n</{prefix}invoke>',),
        bare_opener=f'<{prefix}invoke name="',
        between="\n",
        end=f"\n</{prefix}{section}>",
        arguments=Tags(
            open=f'<{prefix}parameter name="$key" string="true">',
            open_json=f'<{prefix}parameter name="$key" string="false">',
            key_end='" string="',
            close=f"</{prefix}parameter>",
            end=f"</{prefix}invoke>",
        ),
    )


DEEPSEEK_V32 = _dsml("deepseek_v32", "function_calls")
DEEPSEEK_V4 = _dsml("deepseek_v4", "tool_calls")
DEEPSEEK_V41 = _dsml("deepseek_v41", "calls", prefix="｜DSML｜ ")
KIMI = ToolFormat(
    name="kimi_k2",
    openers=("<|tool_calls_section_begin|>",),
    start="~",
    calls=(
        "<|tool_call_begin|>~functions.$name:$id~<|tool_call_argument_begin|>~$arguments~<|tool_call_end|>",
    ),
    bare_opener="<|tool_call_begin|>",
    between="~",
    end="~<|tool_calls_section_end|>",
    call_id="functions.{name}:{number}",
)
MINIMAX_M2 = ToolFormat(
    name="minimax_m2",
    openers=("<minimax:tool_call>",),
    start="\n",
    calls=('<invoke name="$name">\n$arguments\n</invoke>',),
    bare_opener='<invoke name="',
    between="\n",
    end="\n</minimax:tool_call>",
    arguments=Tags(open='<parameter name="$key">', key_end='">', close="</parameter>", end="</invoke>"),
)
OLMO3 = ToolFormat(
    name="olmo3",
    openers=("<function_calls>",),
    start="~",
    calls=("$name$arguments",),
    between="\n",
    end="~</function_calls>",
    arguments=Notation.PYTHON,
)
LFM2 = ToolFormat(
    name="lfm2",
    openers=("<|tool_call_start|>",),
    start="[",
    calls=("$name$arguments",),
    between=",~ ",
    end="]<|tool_call_end|>",
    arguments=Notation.PYTHON,
)
PYTHONIC = ToolFormat(
    name="pythonic",
    openers=("", "<|python_start|>"),
    start="[",
    calls=("$name$arguments",),
    between=",~ ",
    end="]",
    arguments=Notation.PYTHON,
)

# In order of detection: a template gets the first format that can parse the calls it renders.
TOOL_FORMATS = (
    GRANITE,
    HERMES,
    QWEN3_CODER,
    GLM,
    MISTRAL,
    MISTRAL_LIST,
    NEMOTRON,
    GEMMA4,
    HARMONY,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    DEEPSEEK_V32,
    DEEPSEEK_V4,
    DEEPSEEK_V41,
    KIMI,
    MINIMAX_M2,
    OLMO3,
    LFM2,
    LLAMA,
    PYTHONIC,
)
# The values of --tool_call_parser: our names and vLLM's. Where one covers several, the template decides.
TOOL_CALL_PARSERS: dict[str, tuple[ToolFormat, ...]] = {format.name: (format,) for format in TOOL_FORMATS} | {
    "deepseek_v4": (DEEPSEEK_V4, DEEPSEEK_V41),
    "glm45": (GLM,),
    "glm47": (GLM,),
    "granite4": (HERMES,),
    "granite_toolcall_parser": (QWEN3_CODER,),
    "llama3_json": (LLAMA,),
    "llama4_json": (LLAMA,),
    "llama4_pythonic": (PYTHONIC,),
    "mistral": (MISTRAL, MISTRAL_LIST),
    "openai": (HARMONY,),
    "qwen3_xml": (QWEN3_CODER,),
}


@dataclass(frozen=True)
class ReasoningFormat:
    """The marks around the reasoning, which comes before the answer."""

    open: str
    close: str


THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA4_THINK = ReasoningFormat("<|channel>thought", "<channel|>")
HARMONY_THINK = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>")
GRANITE_THINK = ReasoningFormat("Here is my thought process:", "Here is my response:")
SEED_THINK = ReasoningFormat("<seed:think>", "</seed:think>")

# In order of detection: a model gets the first whose opening mark is in its template, or else in its tokens.
REASONING_FORMATS = (HARMONY_THINK, GEMMA4_THINK, MISTRAL_THINK, SEED_THINK, THINK, GRANITE_THINK)
# The values of --reasoning_parser, as in vLLM.
REASONING_PARSERS = {
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "deepseek_v4": THINK,
    "gemma4": GEMMA4_THINK,
    "glm45": THINK,
    "glm47": THINK,
    "granite": GRANITE_THINK,
    "granite_thinking_parser": THINK,
    "kimi_k2": THINK,
    "minimax_m2": THINK,
    "mistral": MISTRAL_THINK,
    "nemotron_v3": THINK,
    "olmo3": THINK,
    "openai_gptoss": HARMONY_THINK,
    "qwen3": THINK,
    "seed_oss": SEED_THINK,
    "step3": THINK,
}
