"""Adapts a conversation to what its chat template accepts, so that it is never refused and loses no text.

A change is made only if a trial rendering shows that the template needs it (see `TemplateProbe`). So a
conversation that the template already handles gets the prompt that transformers would make. A trial is named
by its "shape", a string with a word for each turn, such as "user call result".

A change never depends on anything after the assistant's next turn, unless the template itself does. So the
prompt of earlier turns stays the same as the conversation grows, and the prefix cache hits.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count, takewhile
from string import digits
from typing import Any

from tp_engine.config.json_budget import check_costly_values
from tp_engine.errors import InputError
from tp_engine.frontend.chat.templates import TemplateProbe, ToolSupport, arguments_object
from tp_engine.frontend.chat.tool_calls.call_writer import to_json, write_calls
from tp_engine.frontend.chat.tool_calls.formats import ToolFormat
from tp_engine.frontend.chat.tool_types import as_function_call
from tp_engine.frontend.text.chat import REASONING_FIELDS, Message, plain_messages

Call = dict[str, Any]

INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write its name and its arguments like this:
{example}
If you need no function, or already have its result, answer in plain words."""
DOCUMENTS = """You can use these documents:
<documents>
{documents}
</documents>"""
EXAMPLE = {"id": "0", "function": {"name": "the_name", "arguments": {"a_parameter": "its value"}}}
# Text that is moved into a turn of another role says whose it is.
RESULT_LABEL = "The function returned: "
SYSTEM_LABEL = "System message: "
USER_LABEL = "The user adds: "
ASSISTANT_LABEL = "You said with this call: "
NO_RESULT = "No result has come."
SHORT_ID_LENGTH = 9  # Mistral's templates require call ids of this length.

# For each kind of turn, the shortest usual conversation that ends with it, as a shape for `TemplateProbe`.
LEADING_TO = {
    "system": "system",
    "user": "user",
    "assistant": "user assistant",
    "call": "user call",
    "result": "user call result",
}
# The usual continuation after each kind of turn. Some templates notice a wrong order only later.
GOING_ON = {"user": "assistant user", "assistant": "user", "call": "result assistant user"}
USUAL_ORDER = {("user", "assistant"), ("assistant", "user"), ("tool", "assistant")}  # Pairs of roles.
# For each kind of turn, a shape in which such a turn is empty.
WITH_AN_EMPTY = {
    "system": "empty+system user",
    "user": "empty+user",
    "assistant": "user empty+assistant user",
    "result": "user call empty+result",
}


def read_messages(messages: object) -> list[Message]:
    """Return validated copies of the messages. Tool call arguments are left as they were given."""
    plain = plain_messages(messages)
    for index, message in enumerate(plain):
        if message["role"] == "developer":
            message["role"] = "system"
        for name in ("audio", "function_call"):
            if name in message:
                raise InputError(f"messages[{index}].{name} is not supported.", "messages")
        calls = message.pop("tool_calls", [])
        if isinstance(calls, list | tuple):
            calls = list(map(as_function_call, calls))
        if not isinstance(calls, list) or not all(map(_is_call, calls)):
            raise InputError(
                f"messages[{index}].tool_calls must be a list of calls, each with a function that has a name "
                "and arguments.",
                "messages",
            )
        if calls and message["role"] != "assistant":
            raise InputError(f"messages[{index}] has tool_calls, but is not the assistant's.", "messages")
        if calls:
            message["tool_calls"] = [{**call, "type": call.get("type") or "function"} for call in calls]
    arguments = [call["function"]["arguments"] for message in plain for call in message.get("tool_calls", ())]
    texts = [given for given in arguments if isinstance(given, str)]
    check_costly_values(texts, "The JSON in the arguments of earlier calls", "messages")
    return plain


def _is_call(call: object) -> bool:
    match call:
        case {"function": {"name": str(), "arguments": str() | dict()}}:
            return True
    return False


def describe_tools(messages: list[Message], tools: Sequence[Mapping[str, Any]], format: ToolFormat) -> None:
    """Describe the tools and the call format in the first turn, for a template that does not list tools."""
    listed = "\n".join(to_json(tool.get("function", tool)) for tool in tools)
    _add_to_first_turn(messages, INSTRUCTIONS.format(tools=listed, example=write_calls(format, [EXAMPLE])))


