"""Runs a command in its own network namespace, which has only a loopback interface.

mpirun listens on every interface, and Open MPI 5 has no setting that stops it. In a new network namespace
there is no other interface to listen on, and nothing outside can connect.

This file is also the script that enters the namespace, so it imports only the standard library.
"""

import ctypes
import fcntl
import os
import struct
import sys
from _socket import AF_INET, SOCK_DGRAM, socket  # The `socket` module would double this script's time.

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 1
# Put it before a command. Alone, it exits with 0 if this system lets it work.
PREFIX = [sys.executable, "-I", "-S", __file__]


def _unshare(flags: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(flags) != 0:
        error = ctypes.get_errno()
        raise OSError(error, os.strerror(error))


def _write_setting(name: str, value: str) -> None:
    with open(f"/proc/self/{name}", "w") as file:  # noqa: PTH123  (pathlib is slow to import)
        file.write(value)


def _load_gpu_driver() -> None:
    """Initialize CUDA before entering the namespace, if nothing has done so since the boot.

    CUDA's first use after a boot runs a set-user-ID helper, which has no power in a user namespace.
    """
    if os.access("/proc/driver/nvidia", os.F_OK) and not os.access("/dev/nvidia-uvm", os.F_OK):
        initialize = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
        os.spawnv(os.P_WAIT, sys.executable, [sys.executable, "-I", "-S", "-c", initialize])


def _enter_namespace() -> None:
    user = os.geteuid()
    group = os.getegid()
    if user == 0:
        _unshare(CLONE_NEWNET)
    else:
        _load_gpu_driver()
        # Others need a user namespace to make one in. They keep their ids, and gain no rights outside it.
        _unshare(CLONE_NEWUSER | CLONE_NEWNET)
        _write_setting("setgroups", "deny")
        _write_setting("uid_map", f"{user} {user} 1")
        _write_setting("gid_map", f"{group} {group} 1")
    interface_request = struct.pack("16sH22x", b"lo", IFF_UP)
    handle = socket(AF_INET, SOCK_DGRAM)
    fcntl.ioctl(handle, SIOCSIFFLAGS, interface_request)
    handle.close()


def main(command: list[str]) -> None:
    try:
        _enter_namespace()
    except OSError as error:
        sys.exit(f"this system allows it no network namespace ({error.strerror})")
    if command:
        # Clusters often name another interface here, and it does not exist now.
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
