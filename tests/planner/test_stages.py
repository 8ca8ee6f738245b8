"""How the planner cuts a model into stages, and what it suggests for a set of cards."""

import pytest

from tests.planner.conftest import SHAPES
from tp_engine.declarations.stages import WorldShape
from tp_engine.entrypoints.cli.main import main


def weights(result):
    return [rank["weights_bytes"] for rank in result["ranks"]]


def test_the_stage_with_the_head_has_fewer_layers_and_only_a_tied_table_is_held_twice(plan):
    whole = plan("llama-3.2-1b", "--device_memory 80GiB")
    staged = plan("llama-3.2-1b", "--device_memory 80GiB -pp 2")
    assert staged["stage_layers"] == [9, 7]
    assert sum(weights(staged)) - sum(weights(whole)) == 128_256 * 2048 * 2
    assert [rank["terms"]["logits and sampling"] > 0 for rank in staged["ranks"]] == [False, True]

    whole = plan("llama-3-8b", "--device_memory 80GiB")
    staged = plan("llama-3-8b", "--device_memory 80GiB --pp_partition 5,20,7")
    assert (staged["pp_size"], staged["stage_layers"]) == (3, [5, 20, 7])
    assert sum(weights(staged)) == sum(weights(whole))


def test_stages_of_equal_memory_are_taken_where_those_of_equal_time_would_give_up_more(plan):
    roomy = plan("llama-3.2-1b", "--device_memory 80GiB -pp 2")
    tight = plan("llama-3.2-1b", "--device_memory 4GiB -pp 2")
    forced = plan("llama-3.2-1b", "--device_memory 4GiB --pp_partition 9,7")
    assert tight["stage_layers"] != roomy["stage_layers"]
    assert tight["max_seq_len"] > forced["max_seq_len"]


@pytest.mark.parametrize(
    ("model", "flags", "sizes"),
    [
        ("llama-3-8b", "--gpus 8 --device_memory 80GiB", (1, 1, 8)),
        ("llama-3.1-70b", "--gpus 8 --device_memory 80GiB", (4, 1, 2)),
        ("llama-3.1-70b", "--gpus 3 --device_memory 80GiB", (1, 3, 1)),
        ("llama-3.1-70b", "--gpus 24 --device_memory 96GiB --max_seq_len 4096", (4, 1, 6)),
        ("llama-3.1-70b", "--gpus 16 --gpus_per_host 4 --device_memory 40GiB", (4, 2, 2)),
    ],
)
def test_a_replica_gets_few_cards_and_its_stages_stay_within_a_host(plan, model, flags, sizes):
    result = plan(model, flags)
    assert (result["tp_size"], result["pp_size"], result["dp_size"]) == sizes
    assert result["fits"]
    assert all(layout["shortcoming"] for layout in result["layouts"][:-1])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-pp 17", "has 16 layers and each stage needs one"),
        ("--pp_partition 8,7", "adds up to 15 layers"),
        ("--pp_partition 16,0", "1 or more layers"),
        ("--pp_partition 8,8 -pp 3", "has 2 stages, but pp_size is 3"),
        ("--gpus 4 -tp 2", "Give either it or them"),
        ("--gpus 0", "gpus"),
    ],
)
def test_impossible_stages_are_refused(capsys, flags, cause):
    assert main(["plan", str(SHAPES / "llama-3.2-1b"), "--device_memory", "8GiB", *flags.split()]) == 2
    assert cause in capsys.readouterr().err


def test_a_shrunken_world_keeps_its_stages_where_they_divide_its_ranks():
    shapes = [WorldShape.of(ranks, wanted_stages=2) for ranks in (16, 15, 14, 3, 2, 1)]
    assert shapes == [(8, 2), (5, 3), (7, 2), (1, 3), (1, 2), (1, 1)]