def describe_documents(messages: list[Message], documents: Sequence[Mapping[str, Any]]) -> None:
    """Add the documents to the first turn, for a template that does not show them."""
    _add_to_first_turn(messages, DOCUMENTS.format(documents="\n".join(map(to_json, documents))))


def _add_to_first_turn(messages: list[Message], instructions: str) -> None:
    """Add instructions to the first turn. No system turn is created, since some templates have none."""
    first = messages[0]
    if first["role"] == "system":
        first["content"] = f"{first['content']}\n\n{instructions}"
    elif first["role"] == "user":
        first["content"] = f"{instructions}\n\n{first['content']}"
    else:
        messages.insert(0, {"role": "user", "content": instructions})


@dataclass(eq=False)
class Turn:
    """A message that is being adapted. Its text is kept in paragraphs, so that joining takes linear time."""

    role: str
    paragraphs: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    fields: Message = field(default_factory=dict)  # The message's other fields, such as `tool_call_id`.
    has_call: bool = False  # Whether it is a result whose call has been found.

    @classmethod
    def from_message(cls, message: Message) -> "Turn":
        own = ("role", "content", "tool_calls", *REASONING_FIELDS)
        return cls(
            message["role"],
            [message["content"]] if message["content"] else [],
            [message["reasoning_content"]] if "reasoning_content" in message else [],
            message.get("tool_calls", []),
            {name: value for name, value in message.items() if name not in own},
        )

    @property
    def kind(self) -> str:
        """The word for this turn in a shape, such as `user`, `call` or `result`."""
        if self.calls:
            return "call"
        return "result" if self.role == "tool" else self.role

    @property
    def text(self) -> str:
        return "\n\n".join(self.paragraphs)

    def join(self, later: "Turn") -> None:
        self.paragraphs += later.paragraphs
        self.reasoning += later.reasoning
        self.calls += later.calls

    def as_users(self, label: str) -> "Turn":
        """Return this turn's text as a user turn, with a label that says where it came from."""
        return Turn("user", [label + self.text])

    def to_message(self, support: ToolSupport) -> Message:
        message = {"role": self.role, "content": self.text, **self.fields}
        if self.reasoning:
            message |= dict.fromkeys(REASONING_FIELDS, "\n\n".join(self.reasoning))
        return support.calling_turn(message | {"tool_calls": self.calls}) if self.calls else message


