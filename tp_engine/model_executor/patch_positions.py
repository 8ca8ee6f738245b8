"""Where an image's patches lie, as a vision tower's position table and 2-D RoPE see it.

These functions run on the host, once for each image.
"""

import torch
from torch import Tensor

from tp_engine.declarations.vision import VisionSpec


def patch_coordinates(spec: VisionSpec, height: int, width: int) -> Tensor:
    """Return int64 [patches, 2], with each patch's row and column. A token's patches are neighbours."""
    merge = spec.merge_size
    rows, columns = spec.token_grid(height, width)
    grid = torch.cartesian_prod(torch.arange(rows * merge), torch.arange(columns * merge))
    return grid.view(rows, merge, columns, merge, 2).transpose(1, 2).reshape(-1, 2)


def position_terms(spec: VisionSpec, coordinates: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the terms of each patch's position embedding, as rows of the table and their weights."""
    side = spec.position_side
    y, x = coordinates.unbind(1)
    ones = torch.ones(len(coordinates))
    match spec.kind:
        case "gemma3":
            return [(y * side + x, ones)]
        case "idefics3":
            # It sorts fractions of the side into buckets, and in float32 some fall into the one before.
            fractions = torch.arange(side) * (1 / torch.tensor(side))
            buckets = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
            return [(buckets[y] * side + buckets[x], ones)]
        case "gemma4":
            return [(x, ones), (side + y, ones)]
        case "qwen3_vl":
            return [
                (row * side + column, row_weight * column_weight)
                for row, row_weight in _interpolated(y, side)
                for column, column_weight in _interpolated(x, side)
            ]
        case "pixtral":
            return []


def _interpolated(indices: Tensor, side: int) -> list[tuple[Tensor, Tensor]]:
    """Stretch one axis over a table, corner to corner, and return the two nearest entries and weights."""
    places = torch.linspace(0, side - 1, int(indices.max()) + 1)[indices]
    before = places.long()
    fraction = places - before
    return [(before, 1 - fraction), ((before + 1).clamp(max=side - 1), fraction)]


def rope_rows(spec: VisionSpec, coordinates: Tensor) -> Tensor:
    """Return float32 [patches, head_dim], with each patch's cosines and then its sines.

    Half of the angles follow one axis, and half the other.
    """
    frequencies = 1 / spec.rope_theta ** (torch.arange(0, spec.head_dim, 2) / spec.head_dim)
    even, odd = frequencies[0::2], frequencies[1::2]
    first, second = (coordinates.flip(1) if spec.kind == "gemma4" else coordinates).float().split(1, dim=1)
    angles = torch.cat([first * even, second * (odd if spec.kind == "pixtral" else even)], dim=1)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
