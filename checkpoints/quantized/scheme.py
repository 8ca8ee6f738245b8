"""A model's quantization scheme, and the helpers that each method's config parser is built from."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from tp_engine.checkpoints.hf.hybrid_names import fused_names
from tp_engine.checkpoints.hf.names import declared_name, published_names
from tp_engine.errors import InputError
from tp_engine.quantization.encodings import WHOLE, Encoding, Packing

ONE_EXPERT = re.compile(r"experts.*\d")
WRAPPER = re.compile(r"^(model\.language_model|language_model\.model)\.")


class Modules:
    """A set of modules, as a quantization config names them. Only a model without its weights is matched
    against it.

    A name matches any consecutive dotted parts of a module's, such as `self_attn` or
    `model.layers.*.mlp.gate`. A regular expression must match from the start.
    """

    def __init__(self, names: Sequence[str] = (), regexes: Iterable[str] = ()) -> None:
        names = [WRAPPER.sub("model.", name) for name in names] + [
            declared_name(f"{name}.").removesuffix(".") for name in names
        ]
        names = list(dict.fromkeys(names))
        regexes = list(regexes)
        self.tells_experts_apart = any(map(ONE_EXPERT.search, (*names, *regexes)))
        self._names = set(names)
        regexes += [fnmatch.translate(name + rest) for name in names if "*" in name for rest in ("", ".*")]
        try:
            self._regexes = [re.compile(regex) for regex in regexes]
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"A module's pattern is not a regular expression ({error}).") from error

    def __contains__(self, module: str) -> bool:
        """Whether the set includes a module, given by its declared name."""
        if any(fused in self for fused in fused_names(module)):
            return True
        parts = module.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        if self._names and not self._names.isdisjoint(runs):
            return True
        return any(regex.match(name) for regex in self._regexes for name in published_names(module))


Settings = Mapping[str, Any]
T = TypeVar("T")

LARGEST_GROUP = 2**20
FP8_BY_TENSOR = Encoding(Packing.BYTES, "fp8", group_rows=WHOLE)
FP8_BY_ROW = Encoding(Packing.BYTES, "fp8")
NVFP4 = Encoding(Packing.NIBBLES, "e2m1", group=16)
MXFP4 = Encoding(Packing.NIBBLES, "e2m1", group=32)
MXFP8 = Encoding(Packing.BYTES, "fp8", group=32)
FP8_BY_BLOCK = Encoding(Packing.BYTES, "fp8", group=128, group_rows=128)
EXPERTS = Modules(["experts"])
HEAD = Modules(["lm_head"])


class Rule(NamedTuple):
    """Some modules, and their encoding. None leaves them unquantized."""

    modules: Modules
    encoding: Encoding | None
    # Whether it leaves out the embedding, the head and routers, which a tool quantizes only if told to.
    only_layer_matrices: bool = False


@dataclass(frozen=True)
class Scheme:
    """How a model's config says that it is quantized. If the weights are present, their tensors decide."""

    method: str
    default: Encoding | None  # The encoding of the layers' matrices that no rule names.
    rules: tuple[Rule, ...] = ()  # The first rule that names a module applies.

    @property
    def encodings(self) -> tuple[Encoding, ...]:
        """The scheme's distinct encodings. Where two fit the same tensors, the more general comes first."""
        named = dict.fromkeys(filter(None, (self.default, *(rule.encoding for rule in self.rules))))
        return tuple(sorted(named, key=lambda it: (not it.is_act_order, not it.has_zeros)))

    def encoding_of(self, module: str, is_layer_matrix: bool) -> Encoding | None:
        otherwise = self.default if is_layer_matrix else None
        rules = (rule for rule in self.rules if is_layer_matrix or not rule.only_layer_matrices)
        return next((rule.encoding for rule in rules if module in rule.modules), otherwise)


def choose(setting: str, value: object, choices: Mapping[Any, T]) -> T:
    """Return `choices[value]`, or raise an error that lists the supported values of the setting."""
    if value not in choices:
        names = ", ".join(map(str, choices))
        raise InputError(f"{setting} {value!r:.60} is not supported. These are: {names}.")
    return choices[value]


def refuse_if_set(settings: Settings, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise InputError(f"{name} is not supported, and leaving it out would change the results.")


def in_blocks(setting: str, encoding: Encoding, shape: tuple[int, int]) -> Encoding:
    rows, columns = shape
    if not 0 < min(shape) <= max(shape) <= LARGEST_GROUP:
        raise InputError(f"{setting} {list(shape)} is not a block's size.")
    return replace(encoding, group_rows=rows, group=columns)


class _Exclusions(Struct):
    """The keys under which tools list the modules that they left unquantized."""

    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None


def exclusions(settings: Settings) -> Rule:
    """Return the rule for the modules that the config lists as unquantized."""
    lists = msgspec.structs.astuple(msgspec.convert(settings, _Exclusions))
    return Rule(named_modules([name for names in lists for name in names or ()]), None)


def named_modules(names: list[str]) -> Modules:
    regexes = [name.removeprefix("re:") for name in names if name.startswith("re:")]
    return Modules([name for name in names if not name.startswith("re:")], regexes)
