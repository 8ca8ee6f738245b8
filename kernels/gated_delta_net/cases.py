"""Test cases for the Gated DeltaNet kernels."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.cases.case import Case
from tp_engine.kernels.gated_delta_net import reference
from tp_engine.kernels.ops import DeltaNet
from tp_engine.kernels.recurrent.cases import RecurrentCases
from tp_engine.layers.gated_delta_net.spec import WORK_FLOATS, DeltaNetShape

EPS = 1e-3  # This is about a head's mean square, so a kernel that leaves out epsilon fails.


class DeltaNetCases(RecurrentCases):
    """Builds Gated DeltaNet cases."""

    def delta_net(self, shape: DeltaNetShape, spans: Sequence[Span], padding: int = 0) -> Case:
        values = shape.value_heads * shape.value_dim
        return self.recurrent_steps(
            spans,
            padding,
            method="delta_net",
            make_layer=partial(self._net, shape),
            reference=reference.delta_net,
            width=shape.channels + values + 2 * shape.value_heads,
            out_width=values,
        )

    def _net(self, shape: DeltaNetShape, slots: int, tokens: int) -> DeltaNet:
        """Build a random layer whose heads decay at very different rates, from one token to hundreds."""
        return DeltaNet(
            shape=shape,
            states=self.blank(slots, shape.floats, "float32"),
            conv_weights=self.put(
                self.random(shape.conv_kernel_size, shape.channels) / math.sqrt(shape.conv_kernel_size)
            ),
            A_log=self.put(torch.linspace(-5, 1, shape.value_heads)),
            dt_bias=self.put(self.random(shape.value_heads)),
            norm=self.put(self.random(shape.value_dim)),
            norm_eps=EPS,
            convolved=self.blank(tokens, shape.channels),
            work=self.blank(tokens, WORK_FLOATS * shape.value_heads, "float32"),
        )
