"""A delta net's launches. A sequence takes the recurrence or the chunked form, by its tokens in the step."""

from torch import Tensor

from tp_engine.kernels.gated_delta_net.gpu.arguments import MAX_RECURRENT, net_of
from tp_engine.kernels.gated_delta_net.gpu.chunks import pass_over_chunks
from tp_engine.kernels.gated_delta_net.gpu.convolution import convolve
from tp_engine.kernels.gated_delta_net.gpu.inverse import invert
from tp_engine.kernels.gated_delta_net.gpu.norm import normalize_and_gate
from tp_engine.kernels.gated_delta_net.gpu.recurrence import recur
from tp_engine.kernels.ops import DeltaNet, StateBatch


def delta_net(x: Tensor, batch: StateBatch, net: DeltaNet, out: Tensor) -> None:
    argument = net_of(x, net)
    convolve(x, batch, net, argument)
    recur(batch, net, argument, out)
    if batch.max_query > MAX_RECURRENT.value:
        invert(x, batch, net, argument)
        pass_over_chunks(batch, net, argument, out)
    normalize_and_gate(x, net, out)
