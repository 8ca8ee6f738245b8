"""Which GPU each rank of a host takes, and how much of it."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tp_engine.config import EngineOptions
from tp_engine.engine.handshake import Seat
from tp_engine.errors import InputError
from tp_engine.launch import placement as placing
from tp_engine.launch.placement import assign_gpus, cores_of, place

GIB = 2**30


@pytest.mark.parametrize(
    ("seen", "taken"),
    [
        (["ab", "ab"], "ab"),
        (["ab", "ab", "ab"], "aba"),
        (["b", "a"], "ba"),
        (["ab", "ab", "cd", "cd"], "abcd"),
        (["ab", "a"], "ba"),
    ],
)
def test_ranks_spread_over_the_gpus_that_each_sees(seen, taken):
    assert "".join(assign_gpus(seen, may_share=True)) == taken


def test_sharing_can_be_refused():
    assert assign_gpus(["a", "b"], may_share=False) == ["a", "b"]
    with pytest.raises(InputError, match="1 usable GPUs for 2 ranks"):
        assign_gpus(["a", "a"], may_share=False)


@pytest.mark.parametrize(("neighbours_gpu", "free"), [("other", 60 * GIB), ("mine", 30 * GIB)])
def test_ranks_that_each_see_one_gpu_divide_it_only_if_it_is_the_same(monkeypatch, neighbours_gpu, free):
    cuda = Mock(
        device_count=lambda: 1,
        get_device_properties=lambda _: SimpleNamespace(uuid="mine", major=9),
        mem_get_info=lambda _: (60 * GIB, 80 * GIB),
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "set_num_threads", Mock())
    host = Mock(rank=1, allgather=lambda own: [[neighbours_gpu] if own == ["mine"] else own, own])
    control = Mock(agree=lambda own: [own, own], comm=Mock(Split_type=lambda _: host))

    placement = place(control, EngineOptions(model="any"))
    assert (placement.device, placement.name) == (torch.device("cuda", 0), "mine")
    assert placement.share.free == free


@pytest.mark.parametrize(
    ("seen", "seat", "name", "free"),
    [
        ("abcd", Seat(0, 2), "b", 60),
        ("abcd", Seat(1, 2), "d", 60),
        ("ab", Seat(1, 2), "b", 30),
        ("bcd", Seat(1, 2, gpus=frozenset("cd"), memory=120 * GIB), "d", 60),  # Another's card has gone.
        ("ab", Seat(1, 2, gpus=frozenset("ab"), memory=60 * GIB), "b", 30),
    ],
)
def test_the_second_rank_of_a_replica_takes_its_own_part_of_the_host(monkeypatch, seen, seat, name, free):
    cuda = Mock(
        device_count=lambda: len(seen),
        get_device_properties=lambda index: SimpleNamespace(uuid=seen[index], major=9),
        mem_get_info=lambda _: (60 * GIB, 80 * GIB),
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "set_num_threads", Mock())
    host = Mock(rank=1, allgather=lambda own: [own, own])
    control = Mock(size=2, agree=lambda own: [own, own], comm=Mock(Split_type=lambda _: host))

    placement = place(control, EngineOptions(model="any"), seat=seat)
    assert (placement.name, placement.share.free) == (name, free * GIB)


def test_replicas_take_whole_cores_and_share_them_only_if_there_are_too_few(monkeypatch):
    monkeypatch.setattr(placing, "_physical_core", lambda cpu: str(cpu % 3))
    assert [cores_of(Seat(index, 2), range(6)) for index in range(2)] == [{0, 3}, {1, 2, 4, 5}]
    assert [cores_of(Seat(index, 4), [0, 1]) for index in range(4)] == [{0}, {0}, {1}, {1}]
