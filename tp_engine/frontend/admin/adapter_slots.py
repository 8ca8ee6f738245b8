"""Decides which adapter id a LoRA adapter gets when it is loaded into a running engine.

The ranks hold a fixed list of adapters, and requests name one by its place there. An adapter that only adds
to dense matrices makes its place a slot, into which later adapters are written while the engine serves. If no
free slot is large enough, the list changes, which takes new ranks.
"""

from collections.abc import Collection
from dataclasses import replace

from tp_engine.checkpoints.hf.adapters import adaptable_matrices, check_expert_factors
from tp_engine.declarations.adapters import NOT_LOADED, Adapter, widened
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import InputError
from tp_engine.frontend.adapters import MAX_ADAPTERS

MIN_SLOTS = 2  # A trainer loads each version of its adapter before it unloads the last.


def fitting_slot(spec: ModelSpec, adapter: Adapter, free: Collection[int]) -> int | None:
    """Return a free slot that has each of the adapter's matrices, at its rank or more."""
    for number in free:
        slot = spec.adapters[number - 1]
        has_room = all(
            matrix in slot.matrices and low_rank.rank <= slot.matrices[matrix].rank
            for matrix, low_rank in adapter.matrices.items()
        )
        if slot.is_slot and has_room and not adapter.replaced:
            return number
    return None


def with_room_for(
    spec: ModelSpec, adapter: Adapter, free: list[int], may_be_slot: bool
) -> tuple[ModelSpec, list[int]]:
    """Return the model with the adapter in new or free places, and the ids of those places.

    New slots are as large as any earlier one, and their number doubles, so that new ranks are seldom needed.
    """
    places = list(spec.adapters)
    slots = [it for it in places if it.is_slot]
    count = 1
    if (
        may_be_slot
        and not adapter.replaced
        and adapter.matrices.keys() <= adaptable_matrices(spec.arch).keys()
    ):
        ranks: dict[str, int] = {}
        for other in (adapter, *slots):
            for matrix, low_rank in other.matrices.items():
                ranks[matrix] = max(low_rank.rank, ranks.get(matrix, 0))
        adapter = replace(widened(adapter, ranks), is_slot=True)
        count = max(len(free), MIN_SLOTS - len(slots)) if free else max(MIN_SLOTS, len(slots))
    numbers = [*free, *range(len(places) + 1, MAX_ADAPTERS + 1)][:count]
    if not numbers:
        raise InputError(f"The engine holds at most {MAX_ADAPTERS} adapters. Unload one first.")
    for number in numbers:
        places[number - 1 : number] = [adapter]
    check_expert_factors(places, spec.arch)
    return replace(spec, adapters=tuple(places)), numbers


def with_written(spec: ModelSpec, written: dict[int, Adapter]) -> ModelSpec:
    """Return the model with these adapters in their slots from the start, so its KV scales cover them."""
    places = list(spec.adapters)
    for number, adapter in written.items():
        ranks = {matrix: low_rank.rank for matrix, low_rank in places[number - 1].matrices.items()}
        places[number - 1] = replace(widened(adapter, ranks), is_slot=True)
    return replace(spec, adapters=tuple(places))


def as_requests_see_it(spec: ModelSpec, loaded: dict[int, Adapter]) -> ModelSpec:
    """Return the model with the `loaded` adapters at their ids. A free place has no name."""
    adapters = [
        loaded.get(number) or replace(place, name="", load_id=NOT_LOADED)
        for number, place in enumerate(spec.adapters, start=1)
    ]
    return replace(spec, adapters=tuple(adapters))