class ConversationAdapter:
    """Rewrites one request's messages until the chat template accepts them and keeps all their text."""

    def __init__(self, probe: TemplateProbe, support: ToolSupport, has_tools: bool) -> None:
        """`has_tools` says whether the template is given tools, which changes what some templates accept."""
        self._probe = probe
        self._support = support
        self._has_tools = has_tools
        self._skips_role = cache(probe.skips_role)
        self._call_numbers = count()

    def adapt(self, messages: list[Message], opens_turn: bool) -> list[Message]:
        """Convert the result of `read_messages` to the messages for the template.

        `opens_turn` says that a new turn follows. If none does, the last turn may be empty or lack results.
        """
        turns = list(self._with_exchanges_fitted(list(map(Turn.from_message, messages)), opens_turn))
        turns = self._with_roles_in_order(turns)
        turns = list(self._with_text_beside_calls_kept(turns))
        self._keep_system_turn(turns)
        for turn in turns if opens_turn else turns[:-1]:
            is_empty = not turn.paragraphs and not any(turn.reasoning)
            if is_empty and turn.kind in WITH_AN_EMPTY and not self._takes(WITH_AN_EMPTY[turn.kind]):
                turn.paragraphs = [" "]
        return [turn.to_message(self._support) for turn in turns]

    def _takes(self, *words: str) -> bool:
        """Return whether the template accepts the shape that these words make."""
        return self._probe.takes(" ".join(filter(None, words)), self._has_tools)

    # Calls and their results.

    def _with_exchanges_fitted(self, turns: list[Turn], opens_turn: bool) -> Iterator[Turn]:
        """Adapt each exchange: a turn with calls, and all that follows until the next assistant turn."""
        call_ids = {str(call["id"]) for turn in turns for call in turn.calls if call.get("id")}
        start = 0
        while start < len(turns):
            end = start + 1
            if turns[start].calls:
                while end < len(turns) and turns[end].role != "assistant":
                    end += 1
                is_unfinished = start == len(turns) - 1 and not opens_turn
                yield from self._exchange(turns[start], turns[start + 1 : end], call_ids, is_unfinished)
            else:
                yield turns[start]
            start = end

    def _exchange(
        self, turn: Turn, following: list[Turn], call_ids: set[str], is_unfinished: bool
    ) -> list[Turn]:
        """Adapt one exchange. If the template needs it, each call gets a result directly after it."""
        results = _results_of(turn.calls, following, call_ids)
        self._fit_ids(turn.calls, results)
        must_split = (
            len(turn.calls) > 1
            and self._support.writes_calls
            and not self._takes("user two_calls result result")
        )
        if not must_split and (is_unfinished or self._takes_as_it_is(results, following)):
            fitted = [turn, *following]
        else:
            answers = [result or _no_result(call) for call, result in zip(turn.calls, results, strict=True)]
            fitted = _one_call_a_turn(turn, answers) if must_split else [turn, *answers]
            fitted += [other for other in following if not other.has_call]
            if is_unfinished:
                fitted.pop()
        if not self._support.writes_calls:
            self._write_calls_in_text(turn)
        return fitted

    def _takes_as_it_is(self, results: list[Turn | None], following: list[Turn]) -> bool:
        """Whether the results may stay where they are, and calls that have none may stay so."""
        given = [turn for turn in following if turn.has_call]
        is_in_order = given == results[: len(given)]
        if not (self._support.writes_calls and self._support.writes_results):
            return is_in_order
        if not is_in_order and not self._probe.identifies_results:
            return False
        before_last = takewhile(lambda turn: turn is not given[-1], following) if given else ()
        between = {turn.kind for turn in before_last if not turn.has_call}
        if "result" in between and not self._takes_results_without_calls():
            return False
        shapes = [f"user call {kind} result assistant" for kind in between & LEADING_TO.keys()]
        if not given:
            shapes += ["user call", *(f"user call {kind} {after}" for kind, after in GOING_ON.items())]
        elif len(given) < len(results):
            shapes.append("user two_calls result assistant")
        return all(map(self._takes, shapes))

    def _takes_results_without_calls(self) -> bool:
        shapes = ("user result assistant user", "user assistant result assistant user")
        return self._support.takes_any_call_id and all(map(self._takes, shapes))

    def _fit_ids(self, calls: list[Call], results: list[Turn | None]) -> None:
        """Give each call an id of its own, in the form that the model knows, and give its result the same."""
        pattern = self._support.format.call_id
        taken = set()
        for call, result in zip(calls, results, strict=True):
            number = next(self._call_numbers)
            name = call["function"]["name"]
            id = call.get("id")
            if not isinstance(id, str) or not id or id in taken:
                id = f"call_{number}"
            # Kimi's ids name the function, and the model copies whatever form it sees in earlier turns.
            if "{name}" in pattern and id.rstrip(digits) != pattern.format(name=name, number=""):
                id = pattern.format(name=name, number=number)
            if not self._support.takes_any_call_id and len(id) != SHORT_ID_LENGTH:
                id = hashlib.sha256(id.encode(errors="replace")).hexdigest()[:SHORT_ID_LENGTH]
            taken |= {id, str(call.get("id"))}
            call["id"] = id
            if result:
                result.fields["tool_call_id"] = id

    def _write_calls_in_text(self, turn: Turn) -> None:
        functions = [call["function"] for call in turn.calls]
        calls = [{"function": {**own, "arguments": arguments_object(own["arguments"])}} for own in functions]
        turn.paragraphs = ["\n".join(filter(None, [turn.text, write_calls(self._support.format, calls)]))]
        turn.calls = []

    def _with_text_beside_calls_kept(self, turns: list[Turn]) -> Iterator[Turn]:
        """Move the text of a turn with tool calls, wherever the template would drop it.

        Some templates always drop such text, some after the first round of calls, and some after an answer.
        """
        last_answer = max((index for index, turn in enumerate(turns) if turn.kind == "assistant"), default=-1)
        before = "user"
        for index, turn in enumerate(turns):
            if turn.calls:
                after = "result assistant user" if index < last_answer else "result"
                if turn.paragraphs and not self._takes(before, "text+call", after):
                    yield from self._text_moved_out(turn, turns[index + 1 : index + 2])
                elif turn.paragraphs and any(turn.reasoning) and self._has_one_place_for_both():
                    turn.paragraphs = [*turn.reasoning, *turn.paragraphs]
                    turn.reasoning = []
                before = "user call result"
            yield turn

    def _has_one_place_for_both(self) -> bool:
        """Whether a call may have reasoning or text beside it, but not both, as in gpt-oss's template."""
        takes_both = self._takes("user reasoning+text+call result")
        return not takes_both and self._takes("user reasoning+call result")

    def _text_moved_out(self, turn: Turn, next_turns: list[Turn]) -> list[Turn]:
        """Leave `turn` with only text or only calls, and return the turn to put before it, if any.

        The best is to write the calls into the text, as the model did. The next best is a turn for the text
        alone. The last resort is to put the text into the result.
        """
        calls_may_follow_text = "" not in self._support.format.openers
        if calls_may_follow_text and self._takes("user assistant result assistant user"):
            self._write_calls_in_text(turn)
            return []
        spoken = Turn("assistant", turn.paragraphs)
        turn.paragraphs = []
        if next_turns and not self._takes("user assistant call", GOING_ON["call"]):
            next_turns[0].paragraphs.insert(0, ASSISTANT_LABEL + spoken.text)
            return []
        if turn.reasoning and self._takes("user reasoning+assistant call result"):
            spoken.reasoning, turn.reasoning = turn.reasoning, []
        return [spoken]

    # Roles.

    def _with_roles_in_order(self, turns: list[Turn]) -> list[Turn]:
        """Join, relabel or separate turns until their roles come in an order that the template accepts."""
        has_user = any(turn.role == "user" for turn in turns)
        fitted: list[Turn] = []
        latest: Turn | None = None  # Of the fitted turns, the latest that is not a system turn.
        for given in turns:
            turn = self._in_a_role_that_is_written(given, latest)
            if turn.role == "system":
                self._add_system_turn(fitted, turn, latest)
            elif latest is None:
                self._add_opening_turn(fitted, turn, has_user)
            elif turn is not given and fitted[-1].role == "user":  # It has only now become the user's.
                fitted[-1].join(turn)
            else:
                self._add_later_turn(fitted, turn, latest)
            if fitted[-1].role != "system":
                latest = fitted[-1]
        if latest is None and not self._takes("system"):
            fitted.append(Turn("user"))
        return fitted

    def _in_a_role_that_is_written(self, turn: Turn, latest: Turn | None) -> Turn:
        """Return the turn, or a labelled user turn in its place if the template would drop its role."""
        if turn.role == "tool":
            is_written = self._support.writes_results and (
                turn.has_call or (latest is not None and self._takes_results_without_calls())
            )
            return turn if is_written else turn.as_users(RESULT_LABEL)
        if turn.role in ("system", "user", "assistant") or not self._skips_role(turn.role):
            return turn
        return turn.as_users(f"{turn.role}: ")

    def _add_system_turn(self, fitted: list[Turn], turn: Turn, latest: Turn | None) -> None:
        """Append a system turn.

        If it comes late and the template cannot place it, it stays where it is as part of a turn of another
        role. Moving it to the top would change the start of the prompt, and so lose the whole cached prefix.
        """
        before = "" if latest is None else _leading_to(latest)
        after = "assistant user" if latest is not None and latest.role != "assistant" else "user"
        if fitted and fitted[-1].role == "system":
            if self._takes(before, "system system", after):
                fitted.append(turn)
            else:
                fitted[-1].join(turn)
        elif latest is None:
            fitted.append(turn if self._takes("system user") else Turn("user", turn.paragraphs))
        elif self._takes(before, "system") and self._takes(before, "system", after):
            fitted.append(turn)
        elif latest.role in ("user", "tool"):
            # A user's turn after a result would make many templates drop the reasoning that came before it.
            latest.join(turn.as_users(SYSTEM_LABEL))
        else:
            fitted.append(turn.as_users(SYSTEM_LABEL))

    def _add_opening_turn(self, fitted: list[Turn], turn: Turn, has_user: bool) -> None:
        """Append the first non-system turn, after an empty user turn if one must come first."""
        if turn.role == "assistant":
            after = GOING_ON[turn.kind] if has_user else GOING_ON[turn.kind].removesuffix("user")
            if not self._takes("system" if fitted else "", turn.kind, after):
                fitted.append(Turn("user"))
        fitted.append(turn)

    def _add_later_turn(self, fitted: list[Turn], turn: Turn, latest: Turn) -> None:
        """Append a turn. If it may not follow the last, join them or put an empty turn between them."""
        follows_system = fitted[-1] is not latest
        is_usual = (latest.role, turn.role) in USUAL_ORDER and not follows_system
        before = f"{_leading_to(latest)} system" if follows_system else _leading_to(latest)
        if is_usual or turn.kind not in GOING_ON or self._takes(before, turn.kind, GOING_ON[turn.kind]):
            fitted.append(turn)
        elif follows_system:
            fitted += [Turn("assistant" if turn.role == "user" else "user"), turn]
        else:
            latest.join(turn.as_users(USER_LABEL) if latest.role == "tool" else turn)

    def _keep_system_turn(self, turns: list[Turn]) -> None:
        """Move the system text into the last user turn, if the template would otherwise drop it.

        Mistral Nemo's template puts it there itself, but only if no other turn follows.
        """
        if turns[0].role != "system" or turns[-1].role not in ("assistant", "tool"):
            return
        users = [turn for turn in turns if turn.role == "user"]
        ending = "assistant" if turns[-1].kind == "assistant" else "call result"
        if users and not self._takes("system user", ending):
            users[-1].paragraphs[:0] = turns.pop(0).paragraphs


