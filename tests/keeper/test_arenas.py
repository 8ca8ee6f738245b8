"""Weights and cache pools in shared memory: on the host, and on a stand-in for CUDA's driver."""

import mmap
import os
import resource
from unittest.mock import Mock

import pytest
import torch

from tp_engine.keeper import CACHE_STAND_IN_BYTES, trial
from tp_engine.keeper.arenas import CacheArena, WeightArena

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
MIB = 2**20


@pytest.fixture
def gpu(monkeypatch):
    pytest.importorskip("cuda.bindings")
    from tests.keeper.fake_driver import FakeDriver

    driver = FakeDriver()
    driver.runtime = Mock()
    monkeypatch.setattr("tp_engine.keeper.cuda_driver.driver", driver)
    monkeypatch.setattr(torch, "as_tensor", driver.as_tensor)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver.runtime)
    monkeypatch.setattr(torch.cuda, "check_error", Mock())
    monkeypatch.setattr(trial, "DYING_RANK", "tests.keeper.fake_driver")
    yield driver
    assert not driver.handles  # One that is never released would keep its memory.


@pytest.fixture(params=[CPU, CUDA], ids=str)
def device(request):
    if request.param == CUDA:
        request.getfixturevalue("gpu")
    return request.param


@pytest.mark.parametrize("expected_bytes", [0, 8 * MIB])
def test_restored_weights_have_the_same_values_and_strides(device, expected_bytes):
    plain = {
        "wide": torch.randn(1400, 1000),
        "transposed": torch.randn(700, 900).bfloat16().T,
        "fp8": torch.randn(3, 5).to(torch.float8_e4m3fn),
    }
    arena = WeightArena(device, expected_bytes)
    kept = {name: arena.keep(tensor) for name, tensor in plain.items()}
    plain["offloaded"] = torch.arange(5)
    kept["offloaded"] = arena.keep(plain["offloaded"], on_host=True)
    assert arena.keep(kept["wide"]) is kept["wide"]
    description = arena.save((kept, torch.ones(3)))
    assert len(description) < 2000

    restored, vector = WeightArena(device).restore(description, arena.descriptors)
    assert vector.tolist() == [1, 1, 1]
    for name, tensor in plain.items():
        assert restored[name].data_ptr() != kept[name].data_ptr()
        assert restored[name].stride() == tensor.stride()
        assert torch.equal(restored[name].float(), tensor.float())


def test_saved_weights_can_be_neither_written_nor_resized_nor_opened_by_others():
    arena = WeightArena(CPU)
    arena.save(arena.keep(torch.ones(10)))
    (memory,) = arena.descriptors
    assert os.fstat(memory).st_mode & 0o777 == 0o600 and not os.get_inheritable(memory)
    for damage in (
        lambda: os.write(memory, b"0"),
        lambda: mmap.mmap(memory, 10),
        lambda: os.ftruncate(memory, 0),
    ):
        with pytest.raises(PermissionError):
            damage()


def test_a_gpu_maps_weights_once_and_read_only_and_locks_the_offloaded_ones(gpu):
    arena = WeightArena(CUDA, 3 * MIB, MIB)
    tensors = [arena.keep(torch.ones(10), on_host) for on_host in (False, True)]
    on_device, on_host = WeightArena(CUDA).restore(arena.save(tensors), arena.descriptors)
    assert gpu.access[tensors[0].data_ptr()] == gpu.access[on_device.data_ptr()] == mmap.PROT_READ
    assert gpu.mapped_bytes == 8 * MIB
    locked = [call.args[0] for call in gpu.runtime.cudaHostRegister.call_args_list]
    assert locked == [tensors[1].data_ptr(), on_host.data_ptr()]


def pools_of(arena):
    return [arena.empty((35, MIB), torch.int16), arena.empty((2, 3), torch.float32, on_host=True)]


def test_a_spare_cannot_touch_the_cache_until_it_attaches_and_its_tensors_then_show_it(device):
    serving = CacheArena(device)
    served = pools_of(serving)
    record = serving.host_bytes(8)
    descriptors = serving.attach(None)
    assert not any(record)
    record[:] = b"recorded"
    for pool in served:
        pool[:, -1] = 7

    spare = CacheArena(device)
    pools = pools_of(spare)
    spares_record = spare.host_bytes(8)
    for pool in pools:
        pool[:, -1] = 1  # As its warm-up does.
    assert all((pool[:, -1] == 7).all() for pool in served)
    spare.attach(descriptors)
    assert all((pool[:, -1] == 7).all() for pool in pools)
    assert spares_record == b"recorded"


def test_a_spare_on_a_gpu_holds_only_the_planned_stand_in_and_frees_it(gpu):
    spare = CacheArena(CUDA)
    for _ in range(2):
        spare.empty((200, MIB), torch.uint8)
    assert gpu.mapped_bytes == CACHE_STAND_IN_BYTES
    spare.attach(None)
    assert gpu.mapped_bytes == 2 * 202 * MIB


@pytest.mark.parametrize(("is_trusted", "locks"), [(True, 0), (False, 1)])
def test_a_host_cache_that_was_locked_ahead_is_locked_again_only_if_it_is_replaced(gpu, is_trusted, locks):
    serving, spare = CacheArena(CUDA), CacheArena(CUDA)
    (_, served), (_, pool) = pools_of(serving), pools_of(spare)
    descriptors = serving.attach(None)
    served.fill_(7)
    spare.lock_host_pools(descriptors)
    gpu.runtime.reset_mock()
    spare.attach(descriptors if is_trusted else None)
    assert gpu.runtime.cudaHostRegister.call_count == gpu.runtime.cudaHostUnregister.call_count == locks
    assert (pool == (7 if is_trusted else 0)).all()


def test_the_trial_passes_where_memory_outlives_a_process(device):
    assert trial.objection_to_sharing(device, MIB, timeout=100) is None


def test_the_trial_finds_a_driver_that_loses_or_refuses_memory(gpu):
    def import_another(descriptor, kind):
        memory = os.memfd_create("lost")
        os.ftruncate(memory, os.fstat(descriptor).st_size)
        return gpu._handle(memory)

    gpu.cuMemImportFromShareableHandle = import_another
    assert "did not outlive" in trial.objection_to_sharing(CUDA, MIB, timeout=100)
    gpu.cuMemImportFromShareableHandle = lambda *_: (gpu.CUresult.CUDA_ERROR_NOT_SUPPORTED, None)
    assert "CUDA_ERROR_NOT_SUPPORTED" in trial.objection_to_sharing(CUDA, MIB, timeout=100)


def test_the_trial_finds_a_limit_on_the_size_of_files():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**40, limits[1]))
    try:
        assert "File too large" in trial.objection_to_sharing(CPU, 2**41, timeout=100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
