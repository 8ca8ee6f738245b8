"""GPU memory that several processes can map, through CUDA's virtual memory management API.

An allocation is exported as a file descriptor, and lives until its last descriptor and mapping have gone. A
process reserves an address range once, and can then change which allocation lies behind it. Its tensors and
CUDA graphs hold only addresses, so they stay valid. This module needs no torch.
"""

import os
import signal
import socket
import sys
from typing import Any

from cuda.bindings import driver

AS_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
TRIAL_BYTE = 0x5A


def granularity(device: int) -> int:
    """The unit of an allocation's size and address."""
    option = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    return int(_call("cuMemGetAllocationGranularity", _properties(device), option))


def allocate(device: int, size: int) -> int:
    """Allocate memory, and return a file descriptor that is the only reference to it."""
    handle = _call("cuMemCreate", size, _properties(device), 0)
    try:
        descriptor = int(_call("cuMemExportToShareableHandle", handle, AS_DESCRIPTOR, 0))
    finally:
        _call("cuMemRelease", handle)
    os.set_inheritable(descriptor, False)
    return descriptor


def reserve(device: int, size: int) -> int:
    """Reserve an address range with no memory behind it, and return its start."""
    return int(_call("cuMemAddressReserve", size, granularity(device), 0, 0))


def map_at(device: int, descriptor: int, addresses: range, is_writable: bool) -> None:
    """Map one allocation at each of these addresses. Their step is the allocation's size."""
    handle = _call("cuMemImportFromShareableHandle", descriptor, AS_DESCRIPTOR)
    try:
        for address in addresses:
            _call("cuMemMap", address, addresses.step, 0, handle, 0)
    finally:
        _call("cuMemRelease", handle)  # The mappings keep the memory.
    flags = driver.CUmemAccess_flags
    access = driver.CUmemAccessDesc()
    _locate(access, device)
    access.flags = (
        flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if is_writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    )
    _call("cuMemSetAccess", addresses.start, len(addresses) * addresses.step, [access], 1)


def unmap(addresses: range) -> None:
    """Undo `map_at`, once the kernels that may use the memory have ended. The range stays reserved."""
    _call("cuCtxSynchronize")
    for address in addresses:
        _call("cuMemUnmap", address, addresses.step)


def _properties(device: int) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = AS_DESCRIPTOR
    _locate(properties, device)
    return properties


def _locate(description: Any, device: int) -> None:
    description.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    description.location.id = device


def _call(name: str, *arguments: Any) -> Any:
    """Call the driver, and return its one result if it has any. A failure is raised as OSError."""
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise OSError(f"{name} failed with {status.name}")
    return results[0] if results else None


def main() -> None:
    """Play a lost rank for the start-up check: fill an allocation, hand it over, and die by SIGKILL."""
    parent = socket.socket(fileno=sys.stdin.fileno())
    device = int(parent.recv(16))
    try:
        _call("cuInit", 0)
        _call("cuCtxSetCurrent", _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device)))
        size = granularity(device)
        descriptor = allocate(device, size)
        address = reserve(device, size)
        map_at(device, descriptor, range(address, address + size, size), is_writable=True)
        _call("cuMemsetD8", address, TRIAL_BYTE, size)
        _call("cuCtxSynchronize")
    except OSError as error:
        parent.sendall(str(error).encode())
    else:
        socket.send_fds(parent, [b"ok"], [descriptor])
    os.kill(os.getpid(), signal.SIGKILL)
