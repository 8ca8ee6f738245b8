"""Jobs of the start-up check for tiny models, run in this process."""

from dataclasses import replace

import torch

from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import EngineOptions
from tp_engine.kernels.backends import Backend
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.startup_check.messages import Failed, Finished, Job, Subject
from tp_engine.startup_check.trial import reports_of

CPU = torch.device("cpu")
NUMBA = Backend(CPU, triton=False)
INTERPRETER = Backend(CPU, triton=True)


def planned(folder, backend, dtype=None, quantization=None, tp_size=1, **options):
    """A model's spec and its memory plan, in the back end's usual type."""
    dtype = dtype or ("float16" if backend.triton else "bfloat16")
    spec = resolve_model(str(folder), dtype=dtype, quantization=quantization, random_weights=True)
    spec = replace(spec, arch=spec.arch.with_expert_split(None, tp_size))
    limits = {"max_num_tokens": 128, "max_batch_size": 16, "max_tokens_in_paged_kvcache": 4096}
    kernels = "triton" if backend.triton else "auto"
    options = EngineOptions(model=str(folder), kernels=kernels, **limits | options)
    return spec, plan_memory(spec, None, options, [Device("cpu", 2**40, 2**40)] * tp_size)


def job_for(folder, backend, seed=0, **settings):
    """The job of the last rank, whose share of the model is the oddest."""
    spec, plan = planned(folder, backend, **settings)
    tp_size = plan.shape.tp_size
    subject = Subject(spec.arch, spec.precision, plan.limits, tp_size, tp_size - 1)
    return Job((subject,), backend, may_time=False, seed=seed)


def failure_of(job):
    """Why the job fails, or None if it passes."""
    *_, last = reports_of(job)
    assert isinstance(last, Failed | Finished), last
    return last.reason if isinstance(last, Failed) else None
