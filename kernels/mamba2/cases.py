"""Test cases for the Mamba-2 kernels."""

import math
from collections.abc import Sequence

import torch

from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.cases.case import Case
from tp_engine.kernels.mamba2 import reference
from tp_engine.kernels.mamba2.interface import Mamba2
from tp_engine.kernels.recurrent.cases import RecurrentCases
from tp_engine.layers.mamba2.spec import Mamba2Shape

EPS = 0.5  # So large that a kernel which forgets it fails, in bfloat16 too.


class Mamba2Cases(RecurrentCases):
    """Builds Mamba-2 cases."""

    def mamba2(
        self,
        shape: Mamba2Shape,
        spans: Sequence[Span],
        padding: int = 0,
        *,
        conv_bias: bool = True,
        norm: bool = True,
    ) -> Case:
        """Return a case of a random layer, whose heads remember from one token to hundreds."""

        def make_layer(slots: int, tokens: int) -> Mamba2:
            taps = shape.conv_kernel_size
            return Mamba2(
                shape=shape,
                states=self.blank(slots, shape.floats, "float32"),
                conv_weights=self.put(self.random(taps, shape.channels) / math.sqrt(taps)),
                conv_bias=self.put(self.random(shape.channels) / 2) if conv_bias else None,
                A_log=self.put(torch.linspace(-5, 1, shape.heads)),
                dt_bias=self.put(self.random(shape.heads) - 1),
                D=self.put(self.random(shape.heads)),
                norm=self.put(self.random(shape.width)) if norm else None,
                norm_eps=EPS,
                convolved=self.blank(tokens, shape.channels),
            )

        return self.recurrent_steps(
            spans,
            padding,
            method="mamba2",
            make_layer=make_layer,
            reference=reference.mamba2,
            width=shape.width + shape.channels + shape.heads,
            out_width=shape.width,
        )
