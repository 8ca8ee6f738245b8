"""Regions: fixed virtual address ranges in a rank, backed by memory that other processes can map too.

That memory is a memfd on the host, and an exported CUDA virtual memory (VMM) allocation on a GPU. Neither
has a name in any file system, so it can be reached only through a file descriptor, and is freed when its last
holder has gone.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import threading
import time
from contextlib import suppress
from types import SimpleNamespace
from typing import Protocol

import torch
from torch import Tensor

from tp_engine.declarations.sharding import round_up
from tp_engine.keeper import CACHE_STAND_IN_BYTES

HUGE_PAGE_BYTES = 2 * 2**20
MERGE_SECONDS = 0.5  # How often a cache pool is searched for newly used memory.
PORTABLE_AND_MAPPED = 0x01 | 0x02  # The flags of cudaHostRegister.
# Python has no names for these constants of Linux.
MAP_FIXED = 0x10
MADV_POPULATE_READ = 22
MADV_COLLAPSE = 25
F_SEAL_FUTURE_WRITE = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Region(Protocol):
    """An address range whose tensors stay valid when the memory behind it is exchanged."""

    size: int

    def as_tensor(self) -> Tensor:
        """Return the whole range as uint8 [size]. Some memory must be mapped."""

    def allocate(self) -> int:
        """Allocate memory of this region's size, and return its descriptor."""

    def map(self, descriptor: int) -> None:
        """Map this memory for reading and writing, in place of whatever was mapped."""

    def map_read_only(self, descriptor: int) -> None:
        """Map this memory read-only. It is meant for weights, all of which every step reads."""

    def prepare_to_fill(self, end: int) -> None:
        """Announce that the bytes up to `end` are about to be written."""


def new_memfd(name: str, size: int) -> int:
    """Create a memfd that only this user can open, and that nobody can resize."""
    descriptor = os.memfd_create(f"tp-engine {name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class HostRegion:
    """A region of host memory. Until a memfd is mapped, it holds private memory that costs nothing."""

    def __init__(self, name: str, size: int) -> None:
        self.size = round_up(size, HUGE_PAGE_BYTES)
        self._name = name
        self._reserved = mmap.mmap(-1, self.size + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._reserved))
        self._address = round_up(start, HUGE_PAGE_BYTES)
        self.view = memoryview(self._reserved)[self._address - start :][: self.size]
        self._prepared = 0

    def as_tensor(self) -> Tensor:
        return torch.frombuffer(self.view, dtype=torch.uint8)

    def allocate(self) -> int:
        return new_memfd(self._name, self.size)

    def map(self, descriptor: int) -> None:
        self._map(descriptor, mmap.PROT_READ | mmap.PROT_WRITE)

    def map_read_only(self, descriptor: int) -> None:
        """Seal the memfd against writes and map it. It is prefaulted, to spare the first step that cost."""
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, F_SEAL_FUTURE_WRITE)
        self._map(descriptor, mmap.PROT_READ)
        _libc.madvise(self._address, os.lseek(descriptor, 0, os.SEEK_HOLE), MADV_POPULATE_READ)

    def prepare_to_fill(self, end: int) -> None:
        """Ask for transparent huge pages, which are faster to read, to map and to unmap.

        Most systems give a memfd none by default. Linux 6.1 and later do on request, for a range that is not
        wholly empty.
        """
        for start in range(self._prepared, end, HUGE_PAGE_BYTES):
            self.view[start] = 0
            _libc.madvise(self._address + start, HUGE_PAGE_BYTES, MADV_COLLAPSE)
            self._prepared = start + HUGE_PAGE_BYTES

    def merge_pages_when_written(self, descriptor: int) -> None:
        """Start a thread that turns each part of the mapped memfd into a huge page, once it is in use.

        Private memory gets huge pages as it is touched. This gives a cache pool the same, and still leaves
        its unused pages free of cost.
        """
        threading.Thread(target=self._merge_pages, args=(descriptor,), name="huge pages", daemon=True).start()

    def _merge_pages(self, descriptor: int) -> None:
        is_merged = bytearray(self.size // HUGE_PAGE_BYTES)
        while 0 in is_merged:
            time.sleep(MERGE_SECONDS)
            page = 0
            with suppress(OSError):  # There is no more data after the offset.
                while (page := is_merged.find(0, page)) >= 0:
                    page = os.lseek(descriptor, page * HUGE_PAGE_BYTES, os.SEEK_DATA) // HUGE_PAGE_BYTES
                    if not is_merged[page]:
                        address = self._address + page * HUGE_PAGE_BYTES
                        has_failed = _libc.madvise(address, HUGE_PAGE_BYTES, MADV_COLLAPSE)
                        is_merged[page] = not (has_failed and ctypes.get_errno() == errno.EAGAIN)
                    page += 1

    def _map(self, descriptor: int, protection: int) -> None:
        flags = mmap.MAP_SHARED | MAP_FIXED
        if _libc.mmap(self._address, self.size, protection, flags, descriptor, 0) != self._address:
            raise OSError(ctypes.get_errno(), f"mmap failed: {os.strerror(ctypes.get_errno())}")
        _libc.madvise(self._address, self.size, mmap.MADV_HUGEPAGE)


class PinnedRegion(HostRegion):
    """A region of page-locked host memory, for a GPU's offloaded weights and its host cache."""

    _locked: int | None = None  # The descriptor of the memory that is mapped and locked.

    def map(self, descriptor: int) -> None:
        """Map and pin the memory, unless it is mapped already, since pinning takes time for each page."""
        if self._locked is not None and os.path.sameopenfile(self._locked, descriptor):
            return
        self._unlock()
        super().map(descriptor)
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(self._address, self.size, PORTABLE_AND_MAPPED))
        self._locked = os.dup(descriptor)

    def map_read_only(self, descriptor: int) -> None:
        """Map it for writing too, since not every GPU can lock pages that are read-only."""
        self.map(descriptor)

    def prepare_to_fill(self, end: int) -> None:
        """Do nothing, since locked pages cannot be merged into huge ones."""

    def _unlock(self) -> None:
        if self._locked is not None:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self._address))
            os.close(self._locked)
            self._locked = None


