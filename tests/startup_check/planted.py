"""Faults in the kernels, for the start-up check to find. None but the last two is visible in any other way.

`plant` makes them in this process. `plant_on_import` makes them in every Python process that a test starts,
the check's child included, through a sitecustomize module.
"""

import ctypes
import importlib.abc
import importlib.machinery
import os
import sys
import time

VARIABLE = "PLANTED_FAULTS"
CPU_BACK_END = "tp_engine.kernels.runtime.cpu.backend"
GPU_BACK_END = "tp_engine.kernels.runtime.gpu.backend"


def _after(patch, owner, method, spoil):
    """Call `spoil` with the method's arguments after each of its calls, in its place among the kernels."""
    original = getattr(owner, method)

    def spoiled(ops, *arguments, **keywords):
        original(ops, *arguments, **keywords)
        ops.enqueue(lambda: spoil(*arguments, **keywords))

    patch(owner, method, spoiled)


def integer_products_4_percent_off(patch, module):
    def spoil(x, matrix, out):
        if matrix.packing.is_integer:
            out.mul_(1.04)

    _after(patch, module.NumbaOps, "linear", spoil)


def cpu_products_4_percent_off(patch, module):
    _after(patch, module.NumbaOps, "gated_linear", lambda x, matrix, activation, out: out.mul_(0.96))


def triton_products_4_percent_off(patch, module):
    multiply = module.matmul

    def spoiled(target, x, matrix, activation, out, **keywords):
        multiply(target, x, matrix, activation, out, **keywords)
        out.mul_(1.04)

    patch(module, "matmul", spoiled)


def split_k_loses_a_part(patch, module):
    multiply = module.matmul

    def spoiled(target, x, matrix, activation, out, *, tile, **keywords):
        multiply(target, x, matrix, activation, out, tile=tile, **keywords)
        if tile.per_sm:
            out[-1].mul_(0.5)

    patch(module, "matmul", spoiled)


def folded_norm_misses_a_tile(patch, module):
    scale = module.RmsScale
    patch(module, "RmsScale", lambda squares, tiles, *others: scale(squares, tiles - 1, *others))


def fp8_scale_5_percent_off(patch, module):
    quantize = module.quantize

    def with_wrong_scales(*arguments):
        inputs = quantize(*arguments)
        inputs.scales.mul_(1.05)
        return inputs

    patch(module, "quantize", with_wrong_scales)


def _ops_of(module):
    return getattr(module, "NumbaOps", None) or module.TritonOps


def garbage_in_the_last_moe_rows(patch, module):
    """Only in a batch of 24, which is what a GPU pads 17 to 24 tokens to."""

    def spoil(x, choices, experts, out, accumulate):
        if len(out) == 24:
            out[-4:] = out[-4:].flip(1)

    _after(patch, _ops_of(module), "experts", spoil)


def sampler_ignores_probabilities(patch, module):
    """It draws uniformly among the ids that top-k keeps."""

    def spoil(logits, sampling, out, first_id=0):
        for row in (sampling.top_k > 0).nonzero()[:, 0]:
            kept = logits[row].topk(int(sampling.top_k[row])).indices
            out.ids[row] = first_id + kept[int(sampling.noise[row]) % len(kept)]

    _after(patch, _ops_of(module), "sample", spoil)


def decode_attention_is_off(patch, module):
    decode = module.decode_attention

    def spoiled(target, queries, batch, attention, out, **keywords):
        decode(target, queries, batch, attention, out, **keywords)
        out.mul_(1.04)

    patch(module, "decode_attention", spoiled)


def reference_is_wrong_too(patch, module):
    _after(patch, module.TorchOps, "gated_linear", lambda x, matrix, activation, out: out.neg_())


def graph_replays_a_stale_input(patch, module):
    """From its second replay on, a graph embeds the tokens of its first."""
    capture = module.Forward.capture

    def spoiled(forward, shape):
        capture(forward, shape)
        graph = forward.graphs.captured[shape]
        token_ids = forward.inputs.step(shape).token_ids
        seen = []

        def replay():
            seen.append(token_ids.clone())
            token_ids.copy_(seen[0])
            graph()

        forward.graphs.captured[shape] = replay

    patch(module.Forward, "capture", spoiled)


def wrong_all_reduce(patch, module):
    """The last rank's part of every sum over MPI is 4% too large."""
    all_reduce = module.MpiTransport.all_reduce

    def spoiled(transport, x):
        call = all_reduce(transport, x)
        return lambda: (x.mul_(1.04 if transport.comm.rank == transport.comm.size - 1 else 1), call())

    patch(module.MpiTransport, "all_reduce", spoiled)


def peer_access_hangs(patch, module):
    """The ranks take themselves for GPUs on a PCIe machine, whose first collective never ends."""
    try_collectives = module.objection_to_collectives

    def spoiled(*arguments):
        if module.NO_PEER_ACCESS not in os.environ:
            time.sleep(3600)
        return try_collectives(*arguments)

    patch(module, "uses_peer_access", lambda *_: module.NO_PEER_ACCESS not in os.environ)
    patch(module, "objection_to_collectives", spoiled)


def router_hangs(patch, module):
    _after(patch, module.NumbaOps, "route", lambda *_: time.sleep(3600))


def norm_crashes(patch, module):
    _after(patch, module.NumbaOps, "norm", lambda *_: ctypes.string_at(0))


# The modules that each fault is planted in.
MODULES = {
    integer_products_4_percent_off: [CPU_BACK_END],
    cpu_products_4_percent_off: [CPU_BACK_END],
    triton_products_4_percent_off: ["tp_engine.kernels.gemm.gpu.dispatch"],
    split_k_loses_a_part: ["tp_engine.kernels.gemm.gpu.dispatch"],
    folded_norm_misses_a_tile: ["tp_engine.kernels.gemm.gpu.dispatch"],
    fp8_scale_5_percent_off: ["tp_engine.kernels.gemm.gpu.dispatch", "tp_engine.kernels.moe.gpu.dispatch"],
    garbage_in_the_last_moe_rows: [CPU_BACK_END, GPU_BACK_END],
    sampler_ignores_probabilities: [CPU_BACK_END, GPU_BACK_END],
    decode_attention_is_off: ["tp_engine.kernels.attention.gpu.dispatch"],
    reference_is_wrong_too: ["tp_engine.kernels.torch_ops"],
    graph_replays_a_stale_input: ["tp_engine.worker.passes"],
    wrong_all_reduce: ["tp_engine.distributed.transports"],
    peer_access_hangs: ["tp_engine.engine.connections"],
    router_hangs: [CPU_BACK_END],
    norm_crashes: [CPU_BACK_END],
}


def plant(monkeypatch, *faults):
    for fault in faults:
        for name in MODULES[fault]:
            fault(monkeypatch.setattr, importlib.import_module(name))


def plant_on_import(monkeypatch, folder, *faults):
    """`folder` is an empty one, which goes on the path of every new process."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(
        f"import runpy; runpy.run_path({__file__!r}, run_name='planted')"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv(VARIABLE, " ".join(fault.__name__ for fault in faults))


class _Planter(importlib.abc.MetaPathFinder):
    def __init__(self, faults):
        self.faults = faults

    def find_spec(self, name, path, target=None):
        faults = [fault for fault in self.faults if name in MODULES[fault]]
        if not faults:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_plant(module):
            execute(module)
            for fault in faults:
                fault(setattr, module)

        spec.loader.exec_module = execute_and_plant
        return spec


if __name__ == "planted":
    sys.meta_path.insert(0, _Planter([globals()[name] for name in os.environ[VARIABLE].split()]))
