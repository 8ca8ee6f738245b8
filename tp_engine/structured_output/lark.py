"""A builder of grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# White space is bounded, or a weak model can write it for ever. This allows JSON indented by 4 to 8 levels.
GAP_PATTERN = r"[ ]{1,4}|\n{1,2}([ ]{1,32}|\t{1,8})?"
GAP = "GAP?"
ANY_TEXT = "/(?s:.*)/"
# The complement of nothing. Unlike with ANY_TEXT, llguidance sees at once that its own complement is empty.
ANY_BYTES = r"(~/[^\s\S]/)"
PREAMBLE = (
    # Otherwise the mask would bar all but one way to cut a fixed text into tokens.
    '%llguidance {"no_forcing": true}',
    f"GAP: /{GAP_PATTERN}/",
    "TEXT: /(?s:.+)/",
)
# A rule's parameter has 64 bits: one for each member that is tracked, and a counter above them.
MAX_TRACKED_MEMBERS = 60
COUNTER = f"[{MAX_TRACKED_MEMBERS}:64]"
# A model that was not told the schema might never come to a required key by itself.
MAX_UNLISTED_BEFORE_REQUIRED = 8


class Members(NamedTuple):
    """Expressions for the members of an object. The required and the optional ones are tracked."""

    required: Sequence[str]  # Each comes once.
    optional: Sequence[str]  # Each comes at most once.
    untracked: Sequence[str]  # These may come twice, which JSON allows.
    unlisted: str | None  # Any member whose key the schema does not list.


class Grammar:
    """A Lark grammar under construction.

    Its methods define rules and return expressions for use in other rules. Equal definitions share a name.
    """

    def __init__(self, tokens: Mapping[str, int] | None = None) -> None:
        """`tokens` maps each mark that the model writes as a single token to that token's id."""
        self.size = 0  # Characters.
        self._tokens = tokens or {}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._token_finder = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines = list(PREAMBLE)
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        """Return the finished grammar, with `start` as its start rule."""
        return "\n".join([*self._lines, f"start: {start}\n"])

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, *alternatives: str) -> str:
        line = f"{name}: {' | '.join(alternatives)}"
        self._lines.append(line)
        self.size += len(line)
        return name

    def rule(self, *alternatives: str) -> str:
        return self._shared("r", " | ".join(alternatives))

    def terminal(self, *alternatives: str) -> str:
        """Define a lexeme, and return its name. It cannot refer to rules or tokens."""
        return self._shared("T", " | ".join(alternatives))

    def lazy(self, *alternatives: str) -> str:
        """Define a lexeme that ends as soon as it matches, even if another lexeme could go on."""
        return self._shared("lazy", " | ".join(alternatives), options="[lazy]")

    def text_until(self, mark: str, body: str = ANY_TEXT) -> str:
        """Text that the terminal `body` matches, and then the first `mark`."""
        return self.lazy(f"{body} {quoted(mark)}")

    def is_token(self, mark: str) -> bool:
        return mark in self._tokens

    def as_tokens(self, text: str) -> str:
        """Return a literal whose marks must be written as their own tokens, and not spelled out."""
        parts = filter(None, self._token_finder.split(text))
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else quoted(part) for part in parts
        )

    def in_any_order(self, members: Members, separator: str) -> str:
        """Return an expression for the members in any order, or "" if there can be none.

        It uses llguidance's parametric rules, with a bit for each tracked member that has been written.
        """
        tracked = [self.rule(member) for member in (*members.required, *members.optional)]
        loose = [*members.untracked, *filter(None, [members.unlisted])]
        if not tracked:
            return f"({self.rule(*loose)} {self._repeated(loose, separator)})?" if loose else ""

        # `after` follows any member. It takes the loose ones, and `rest` takes the next one that counts.
        after = self.new_name()
        rest = self.new_name()
        firsts = [f"{member} {after}::{1 << bit:#x}" for bit, member in enumerate(tracked)]
        steps = [
            f"{separator} {member} {after}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(tracked)
        ]
        if members.untracked:
            firsts.append(f"{self.rule(*members.untracked)} {after}::0x0")
        if members.unlisted:
            firsts.append(f"{members.unlisted} {after}::{1 << MAX_TRACKED_MEMBERS:#x}")
        any_loose = f"{self._repeated(loose, separator)} {rest}::_"
        if not members.required:
            self.define(f"{after}::_", any_loose)
            self.define(f"{rest}::_", '""', *steps)
            return f"{self.rule(*firsts)}?"

        is_complete = f"is_ones([0:{len(members.required)}])"
        if members.unlisted:
            is_allowed = f"and(not({is_complete}), lt({COUNTER}, {MAX_UNLISTED_BEFORE_REQUIRED}))"
            steps.append(f"{separator} {members.unlisted} {after}::incr({COUNTER}) %if {is_allowed}")
        only_listed = f"{self._repeated(members.untracked, separator)} {rest}::_"
        self.define(f"{after}::_", f"{any_loose} %if {is_complete}", f"{only_listed} %if not({is_complete})")
        self.define(f"{rest}::_", f'"" %if {is_complete}', *steps)
        return self.rule(*firsts)

    def _repeated(self, members: Sequence[str], separator: str) -> str:
        return self.rule(f"({separator} {self.rule(*members)})*") if members else ""

    def _shared(self, prefix: str, definition: str, options: str = "") -> str:
        if (prefix, definition) not in self._names:
            name = self.new_name(prefix)
            self.define(name + options, definition)
            self._names[prefix, definition] = name
        return self._names[prefix, definition]


def quoted(text: str) -> str:
    """Return `text` as a Lark literal. A lone surrogate, which no model can write, becomes "?"."""
    valid = text.encode(errors="replace").decode()
    return json.dumps(valid, ensure_ascii=False).replace("\x7f", "\\u007f")
