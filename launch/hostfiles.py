"""Divides the hosts of an MPI hostfile among data-parallel replicas."""

import re
from typing import NamedTuple

from tp_engine.errors import InputError


class Host(NamedTuple):
    """A machine, and how many ranks it takes."""

    name: str
    slots: int


def deal_hosts(hostfile_text: str, size: int, replicas: int) -> list[tuple[Host, ...]]:
    """Return each replica's hosts, in the file's order.

    A replica either lies within one host or takes whole hosts. So the replicas that share a host are alike,
    and can divide its devices without communicating.
    """
    dealt: list[tuple[Host, ...]] = []
    gathered: list[Host] = []
    for host in _parse(hostfile_text):
        if host.slots >= size and not gathered:
            dealt += [(Host(host.name, size),)] * (host.slots // size)
            continue
        gathered.append(host)
        if sum(it.slots for it in gathered) >= size:
            dealt.append(tuple(gathered))
            gathered = []
    if len(dealt) < replicas:
        raise InputError(
            f"The hostfile has room for {len(dealt)} replicas of {size} ranks, but dp_size is {replicas}. "
            "A replica lies within one host, or takes whole hosts."
        )
    return dealt[:replicas]


def hostfile_text(hosts: tuple[Host, ...]) -> str:
    return "".join(f"{host.name} slots={host.slots}\n" for host in hosts)


def _parse(text: str) -> list[Host]:
    slots: dict[str, int] = {}
    for line in text.splitlines():
        words = line.partition("#")[0].strip()
        if not words:
            continue
        name = words.split()[0]
        count = re.search(r"\sslots\s*=\s*(\d{1,9})\b", words)
        if count is None or not int(count[1]):
            raise InputError(f"With dp_size, each host needs its slots, as in `{name:.100} slots=8`.")
        slots[name] = slots.get(name, 0) + int(count[1])
    return [Host(*entry) for entry in slots.items()]