def _leading_to(turn: Turn) -> str:
    """Return the shortest shape that ends with this kind of turn. An unknown role counts as the user's."""
    return LEADING_TO.get(turn.kind, "user")


def _results_of(calls: list[Call], following: list[Turn], call_ids: set[str]) -> list[Turn | None]:
    """Return each call's result or None, matching them by id, then by name, and then by order.

    `call_ids` holds the call ids of the whole conversation. A result with one of them is matched only by id.
    """
    results: list[Turn | None] = [None] * len(calls)

    def match(given: list[Turn], of_call: Callable[[Call], Any], of_result: Callable[[Turn], Any]) -> None:
        waiting: dict[str, deque[int]] = defaultdict(deque)
        for index, call in enumerate(calls):
            if results[index] is None:
                waiting[str(of_call(call))].append(index)
        for result in given:
            if not result.has_call and (indices := waiting[str(of_result(result))]):
                results[indices.popleft()] = result
                result.has_call = True

    given = [turn for turn in following if turn.role == "tool"]
    with_id = [result for result in given if str(result.fields.get("tool_call_id")) in call_ids]
    without_id = [result for result in given if str(result.fields.get("tool_call_id")) not in call_ids]
    match(with_id, lambda call: call.get("id"), lambda result: result.fields["tool_call_id"])
    match(without_id, lambda call: call["function"]["name"], lambda result: result.fields.get("name", ""))
    match(without_id, lambda call: "", lambda result: "")
    return results


def _no_result(call: Call) -> Turn:
    return Turn("tool", [NO_RESULT], fields={"tool_call_id": call["id"]}, has_call=True)


def _one_call_a_turn(turn: Turn, results: list[Turn]) -> list[Turn]:
    """Give each parallel call its own turn and result. The first keeps the text and reasoning."""
    calling = [turn, *(Turn("assistant", calls=[call]) for call in turn.calls[1:])]
    turn.calls = turn.calls[:1]
    return [each for pair in zip(calling, results, strict=True) for each in pair]
