"""Column scales that balance a 16-bit matrix before it is rounded to int16.

An int16 span has one scale, so a number far below the span's largest is lost, where bfloat16 would keep it.
That would ruin a model in which some input is huge and its column of weights is tiny, or the reverse. So each
column is divided by a power of two, and its input is multiplied by it, as in SmoothQuant. The product is
unchanged. The weights of a span are then of like size, and an input is only as small as its share of the
result.

The scales come from Sinkhorn's iteration, which normalises the rows and the columns in turn. Its result does
not depend on how either were scaled before. It runs on a sample of the rows, so that loading stays quick.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SAMPLED_ROWS = 16
MAX_ITERATIONS = 12
# The largest exponent of a scale, either way. A column of zeros gets the smallest scale, so that its input
# cannot crowd out the others.
MAX_EXPONENT = 60
MIN_TRUSTED_EXPONENT = -3  # A column that looks smaller may just have its weights in rows outside the sample.


def column_scales(weights: Tensor) -> Tensor:
    """Return a float32 power of two for each column of weights [rows, columns]. A typical one is 1."""
    sample = weights[:: max(1, len(weights) // SAMPLED_ROWS)]
    exponents = _balancing_exponents(sample)
    doubted = torch.from_numpy(np.flatnonzero(exponents < MIN_TRUSTED_EXPONENT))
    if len(doubted) and len(sample) < len(weights):
        rows_with_their_peaks = weights[:, doubted].abs().argmax(dim=0).unique()
        exponents = _balancing_exponents(torch.cat([sample, weights[rows_with_their_peaks]]))
    # A factor of two is left as it is. In real models, a column that is a little larger tends to have a
    # larger input too, and scaling that up costs the other inputs more than it gains the weights.
    return torch.from_numpy(np.exp2(exponents - np.sign(exponents))).float()


def _balancing_exponents(rows: Tensor) -> NDArray[np.float64]:
    """Run Sinkhorn's iteration on these rows, and return the rounded log2 of each column's scale."""
    # Unlike a matmul, einsum adds in one order with any number of threads.
    squares = np.square(rows.float().numpy(), dtype=np.float64)
    squares[~np.isfinite(squares)] = 1  # Such a weight spoils its row under any scale.
    is_live = squares.any(axis=0)
    if not is_live.any():
        return np.zeros(len(is_live))
    energies = np.ones(len(is_live))  # The square of each column's scale.
    for _ in range(MAX_ITERATIONS):
        row_energies = np.einsum("rc,c->r", squares, 1 / energies)
        row_weights = 1 / np.where(row_energies > 0, row_energies, 1)
        updated = np.where(is_live, np.einsum("rc,r->c", squares, row_weights), 1)
        changes = (updated / energies)[is_live]
        energies = updated
        if changes.max() < 2 * changes.min():
            break
    exponents = np.log2(energies) / 2
    exponents = np.rint(exponents - np.median(exponents[is_live]))
    return np.where(is_live, exponents.clip(-MAX_EXPONENT, MAX_EXPONENT), -MAX_EXPONENT)
