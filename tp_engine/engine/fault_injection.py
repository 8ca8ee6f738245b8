"""Decides which steps --inject_fault makes fail."""

from collections.abc import Sequence
from random import Random

from tp_engine.config import Fault
from tp_engine.messages import Injection
from tp_engine.scheduler.step import Step


def choose_injection(faults: Sequence[Fault], step: Step) -> Injection | None:
    """Choose the fault to inject into this step, if any.

    Each attempt has its own step number, so a retry draws afresh and `step=N` fails only once.
    """
    for index, fault in enumerate(faults):
        random = Random(f"{index} {step.plan.step}")
        if _is_due(fault, step, random):
            return Injection(fault, draw=random.random())
    return None


def _is_due(fault: Fault, step: Step, random: Random) -> bool:
    if fault.rate is not None:
        return random.random() < fault.rate
    if fault.token is not None:
        requests = (chunk.seq.request for chunk in step.chunks)
        return any(fault.token in request.tokens[: request.prompt_len] for request in requests)
    return fault.step == step.plan.step
