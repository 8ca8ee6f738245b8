"""Test cases for hyper-connections."""

import torch

from tp_engine.kernels.cases.case import Case, Inputs
from tp_engine.kernels.hyper_connections import reference
from tp_engine.kernels.hyper_connections.interface import HyperConnection
from tp_engine.kernels.norm.cases import EPS
from tp_engine.layers.hyper_connections.spec import HyperConnections


class HyperConnectionCases(Inputs):
    """Builds the cases of hyper-connections, on random streams."""

    def hyper_connection(
        self, spec: HyperConnections, tokens: int, hidden: int, is_head: bool = False
    ) -> Case:
        """Read the streams and, unless this is the head's connection, write a block's output to them.

        A row of the result is the block's input, followed by the streams.
        """
        ops = self.start(tokens=tokens)
        width = spec.streams * hidden
        logits = spec.streams if is_head else spec.logits
        connection = HyperConnection(
            streams=spec.streams,
            projection=self.put(self.random(logits, width) * width**-0.5),
            bias=self.put(self.random(logits)),
            scales=self.put(self.random(1 if is_head else 3) / 4 + 1),
            norm_eps=EPS,
            eps=spec.eps,
            sinkhorn_iterations=spec.sinkhorn_iterations,
            work=self.blank(tokens, spec.work_floats, "float32"),
        )
        out = self.activations(tokens, hidden + width)
        collapsed, streams = out.tensor_split([hidden], dim=1)
        update = self.activations(tokens, hidden)
        mixing = self.blank(tokens, spec.logits - spec.streams, "float32")

        def run() -> None:
            ops.read_streams(streams, connection, mixing, collapsed)
            if not is_head:
                ops.write_streams(update, mixing, streams)

        block_input, weights = reference.read_streams(streams, connection)
        after = streams.double() if is_head else reference.write_streams(update, weights, streams)
        return self.in_place(run, out, torch.cat([block_input, after], dim=1))
