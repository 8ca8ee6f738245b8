"""The int4 quantizer: 32 weights share a float16 scale, and each becomes a code from -8 to 7.

The rule is that of llama.cpp's Q4_0: a group's weight of largest magnitude becomes -8, and so is kept.
A least-squares scale has less error, but it moves those weights and some models then predict worse.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tp_engine.kernels.runtime.cpu.numba_cache import cached_njit
from tp_engine.quantization.formats import INT4

GROUP = INT4.group


def quantize_int4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize [rows, columns] to codes [rows, columns / 2] and scales [rows, columns / 32].

    A partial last group is padded with zeros.
    """
    if missing := -values.shape[1] % GROUP:
        values = torch.nn.functional.pad(values, (0, missing))
    codes, scales = _round_groups(values.float().contiguous().view(-1, GROUP).numpy())
    shape = (len(values), -1)
    return torch.from_numpy(codes).view(shape), torch.from_numpy(scales.astype(np.float16)).view(shape)


@cached_njit(nogil=True, error_model="numpy")
def _round_groups(groups: NDArray[np.float32]) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    codes = np.empty((len(groups), GROUP // 2), np.uint8)
    scales = np.empty(len(groups), np.float32)
    offset = np.float32(8.5)  # 8 makes a code a nibble, and the half makes truncation round.
    for group in range(len(groups)):
        peak = np.float32(0)
        for column in range(GROUP):
            peak = groups[group, column] if abs(groups[group, column]) > abs(peak) else peak
        scales[group] = peak / np.float32(-8)
        inverse = np.float32(1) / scales[group] if abs(scales[group]) > 1e-30 else np.float32(0)
        for pair in range(groups.shape[1] // 2):
            even = min(np.int32(groups[group, 2 * pair] * inverse + offset), np.int32(15))
            odd = min(np.int32(groups[group, 2 * pair + 1] * inverse + offset), np.int32(15))
            codes[group, pair] = even | odd << 4
    return codes, scales
