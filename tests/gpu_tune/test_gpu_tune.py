"""The tuner in the interpreter, the cache that it writes, and its choices under a scripted clock."""

import json
import math
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.absent import absent_on_a_gpu_machine, without
from tp_engine.kernels.gemm.gpu import dispatch as linear
from tp_engine.kernels.moe.cases import Mixture
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.runtime.gpu.tiles import (
    FOLDER,
    GemvSize,
    cache_name,
    file_for,
    may_replace,
    read_tiles,
)
from tp_engine.kernels.tuning import tuner
from tp_engine.kernels.tuning.search import Search, neighbours
from tp_engine.kernels.tuning.tile_file import TileFile
from tp_engine.kernels.tuning.workloads import TINY, Workloads
from tp_engine.user_files.cache import write_entry

NAME = "gemv 16 bits"
TODAYS = GemvSize(loads=256, warps=2)
LARGER = GemvSize(loads=512, warps=2)
SMALLER = GemvSize(loads=128, warps=2)
SMALLEST = TINY._replace(hidden=16, mlp=8, vocab=8, experts=Mixture("", 1, 1, 16, 8))
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def tune(path, microseconds, problems=lambda launches: [], deadline=math.inf):
    """`microseconds` gives the time of an entry."""
    target = Target(80, 4)
    target.tiles[NAME] = TODAYS
    search = Search(
        workloads=Workloads(DEVICE, target, SMALLEST),
        screen=mock.Mock(problems=problems),
        clock=mock.Mock(microseconds=lambda call: microseconds(target.tiles[NAME])),
        file=TileFile(file_for(80).read_bytes(), "a card", path.write_bytes),
        deadline=deadline,
    )
    with mock.patch("tp_engine.kernels.tuning.search.neighbours", lambda name, entry: [LARGER, SMALLER]):
        search.run([NAME])
    return search


@pytest.mark.skipif(DEVICE.type == "cuda", reason="runs in the interpreter")
def test_a_named_file_is_written_whole_and_the_cache_is_left_alone(tmp_path, monkeypatch):
    """This is how `make gpu-tune` rewrites a shipped file."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuner, "TINY", SMALLEST)
    monkeypatch.setattr(tuner, "Screen", lambda *_: mock.Mock(problems=lambda launches: []))
    output = tmp_path / "tiles.json"
    assert tuner.tune(None, re.compile(NAME), math.inf, tiny=True, output_for=lambda card: output)
    assert read_tiles(output).keys() == read_tiles(file_for(80)).keys()
    assert json.loads(output.read_text())[NAME]["timed_on"] == "Triton's interpreter"
    assert list(tmp_path.iterdir()) == [output]


def test_the_command_writes_tiles_to_the_cache_that_the_engine_then_runs_with(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [
        sys.executable,
        "-P",
        "-m",
        "tp_engine.entrypoints.cli",
        "tune",
        "--tiny",
        "--entries",
        "gemv 16",
    ]
    environment = without(absent_on_a_gpu_machine(), tmp_path)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (written,) = tmp_path.glob("tp-engine/tiles/*")
    assert str(written) in done.stdout
    assert json.loads(written.read_text())[NAME]["timed_on"] == "Triton's interpreter"
    assert Target.of(torch.device("cpu")).tile_file == (written.read_bytes(), None)


@pytest.fixture
def save_tuned(tmp_path, monkeypatch):
    """Puts a tile file for "Card A" in an empty cache: the shipped one, with some fields changed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def save(name, **changes):
        entries = json.loads(file_for(80).read_text())
        entries[name] = entries.get(name, {}) | changes
        return write_entry(cache_name("Card A"), json.dumps(entries).encode())

    return save


def test_tuned_tiles_serve_only_their_own_card_and_triton(save_tuned, monkeypatch):
    save_tuned(NAME, loads=LARGER.loads)
    assert Target(86, 80, "Card A").tiles[NAME] == LARGER

    untuned = Target(86, 80, "Card B")
    assert untuned.tiles[NAME] == TODAYS
    assert "not been tuned for Card B" in untuned.tile_file.advice
    assert "tp-engine tune" in untuned.tile_file.advice

    monkeypatch.setattr("triton.__version__", "9.9.9")
    assert Target(86, 80, "Card A").tiles[NAME] == TODAYS


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("matmul 4 bits, 32 tokens", {"tokens": 256}),  # These three would outgrow the planned workspace.
        ("matmul 4 bits, 32 tokens", {"per_sm": 4096}),
        ("fused dequantization", {"most_tokens": 2}),
        ("attention decode, head 64", {"span": 48}),
        (NAME, {"warps": "2"}),
        (NAME, {"colour": 1}),
        ("gemv 3 bits", {"loads": 256, "warps": 2}),
    ],
)
def test_tuned_tiles_that_the_workspace_or_a_launcher_cannot_take_are_set_aside(save_tuned, name, changes):
    save_tuned(name, **changes)
    target = Target(80, 108, "Card A")
    assert target.tiles == read_tiles(file_for(80))
    assert "damaged" in target.tile_file.advice


@pytest.mark.parametrize("text", [b"", b"[]", b"{}", b'{"": {}}', b"\xff"])
def test_a_damaged_tile_file_is_set_aside(save_tuned, text):
    save_tuned(NAME).write_bytes(text)
    assert Target(80, 108, "Card A").tiles == read_tiles(file_for(80))


def test_the_shipped_tiles_keep_to_the_limits_of_tuned_ones():
    for path in FOLDER.iterdir():
        for name, entry in read_tiles(path).items():
            assert may_replace(name, entry, entry), (path.name, name)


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
