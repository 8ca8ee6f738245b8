"""Gives the tensors of a PEFT adapter the names and shapes that the layers declare. Nothing is read here."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tp_engine.checkpoints.entry import Entry
from tp_engine.checkpoints.hf import names
from tp_engine.config import DTYPES
from tp_engine.declarations.adapters import EMBEDDING, HEAD
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.weights import EXPERT, expert_name
from tp_engine.errors import InputError

PREFIX = "base_model.model."
FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
EMBEDDING_FACTOR = re.compile(r"(?P<module>.+)\.lora_embedding_(?P<factor>[AB])")
# PEFT wraps a module once for each of its parameters that is adapted, and each wrapper calls what it wraps
# `base_layer`. Old releases also kept the name of the wrapper of a saved module.
WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.|$)")
STACK = re.compile(r"(?P<experts>.*\.experts)\.(?P<parameter>weight|gate_up_proj|down_proj)")
ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


class Factors(NamedTuple):
    """One matrix's A [rank, inputs] and B [outputs, rank]."""

    module: str  # As PEFT names it.
    a: Entry
    b: Entry


class ExpertSizes(NamedTuple):
    """The sizes of a layer's routed experts, by which their stacked factors are taken apart."""

    experts: int
    inputs: int
    width: int
    is_gated: bool


@dataclass
class Contents:
    """What an adapter's file holds, by declared name. Each routed expert has a name of its own."""

    factors: dict[str, Factors] = field(default_factory=dict)
    whole: dict[str, Entry] = field(default_factory=dict)


def split_expert(name: str) -> tuple[str, int | None]:
    """Return a declared name with the EXPERT placeholder for any expert's number, and that number."""
    match = ONE_EXPERT.search(name)
    return (ONE_EXPERT.sub(EXPERT, name), int(match[0])) if match else (name, None)


def contents_of(
    listed: Mapping[str, Entry],
    config: Mapping[str, Any],
    arch: Architecture,
    experts: Mapping[str, ExpertSizes],
) -> Contents:
    """Sort an adapter's tensors. `experts` is keyed by the declared name of each layer's `experts` module."""
    contents = Contents()
    for stored_name, entry in listed.items():
        name = stored_name.removeprefix(PREFIX)
        if name == stored_name or entry.dtype not in DTYPES:
            raise InputError(f"{stored_name} is not a floating-point tensor of one of the model's modules.")
        if match := FACTOR.fullmatch(name) or EMBEDDING_FACTOR.fullmatch(name):
            start, end = (len(PREFIX) + place for place in match.span("factor"))
            a, b = (listed.get(stored_name[:start] + factor + stored_name[end:]) for factor in "AB")
            if a is None or b is None or len(a.shape) != 2 or len(b.shape) != 2:
                raise InputError(f"{stored_name} is not one of a pair of matrices.")
            if match["factor"] == "B":
                contents.factors.update(_factors(Factors(match["module"], a, b), arch, experts))
        elif ".original_module." not in name:
            contents.whole.update(_declared(WRAPPERS.sub("", name), entry, arch))
    if arch.tied:
        _share_tied_table(contents.whole, config)
    return contents


def _declared(name: str, entry: Entry, arch: Architecture) -> Iterator[tuple[str, Entry]]:
    """Rename a tensor whose rows are a module's outputs, and split it if the module is fused."""
    for declared, rows in names.unfused(names.renamed({name: entry}, arch), arch).items():
        assert isinstance(rows, Entry)
        yield declared, rows


def _factors(
    pair: Factors, arch: Architecture, experts: Mapping[str, ExpertSizes]
) -> Iterator[tuple[str, Factors]]:
    """Yield the factors of each declared matrix in a module. The parts of a fused matrix share its A."""
    module = WRAPPERS.sub("", pair.module)
    stack = STACK.fullmatch(names.declared_name(f"{module}.weight"))
    if stack is None or stack["experts"] not in experts:
        for matrix, rows in _declared(f"{module}.weight", pair.b, arch):
            yield matrix, Factors(module, pair.a, rows)
        return
    sizes = experts[stack["experts"]]
    parameter = _stacked_parameter(pair, sizes)
    rank, remainder = divmod(pair.a.shape[0], sizes.experts)
    if remainder or pair.b.shape[1] != pair.a.shape[0]:
        raise InputError(f"it is for another model: its {module} is not for {sizes.experts} experts.")
    # A has the experts one after another, and B has them side by side within each column of the rank.
    label = f"{module}.{parameter}" if stack["parameter"] == "weight" else module
    for expert in range(sizes.experts):
        a = pair.a.rows(slice(expert * rank, (expert + 1) * rank))
        b = pair.b.transposed().rows(slice(expert, None, sizes.experts)).transposed()
        name = expert_name(f"{stack['experts']}.{EXPERT}.{parameter}.weight", expert)
        for matrix, part in names.unfused({name: b}, arch).items():
            assert isinstance(part, Entry)
            yield matrix, Factors(label, a, part)


def _stacked_parameter(pair: Factors, sizes: ExpertSizes) -> str:
    """Tell which of the experts' two parameters some factors adapt. The file does not name it."""
    first = "gate_up_proj" if sizes.is_gated else "up_proj"
    shapes = {
        first: (sizes.width * (2 if sizes.is_gated else 1), sizes.inputs),
        "down_proj": (sizes.inputs, sizes.width),
    }
    shape = pair.b.shape[0], pair.a.shape[1]
    fitting = [parameter for parameter, expected in shapes.items() if expected == shape]
    if len(fitting) != 1:
        raise InputError(
            f"its {pair.module} is {list(shape)}, which is not just one of this model's {shapes}. It is for "
            "another model, or from a release of PEFT that swapped the inputs and outputs of experts."
        )
    return fitting[0]


def _share_tied_table(whole: dict[str, Entry], config: Mapping[str, Any]) -> None:
    """Give a tied table to both its uses, unless `modules_to_save` has made a copy of it for one of them."""
    saved = [str(name).rpartition(".")[2] for name in config.get("modules_to_save") or ()]
    for given, other, module in ((EMBEDDING, HEAD, "embed_tokens"), (HEAD, EMBEDDING, "lm_head")):
        if given in whole and module not in saved:
            whole.setdefault(other, whole[given])
            return
