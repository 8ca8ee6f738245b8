"""Find the ranks that a process of the test's own has started."""

import contextlib
import ipaddress
import re
import time
from pathlib import Path

import psutil

from tp_engine.keeper.process import __file__ as KEEPER_SCRIPT
from tp_engine.launch.mpirun import RANK_VARIABLE

PATIENCE = 300  # Seconds. It only ends a test that would hang; a first start compiles the kernels.


def newest_world():
    """The mpirun, or the only rank, that this process started last."""
    worlds = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "tp_engine.launch.rank" in child.cmdline():
                worlds.append(child)
    return max(worlds, key=lambda world: (world.create_time(), world.pid))


def keeper_of(front):
    """The keeper process, or None while it is being replaced."""
    for child in front.children():
        with contextlib.suppress(psutil.Error):
            if KEEPER_SCRIPT in child.cmdline():
                return child
    return None


def shared_files(process, name):
    """The inodes of the memfds that a process has mapped."""
    maps = Path(f"/proc/{process.pid}/maps").read_text()
    return set(re.findall(rf" (\d+) +/memfd:tp-engine {name}", maps))


def ranks_of(ancestor):
    ranks = {}
    for process in [ancestor, *ancestor.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            # Ancestors come first, and a rank's own children have its environment.
            if rank := process.environ().get(RANK_VARIABLE):
                ranks.setdefault(int(rank), process)
    return ranks


def exposed_listeners(ancestor):
    """What `ss -ltn` shows of this process and its descendants, beyond loopback."""
    pids = {process.pid for process in [ancestor, *ancestor.children(recursive=True)]}
    return [
        listener.laddr
        for listener in psutil.net_connections("tcp")
        if listener.pid in pids
        and listener.status == psutil.CONN_LISTEN
        and not ipaddress.ip_address(listener.laddr.ip).is_loopback
    ]


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
