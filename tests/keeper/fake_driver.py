"""A stand-in for CUDA's virtual memory calls, on memfds, which holds its caller to their documented rules.

The structures and enums are cuda-bindings' own. Run as a helper, it plays the trial's dying rank.
"""

import ctypes
import mmap
import os
from itertools import count

from cuda.bindings import driver

from tp_engine.keeper import cuda_driver

MAP_FIXED = 0x10
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]

GRANULARITY = 2**21
OK = driver.CUresult.CUDA_SUCCESS
DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
PROTECTIONS = {
    driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ: mmap.PROT_READ,
    driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE: mmap.PROT_READ | mmap.PROT_WRITE,
}


class FakeDriver:
    def __init__(self):
        self.handles = {}  # The memfd of each handle that has not been released.
        self.mappings = {}  # (size, the allocation's inode), by address.
        self.reserved = []
        self.access = {}
        self._numbers = count(1)

    def __getattr__(self, name):
        assert not name.startswith("cu"), f"{name} has no stand-in"
        return getattr(driver, name)

    @property
    def mapped_bytes(self):
        """Of the distinct allocations."""
        return sum(size for size, _ in set(self.mappings.values()))

    def cuInit(self, flags):
        return (OK,)

    def cuDeviceGet(self, ordinal):
        return OK, driver.CUdevice(ordinal)

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, driver.CUcontext(1)

    def cuCtxSetCurrent(self, context):
        return (OK,)

    def cuCtxSynchronize(self):
        return (OK,)

    def cuMemsetD8(self, address, value, size):
        ctypes.memset(address, value, size)
        return (OK,)

    def cuMemGetAllocationGranularity(self, properties, option):
        return OK, GRANULARITY

    def cuMemCreate(self, size, properties, flags):
        assert size and size % GRANULARITY == 0 and flags == 0
        assert properties.type == driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        assert properties.location.type == driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        assert properties.requestedHandleTypes == DESCRIPTOR
        memory = os.memfd_create("fake GPU")
        os.ftruncate(memory, size)
        return self._handle(memory)

    def cuMemExportToShareableHandle(self, handle, kind, flags):
        assert kind == DESCRIPTOR and flags == 0
        return OK, os.dup(self.handles[int(handle)])

    def cuMemImportFromShareableHandle(self, descriptor, kind):
        assert kind == DESCRIPTOR
        return self._handle(os.dup(descriptor))

    def cuMemRelease(self, handle):
        os.close(self.handles.pop(int(handle)))
        return (OK,)

    def cuMemAddressReserve(self, size, alignment, hint, flags):
        assert size % mmap.PAGESIZE == 0 and alignment.bit_count() == 1 and hint == flags == 0
        start = -(-_libc.mmap(None, size + alignment, 0, ANONYMOUS, -1, 0) // alignment) * alignment
        self.reserved.append(range(start, start + size))
        return OK, driver.CUdeviceptr(start)

    def cuMemMap(self, address, size, offset, handle, flags):
        memory = os.fstat(self.handles[int(handle)])
        assert address % GRANULARITY == offset == flags == 0 and size == memory.st_size
        assert any(address in it and address + size <= it.stop for it in self.reserved)
        assert not any(at < address + size and address < at + own for at, (own, _) in self.mappings.items())
        _libc.mmap(address, size, 0, mmap.MAP_SHARED | MAP_FIXED, self.handles[int(handle)], 0)
        self.mappings[address] = size, memory.st_ino
        return (OK,)

    def cuMemSetAccess(self, address, size, descriptions, number):
        (access,) = descriptions
        assert number == 1 and access.location.type == driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        assert size == sum(own for at, (own, _) in self.mappings.items() if address <= at < address + size)
        self.access[address] = PROTECTIONS[access.flags]
        _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), self.access[address])
        return (OK,)

    def cuMemUnmap(self, address, size):
        assert self.mappings.pop(address)[0] == size
        _libc.mmap(address, size, 0, ANONYMOUS | MAP_FIXED, -1, 0)
        return (OK,)

    def as_tensor(self, array, device):
        """In place of torch's, which also asks the driver which device an address is on."""
        import torch  # The helper has no need of it.

        layout = array.__cuda_array_interface__
        address, is_read_only = layout["data"]
        assert address in self.mappings and layout["typestr"] == "|u1" and not is_read_only
        return torch.frombuffer((ctypes.c_char * layout["shape"][0]).from_address(address), dtype=torch.uint8)

    def _handle(self, memory):
        number = next(self._numbers)
        self.handles[number] = memory
        return OK, driver.CUmemGenericAllocationHandle(number)


def main():
    cuda_driver.driver = FakeDriver()
    cuda_driver.main()
