"""`make gpu-tune` in the interpreter, and its choices when the clock and the compilers are played by hand."""

import json
import math
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.absent import absent_on_a_gpu_machine, without
from tests.gpu_check.environment import ROOT
from tests.gpu_tune.candidates import neighbours
from tests.gpu_tune.search import Search
from tests.gpu_tune.tile_file import TileFile
from tests.gpu_tune.workloads import TINY, Workloads
from tp_engine.kernels.checks import Mixture
from tp_engine.kernels.gpu import linear
from tp_engine.kernels.gpu.target import Target
from tp_engine.kernels.gpu.tiles import GemvSize, file_for, read_tiles

NAME = "gemv 16 bits"
TODAYS = GemvSize(loads=256, warps=2)
LARGER = GemvSize(loads=512, warps=2)
SMALLER = GemvSize(loads=128, warps=2)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def tune(path, microseconds, problems=lambda launches: [], deadline=math.inf):
    """`microseconds` gives the time of an entry."""
    target = Target(80, 4)
    target.tiles[NAME] = TODAYS
    search = Search(
        workloads=Workloads(
            DEVICE, target, TINY._replace(hidden=16, mlp=8, vocab=8, experts=Mixture("", 1, 1, 16, 8))
        ),
        screen=mock.Mock(problems=problems),
        clock=mock.Mock(microseconds=lambda call: microseconds(target.tiles[NAME])),
        file=TileFile(file_for(80), path, "a card"),
        deadline=deadline,
    )
    with mock.patch("tests.gpu_tune.search.neighbours", lambda name, entry: [LARGER, SMALLER]):
        search.run([NAME])
    return search


def test_the_tiny_form_writes_a_whole_file_without_the_servers_packages(tmp_path):
    output = tmp_path / "tiles.json"
    arguments = f"ARGS=--tiny --entries 'gemv 16' --output {output}"
    command = ["make", "-C", ROOT, "gpu-tune", f"PYTHON={sys.executable}", arguments]
    environment = without(absent_on_a_gpu_machine(), tmp_path)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert read_tiles(output).keys() == read_tiles(file_for(80)).keys()
    assert json.loads(output.read_text())[NAME]["timed_on"] == "Triton's interpreter"


def test_the_fastest_candidate_is_written_and_the_other_entries_stay(tmp_path):
    tune(tmp_path / "tiles.json", {TODAYS: 10, LARGER: 5, SMALLER: 8}.get)
    assert read_tiles(tmp_path / "tiles.json") == read_tiles(file_for(80)) | {NAME: LARGER}


def test_a_fast_candidate_that_writes_no_result_is_refused(tmp_path, monkeypatch):
    gemv = linear.gemv
    monkeypatch.setattr(
        linear, "gemv", lambda target, *rest: target.tiles[NAME] == LARGER or gemv(target, *rest)
    )
    tune(tmp_path / "tiles.json", {TODAYS: 10, LARGER: 5, SMALLER: 8}.get)
    assert read_tiles(tmp_path / "tiles.json")[NAME] == SMALLER


def test_a_candidate_that_fails_the_compile_gate_is_never_timed(tmp_path):
    def problems(launches):
        tile = launches[0].arguments["TILE"]
        return ["spills"] if tile.rows * tile.lanes == LARGER.loads else []

    search = tune(tmp_path / "tiles.json", {TODAYS: 10, SMALLER: 12}.__getitem__, problems)
    assert not search.failed and read_tiles(tmp_path / "tiles.json")[NAME] == TODAYS


def test_a_gain_that_does_not_repeat_changes_nothing(tmp_path):
    lucky = iter([5, 5])
    tune(tmp_path / "tiles.json", lambda entry: next(lucky, 10) if entry == LARGER else 10)
    assert read_tiles(tmp_path / "tiles.json")[NAME] == TODAYS


def test_an_entry_that_there_was_no_time_for_is_named_and_not_written(tmp_path):
    search = tune(tmp_path / "tiles.json", None, deadline=0)
    assert NAME in search.summary([NAME]) and not (tmp_path / "tiles.json").exists()


@pytest.mark.parametrize("capability", [80, 90])
def test_every_entry_has_candidates_and_cases(capability):
    workloads = Workloads(DEVICE, Target(capability, 4), TINY)
    for name in workloads.names():
        assert neighbours(name, workloads.target.tiles[name]) and workloads.of(name).timed, name
