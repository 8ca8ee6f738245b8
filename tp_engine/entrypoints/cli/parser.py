"""The command line's grammar: the spellings of a flag, switches, JSON values, and --config files."""

import argparse
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tp_engine.config.compat.vllm_options import SHORT_FLAGS
from tp_engine.config.keywords import did_you_mean
from tp_engine.config.values import merged
from tp_engine.entrypoints.cli.config_file import read_config
from tp_engine.errors import InputError

TRUE_WORDS = ("true", "1", "enable", "on", "yes")
FALSE_WORDS = ("false", "0", "disable", "off", "no")
METAVARS = {int: "N", float: "X", dict: "JSON", Path: "FILE"}
FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)
OPTIMIZATION_LEVEL = re.compile(r"-O\d")  # vLLM's -O3, as a compiler spells it.


class Parser(argparse.ArgumentParser):
    """An argument parser that reads --tp_size, --tp-size and TensorRT-LLM's -tp_size as the same flag.

    A usage error raises InputError.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")

    def lead_help_with(self, example: str, names: Sequence[str]) -> None:
        """Open the help with an example, and with the flags of these names."""
        self.usage = "%(prog)s MODEL [options]"
        self.description = example
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        leading = [self._option_string_actions[f"--{name}"] for name in names]
        for group in self._action_groups:
            group._group_actions = [action for action in group._group_actions if action not in leading]
        main = self.add_argument_group("main options")
        main._group_actions = [*self._positionals._group_actions, *leading]
        self._positionals._group_actions = []
        self._action_groups.insert(0, self._action_groups.pop())

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """Parse a command line, together with its --config file.

        Flags may come on either side of a positional argument, and they override the file's values.
        """
        words = list(self._respelled(words))
        try:
            return self._parse_with_config(words)
        except InputError:
            self._refuse_unknown_flag(words)  # It is the cause of whatever argparse has met first.
            raise

    def _parse_with_config(self, words: list[str]) -> argparse.Namespace:
        finder = Parser(prog=self.prog, add_help=False)
        finder.add_argument("--config", type=Path)
        config = finder.parse_known_args(words)[0].config
        if config is None:
            return self.parse_intermixed_args(words)
        typed = {action.dest for word in words if (action := self._action(word))}
        args = self.parse_intermixed_args([*words, *self._config_words(config.expanduser(), typed)])
        if getattr(args, "positional_model", None) and "model" not in typed:
            args.model = None
        return args

    def _refuse_unknown_flag(self, words: Sequence[str]) -> None:
        for word in words:
            if FLAG.fullmatch(word) and word not in self._option_string_actions and not self._action(word):
                typed = word.partition("=")[0]
                hint = self._closest_flag(typed) or f" See {self.prog} --help."
                raise InputError(f"unrecognized flag {typed:.60}.{hint}")

    def _closest_flag(self, typed: str) -> str:
        """A suggestion, spelled with dashes or with underscores as the user's flag is."""
        hint = did_you_mean(_flag(typed), self._option_string_actions)
        return hint if "_" in typed else hint.replace("_", "-")

    def _action(self, word: str) -> argparse.Action | None:
        return self._option_string_actions.get(_flag(word)) if word.startswith("-") else None

    def _in_full(self, word: str) -> str:
        """The long form of one of vLLM's short flags, unless this parser has a flag of that name."""
        if OPTIMIZATION_LEVEL.fullmatch(word):
            word = f"-O={word[-1]}"
        short = re.split("[=.]", word, maxsplit=1)[0]
        if short not in SHORT_FLAGS or short in self._option_string_actions or self._action(short):
            return word
        in_full = f"--{SHORT_FLAGS[short]}{word.removeprefix(short)}"
        return in_full if self._action(in_full) else word

    def _respelled(self, words: Sequence[str]) -> Iterator[str]:
        """Rewrite the words into the one spelling that argparse knows.

        This covers dashes, vLLM's short flags, dotted JSON keys, and a boolean flag with no value.
        """
        rest = list(reversed(words))
        while rest:
            word = self._in_full(rest.pop())
            action = self._action(word)
            if action is None:
                yield word
                continue
            name, equals, value = word.partition("=")
            _, *keys = name.split(".")
            if keys and isinstance(action, MergeObjects | AnyValue) and (equals or rest):
                yield f"{_flag(word)}={_nested_json(keys, value if equals else rest.pop())}"
            elif keys:
                yield word
            elif action.type is switch and not equals and rest and not _is_switch_word(rest[-1]):
                yield f"{_flag(word)}=true"  # What follows is the model, or the next flag.
            else:
                yield _flag(word) + equals + value

    def _config_words(self, path: Path, typed: set[str]) -> Iterator[str]:
        """Turn a --config file into command-line words, skipping the options in `typed`."""
        for key, value in read_config(path).items():
            action = self._action(f"--{key}")
            if action is None or action.dest == "config":
                raise InputError(f"{path}: {self.prog} has no option {key!r:.60}.{self._closest_flag(key)}")
            if action.dest in typed:
                continue
            flag = _flag(f"--{key}")
            if action.nargs == 0:
                if not _is_switch_word(value):
                    raise InputError(f"{path}: {key} must be true or false, not {value!r:.60}.")
                if switch(str(value)):
                    yield flag
            elif isinstance(value, str):
                yield f"{flag}={value}"
            elif isinstance(action, AnyValue):
                yield f"{flag}={json.dumps(value)}"
            elif action.nargs == "+":
                yield from (flag, *value)
            elif isinstance(action, argparse._AppendAction):
                yield from (f"{flag}={item}" for item in value)
            else:
                raise InputError(f"{path}: {key} takes one value, not a list.")


