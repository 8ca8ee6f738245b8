"""LoRA adapters as plain data, and the weights that a rank holds for them.

An adapted matrix W computes W x + scale * B A x. An adapter may also replace a module whole, which is PEFT's
`modules_to_save`. Either way its matrices run on the MoE kernels: they lie in stacks in which each adapter is
an expert, and each token is routed to its request's adapter.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tp_engine.declarations.weights import EXPERT, Columns, Part, Role, Sparsity, Weight
from tp_engine.quantization.formats import WeightFormat

BASE_MODEL = 0  # The adapter id that means no adapter. Adapters count from 1, in the order given.
NOT_LOADED = -1  # The `load_id` at an id whose adapter has been unloaded.
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
HEAD_UPDATE = "lm_head.lora0"  # The name of the adapters' changes to the LM head, even if it is tied.
EMBEDDING_UPDATE = "embed_tokens.lora0"
WHOLE = "whole"  # Beside "a" and "b", the third kind of tensor that an adapter has for a module.
EVERY_ADAPTER = "all"  # In place of an adapter's id, for an embedding table that interleaves all of theirs.


class LowRank(NamedTuple):
    """The LoRA rank and scale of one adapter for one matrix."""

    rank: int
    scale: float


@dataclass(frozen=True)
class Adapter:
    """A PEFT folder that has been checked against the model.

    Tensors go by their declared names. The routed experts of a layer share one, with the EXPERT placeholder.
    """

    name: str
    path: Path
    matrices: dict[str, LowRank]
    replaced: tuple[str, ...] = ()  # The matrices, biases and norms that it brings whole.
    is_slot: bool = False  # Whether a running rank may overwrite it with another adapter.
    # For an adapter that was loaded while the engine ran: what tells it from others that had the same id, and
    # the user's folder, of which `path` is a copy.
    load_id: int = 0
    origin: Path | None = None
    adapts_tower: bool = False  # Its part for the vision tower is not applied, so it takes no images.

    def changes(self, name: str) -> bool:
        return name in self.matrices or name in self.replaced


def widened(adapter: Adapter, ranks: Mapping[str, int]) -> Adapter:
    """Return the adapter with these matrices and LoRA ranks, which include its own. The rest is zeros."""
    scales = {matrix: low_rank.scale for matrix, low_rank in adapter.matrices.items()}
    return replace(adapter, matrices={it: LowRank(rank, scales.get(it, 1.0)) for it, rank in ranks.items()})


def factor_source(adapter: int | str, factor: str, matrix: str) -> str:
    """Return the source name under which an adapter's A, B or WHOLE for a matrix is read."""
    return f"adapter.{adapter}.{factor}.{matrix}"


def update_name(matrix: str, part: int) -> str:
    """Return the name of the adapters' weights for one part of a matrix, before `.a`, `.b` or `.whole`."""
    return f"{matrix}.lora{part}"


def ranks_for(adapters: Sequence[Adapter], matrix: str) -> dict[int, int]:
    """Return the LoRA rank of each adapter that has factors for a matrix, by the adapter's id."""
    numbered = enumerate(adapters, start=1)
    return {
        number: adapter.matrices[matrix].rank for number, adapter in numbered if matrix in adapter.matrices
    }


def replacing(adapters: Sequence[Adapter], tensor: str) -> tuple[int, ...]:
    """Return the ids of the adapters that bring a tensor whole."""
    return tuple(number for number, adapter in enumerate(adapters, start=1) if tensor in adapter.replaced)


def ids_per_adapter(experts: int) -> int:
    """Return the stride of the ids that name one adapter's factors for one routed expert.

    The id is adapter * stride + expert. A padding token's expert is -1, which lands on a spare id.
    """
    return experts + 1


def matrix_updates(
    adapters: Sequence[Adapter], format: WeightFormat, name: str, weight: Weight, part: Part, bias: bool
) -> Iterator[Weight]:
    """Yield the stacks with which adapters change one part of a matrix, or of a stack of routed experts.

    A is sharded like the matrix's columns and B like its rows, so any all-reduce that follows also sums the
    LoRA term. A replacement is sharded as the matrix is.
    """
    common = replace(
        weight,
        role=Role.ADAPTER,
        format=format,
        sparsity=Sparsity(top_k=1, experts=1 + len(adapters)),
        is_routed_alone=False,
    )
    if numbers := replacing(adapters, part.source):
        source = factor_source(EXPERT, WHOLE, part.source)
        stack = replace(common, name=f"{name}.{WHOLE}", parts=(part.named(source),), experts=numbers)
        yield replace(stack, is_routed_alone=True)
        if bias:
            biases = (part.named(source.removesuffix("weight") + "bias"),)
            yield Weight(f"{stack.name}.bias", biases, Role.ADAPTER, layer=weight.layer, experts=numbers)
    if ranks := ranks_for(adapters, part.source):
        common = replace(common, experts=tuple(ranks))
        if weight.experts:
            stride = ids_per_adapter(weight.sparsity.experts)
            ids = tuple(number * stride + expert for number in ranks for expert in weight.experts)
            common = replace(common, experts=ids, sparsity=Sparsity(1, (1 + len(adapters)) * stride))
        rank = max(ranks.values())
        a = Part(factor_source(EXPERT, "a", part.source), range(rank), rank)
        b = part.named(factor_source(EXPERT, "b", part.source))
        yield replace(common, name=f"{name}.a", parts=(a,))
        yield replace(common, name=f"{name}.b", parts=(b,), columns=Columns.whole(rank))


def embedding_updates(
    adapters: Sequence[Adapter], format: WeightFormat, tokens: Part, width: int
) -> Iterator[Weight]:
    """Yield the weights with which adapters change the embeddings of a rank's `tokens`.

    A table of n adapters has token t's row for the i-th of them at t * n + i, which keeps a rank's rows
    together.
    """

    def table(factor: str, count: int, columns: int) -> Weight:
        rows = range(tokens.rows.start * count, tokens.rows.stop * count)
        part = Part(factor_source(EVERY_ADAPTER, factor, EMBEDDING), rows, tokens.height * count)
        return Weight(f"{EMBEDDING_UPDATE}.{factor}", (part,), Role.ADAPTER, Columns.whole(columns), format)

    if numbers := replacing(adapters, EMBEDDING):
        yield table(WHOLE, len(numbers), width)
    if ranks := ranks_for(adapters, EMBEDDING):
        rank = max(ranks.values())
        yield table("a", len(ranks), rank)
        yield Weight(
            f"{EMBEDDING_UPDATE}.b",
            (Part(factor_source(EXPERT, "b", EMBEDDING), range(width), width),),
            Role.ADAPTER,
            Columns.whole(rank),
            format,
            experts=tuple(ranks),
            sparsity=Sparsity(top_k=1, experts=1 + len(adapters)),
            is_routed_alone=True,
        )


def norm_updates(adapters: Sequence[Adapter], norm: Weight) -> Iterator[Weight]:
    """Yield one vector that joins the weights of all the adapters that replace a norm, if any does."""
    (part,) = norm.parts
    if numbers := replacing(adapters, part.source):
        parts = tuple(part.named(factor_source(number, WHOLE, part.source)) for number in numbers)
        yield replace(norm, name=f"{norm.name}.{WHOLE}", parts=parts, role=Role.ADAPTER)
