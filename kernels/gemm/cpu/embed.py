"""The embedding lookup on the CPU: out [tokens, width] = rows of a packed table.

The rows are read back out of the GEMM's panels, so a table that is tied to the LM head is stored once.
"""

from typing import NamedTuple

from torch import Tensor

from tp_engine.kernels.gemm.cpu.panels import PANEL, Panels, packing_of, panels_of
from tp_engine.kernels.gemm.cpu.readers import weight_at
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.cpu.intrinsics import Floats, Ints, Rows, is_given, row_of
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows


class Lookup(NamedTuple):
    """The arguments of `Ops.embed`."""

    ids: Ints
    first_id: int
    width: int
    scale: float


@Kernel
def _embed(token: int, _: Floats, lookup: Lookup, table: Panels, out: Rows) -> None:
    target = row_of(out, token)
    row = lookup.ids[token] - lookup.first_id
    if not 0 <= row < table.rows:
        for column in range(lookup.width):
            target[column] = 0
        return
    panel = table.data + row // PANEL * table.panel_size
    for stored in range(table.columns):
        column = table.order[stored] if is_given(table.order) else stored
        if 0 <= column < lookup.width:
            value = weight_at(panel, row % PANEL, stored)
            if is_given(table.row_scales):
                value *= table.row_scales[row]
            if is_given(table.column_scales):
                value *= table.column_scales[column]
            target[column] = value * lookup.scale


def embed(ids: Tensor, table: Matrix, first_id: int, scale: float, out: Tensor) -> Launch:
    lookup = Lookup(ids=ids, first_id=first_id, width=out.shape[1], scale=scale)
    kernel = _embed.reading(packing_of(table).pointer_type)
    return kernel(len(ids), lookup=lookup, table=panels_of(table), out=rows(out))
