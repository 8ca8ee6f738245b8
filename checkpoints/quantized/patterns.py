"""The ways in which a quantization_config names modules. Only a model without its weights needs them."""

import fnmatch
import re
from collections.abc import Iterable

from tp_engine.checkpoints.hf.hybrid_names import fused_names
from tp_engine.checkpoints.hf.names import declared_name, published_names
from tp_engine.errors import InputError

ONE_EXPERT = re.compile(r"experts.*\d")


class Modules:
    """A set of modules.

    A name is a run of a module's dotted parts, such as `self_attn` or `model.layers.*.mlp.gate`.
    A regular expression must match from the start.
    """

    def __init__(self, names: Iterable[str] = (), regexes: Iterable[str] = ()) -> None:
        names = [declared_name(f"{name}.").removesuffix(".") for name in names]
        regexes = list(regexes)
        self.tells_experts_apart = any(map(ONE_EXPERT.search, (*names, *regexes)))
        self._names = set(names)
        regexes += [fnmatch.translate(name + rest) for name in names if "*" in name for rest in ("", ".*")]
        try:
            self._regexes = [re.compile(regex) for regex in regexes]
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"A module's pattern is not a regular expression ({error}).") from error

    def __contains__(self, module: str) -> bool:
        """`module` is a declared name."""
        if any(fused in self for fused in fused_names(module)):
            return True
        parts = module.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        if self._names and not self._names.isdisjoint(runs):
            return True
        return any(regex.match(name) for regex in self._regexes for name in published_names(module))