class MergeObjects(argparse.Action):
    """A flag whose value is a JSON object. When it is repeated, the objects add up."""

    def __call__(self, parser: Any, args: argparse.Namespace, text: Any, flag: str | None = None) -> None:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise argparse.ArgumentError(self, f"is not valid JSON ({error})") from error
        if not isinstance(value, dict):
            raise argparse.ArgumentError(self, "must be a JSON object")
        setattr(args, self.dest, merged(getattr(args, self.dest) or {}, value))


class AnyValue(argparse.Action):
    """A flag that takes any one value. A JSON object is read as one, and adds up as in `MergeObjects`."""

    def __call__(self, parser: Any, args: argparse.Namespace, text: Any, flag: str | None = None) -> None:
        value = _json_or_text(text) if text.lstrip().startswith("{") else text
        earlier = getattr(args, self.dest)
        are_objects = isinstance(earlier, dict) and isinstance(value, dict)
        setattr(args, self.dest, merged(earlier, value) if are_objects else value)


def switch(word: str) -> bool:
    """Parse the value of a boolean flag."""
    if not _is_switch_word(word):
        raise argparse.ArgumentTypeError(f"must be true or false, not {word!r}")
    return word.lower() in TRUE_WORDS


def add_flag(
    parser: argparse._ActionsContainer, names: Sequence[str], kind: Any, help: str, **details: Any
) -> None:
    """Add a flag of type `kind` under each of `names`. Its value is None if it is not given.

    A boolean flag may stand alone, take true or false, or be turned off with --no_NAME.
    """
    flags = [f"--{name}" for name in names]
    if kind is bool:
        parser.add_argument(*flags, type=switch, nargs="?", const=True, metavar="BOOL", help=help)
        off = [f"--no_{name}" for name in names]
        off += [f"--disable_{name.removeprefix('enable_')}" for name in names if name.startswith("enable_")]
        parser.add_argument(*off, dest=names[0], action="store_const", const=False, help=argparse.SUPPRESS)
        return
    if not details.get("choices"):
        details.setdefault("metavar", METAVARS.get(kind, "TEXT"))
    if kind is list:
        details.setdefault("action", "extend" if "nargs" in details else "append")
    elif kind is dict:
        details["action"] = MergeObjects
    elif kind is object:
        details["action"] = AnyValue
    elif kind is Path:
        details["type"] = user_path
    elif kind in (int, float):
        details["type"] = kind
    parser.add_argument(*flags, help=help, **details)


def user_path(text: str) -> Path:
    """Parse a path and expand its ~, which a shell does not do in --output=~/file or in a --config file."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 - pathlib's raises for a name such as ~draft.


def _flag(word: str) -> str:
    name = word.partition("=")[0].partition(".")[0]
    return "--" + name.lstrip("-").replace("-", "_")


def _is_switch_word(word: object) -> bool:
    return isinstance(word, str) and word.lower() in (*TRUE_WORDS, *FALSE_WORDS)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _nested_json(keys: list[str], text: str) -> str:
    """Build the JSON for a dotted flag: as in vLLM, --flag.a.b 1 means --flag '{"a": {"b": 1}}'."""
    value = _json_or_text(text)
    for key in reversed(keys):
        value = {key.replace("-", "_"): value}
    return json.dumps(value)