class CudaRegion:
    """A region of a GPU's memory. Its address range stays reserved for the life of the process."""

    def __init__(self, device: torch.device, size: int) -> None:
        from tp_engine.keeper import cuda_driver  # Only a CUDA build of torch brings cuda-bindings.

        self._driver = cuda_driver
        self._device = device
        self.size = round_up(size, cuda_driver.granularity(device.index))
        self._address = cuda_driver.reserve(device.index, round_up(self.size, CACHE_STAND_IN_BYTES))
        self._mapped = range(0)

    def as_tensor(self) -> Tensor:
        layout = {"shape": (self.size,), "typestr": "|u1", "data": (self._address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=self._device)

    def allocate(self) -> int:
        return self._driver.allocate(self._device.index, self.size)

    def map(self, descriptor: int) -> None:
        self._map(descriptor, self.size, is_writable=True)

    def map_read_only(self, descriptor: int) -> None:
        self._map(descriptor, self.size, is_writable=False)

    def map_stand_in(self, descriptor: int) -> None:
        """Cover the whole range with repeats of one small allocation, of CACHE_STAND_IN_BYTES."""
        self._map(descriptor, CACHE_STAND_IN_BYTES, is_writable=True)

    def prepare_to_fill(self, end: int) -> None:
        """Do nothing, since the memory was all allocated at once."""

    def unmap(self) -> None:
        """Let go of the memory, so that it can be allocated again."""
        self._driver.unmap(self._mapped)
        self._mapped = range(0)

    def _map(self, descriptor: int, size: int, is_writable: bool) -> None:
        self.unmap()
        addresses = range(self._address, self._address + self.size, size)
        self._driver.map_at(self._device.index, descriptor, addresses, is_writable)
        self._mapped = addresses


def new_region(name: str, size: int, device: torch.device, on_host: bool = False) -> Region:
    """Reserve a region for a rank that computes on `device`. `name` shows in /proc/PID/maps."""
    if device.type == "cpu":
        return HostRegion(name, size)
    return PinnedRegion(name, size) if on_host else CudaRegion(device, size)
