import argparse
import errno
import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.reference import assert_holds, assert_same, contents, dequantize, edit_json, load
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model, stored_tp_size
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Precision
from tp_engine.entrypoints.cli import convert as command
from tp_engine.errors import InputError
from tp_engine.frontend.text import load_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures"


def run(model, output, flags=""):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(
        parser.parse_args(["--model_dir", str(model), "--output_dir", str(output), *flags.split()])
    )


@pytest.fixture
def checkpoint(model, tmp_path):
    convert(resolve_model(str(model)), tmp_path / "checkpoint", tp_size=2)
    return tmp_path / "checkpoint"


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        ("--dtype float16 --workers 2 --pp_size 2 --use_parallel_embedding", Precision("float16")),
        ("--use_weight_only", Precision("float32", "int8")),
        ("--use_weight_only --weight_only_precision int4", Precision("float32", "int4")),
        ("--use_fp8 --dtype bfloat16", Precision("bfloat16", "fp8")),
        ("--quantization q4f16_1", Precision("float16", "int4")),
    ],
)
def test_the_command_writes_shards_that_the_safetensors_library_reads(
    model, tmp_path, capsys, flags, precision
):
    assert run(model, tmp_path, f"--tp_size 2 {flags}") == 0
    assert "100%" in capsys.readouterr().err
    stored = resolve_model(str(tmp_path)).precision
    assert (stored.dtype, stored.quantization) == (precision.dtype, precision.quantization)
    assert_same(
        load_file(tmp_path / "rank1.safetensors"),
        load(model, 2, 1, dtype=precision.dtype, quantization=precision.quantization),
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cp_size 2", "--cp_size 2 is not supported"),
        ("--smoothquant 0.5", "--smoothquant is not supported"),
        ("--use_weight_only --weight_only_precision int4_gptq", "int4_gptq is not supported"),
        ("--weight_only_precision int4", "needs --use_weight_only"),
        ("--use_fp8 --quantization int8", "different formats"),
        ("--tp_size 7", "from 1 to 6"),
        ("--workers 0", "workers must be"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_before_anything_is_written(
    model, tmp_path, flags, message
):
    with pytest.raises(InputError, match=message):
        run(model, tmp_path / "out", flags)
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_of_random_weights_says_so(model, tmp_path):
    run(model / "config.json", tmp_path, "--random_weights")
    assert resolve_model(str(tmp_path)).random_weights
    assert not resolve_model(str(model)).random_weights


def test_a_truncated_shard_is_refused_with_a_command_that_repairs_it(model, checkpoint):
    os.truncate(checkpoint / "rank1.safetensors", 9000)
    with pytest.raises(InputError, match=r"rank1\.safetensors has 9,000 bytes") as caught:
        resolve_model(str(checkpoint))
    repair = f"tp-engine convert --model_dir '{model}' --output_dir {checkpoint} --tp_size 2 --dtype float32"
    assert str(caught.value).endswith(repair)
    run(model, checkpoint, "--tp_size 2 --dtype float32")
    assert_same(load(checkpoint), load(model))


def test_a_shard_of_another_conversion_is_refused(model, checkpoint, tmp_path):
    run(model, tmp_path / "other", "--tp_size 2 --random_weights")
    shutil.copy(tmp_path / "other" / "rank1.safetensors", checkpoint)
    with pytest.raises(InputError, match=r"rank1\.safetensors belongs to another conversion"):
        load(checkpoint, 2, 1)


@pytest.mark.parametrize("from_end", [1, 5000, 200_000])
def test_one_flipped_bit_is_detected(checkpoint, from_end):
    data = bytearray((checkpoint / "rank0.safetensors").read_bytes())
    data[-from_end] ^= 4
    (checkpoint / "rank0.safetensors").write_bytes(data)
    with pytest.raises(InputError, match="fails its checksum"):
        load(checkpoint, 2, 0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: edit_json(path, format_version=3, novelty=1), "format version 3.*Upgrade"),
        (lambda path: edit_json(path, arch={}), "is damaged"),
        (lambda path: edit_json(path, tp_size=3), "is damaged"),
        (lambda path: os.truncate(path, 50), "is unreadable"),
        (Path.unlink, "is missing"),
    ],
)
def test_a_newer_or_damaged_manifest_never_loads_and_converting_again_repairs_it(
    model, checkpoint, damage, message
):
    damage(checkpoint / "manifest.json")
    with pytest.raises(InputError, match=message):
        resolve_model(str(checkpoint))
    run(model, checkpoint)
    assert_same(load(checkpoint), load(model))
    assert not (checkpoint / "rank1.safetensors").exists()


def test_a_killed_converter_leaves_the_old_checkpoint_whole(model, checkpoint):
    script = """
import os, pathlib, signal, sys
from tp_engine.checkpoints import resolve
from tp_engine.checkpoints.native import convert, shard_file
shard_file.ShardWriter.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
convert.convert(resolve.resolve_model(sys.argv[1], dtype="float16"), pathlib.Path(sys.argv[2]), 3)
"""
    before = contents(checkpoint)
    assert subprocess.run([sys.executable, "-c", script, model, checkpoint]).returncode == -signal.SIGKILL
    assert before.items() < contents(checkpoint).items()
    assert_same(load(checkpoint), load(model))

    first_attempt = checkpoint.parent / "first"
    shutil.copytree(checkpoint / ".partial", first_attempt / ".partial")
    with pytest.raises(InputError, match="did not finish"):
        resolve_model(str(first_attempt))
    run(model, first_attempt)
    assert not (first_attempt / ".partial").exists()


def test_a_conversion_cut_short_while_publishing_is_finished_by_the_next_reader(
    model, checkpoint, monkeypatch
):
    def replace(path, target):
        if path.name == "manifest.json":
            raise KeyboardInterrupt
        return os.replace(path, target)  # noqa: PTH105

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        with pytest.raises(KeyboardInterrupt):
            run(model, checkpoint, "--dtype bfloat16")
    assert_same(load(checkpoint), load(model, dtype="bfloat16"))
    assert not (checkpoint / ".ready").exists()


def test_a_disk_that_fills_up_changes_nothing(model, checkpoint, tmp_path):
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for output in (checkpoint, tmp_path / "new"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
        try:
            with pytest.raises(InputError, match=f"{os.strerror(errno.EFBIG)}.*Make room"):
                run(model, output)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_too_little_room_is_found_before_converting(model, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="takes 1 MB and the disk has 0 MB free"):
        run(model, tmp_path)


def test_converting_in_place_keeps_the_users_files_and_drops_stale_shards(model, checkpoint):
    (checkpoint / "notes.txt").write_text("mine")
    run(checkpoint, checkpoint, "--tp_size 1")
    assert (checkpoint / "notes.txt").read_text() == "mine"
    assert [path.name for path in checkpoint.glob("rank*")] == ["rank0.safetensors"]
    assert_same(load(checkpoint), load(model))


def test_files_that_are_not_ours_are_never_replaced(model, checkpoint, tmp_path):
    shutil.copytree(model, tmp_path / "published")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "manifest.json").write_text('{"files": {}}')
    (checkpoint / "rank2.safetensors").write_text("mine")
    before = contents(tmp_path)
    for output in ("published", "site", "site/manifest.json", "checkpoint"):
        with pytest.raises(InputError, match="another --output_dir"):
            run(model, tmp_path / output, "--tp_size 3")
    assert contents(tmp_path) == before


def test_two_converters_cannot_share_a_folder(model, checkpoint):
    descriptor = os.open(checkpoint, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with pytest.raises(InputError, match="Another conversion"):
        run(model, checkpoint)
    os.close(descriptor)


def test_a_checkpoint_of_format_version_1_opens_whole():
    checkpoint, published = (
        FIXTURES / "checkpoint-v1",
        load_file(FIXTURES / "checkpoint-v1-source.safetensors"),
    )
    weights, spec = load(checkpoint), resolve_model(str(checkpoint))
    assert (stored_tp_size(str(checkpoint)), spec.precision) == (2, Precision("float16", "int4"))
    for ours, theirs in (("embedding", "embed_tokens"), ("layers.0.down", "layers.0.mlp.down_proj")):
        original = published[f"model.{theirs}.weight"].float()
        restored = dequantize(weights[ours], weights[f"{ours}.scales"])[:, : original.shape[1]]
        assert (restored - original).norm() < 0.1 * original.norm()
    assert torch.allclose(weights["final_norm"], published["model.norm.weight"].float(), atol=1e-3)
    assert load_tokenizer(spec).encode(" the") == [1, 261]


def test_an_int4_checkpoint_of_format_version_1_keeps_its_values(tmp_path):
    """Today's int4 has more bits in some matrices, but this one is not rounded again."""
    checkpoint = FIXTURES / "checkpoint-v1"
    stored = load_file(checkpoint / "rank1.safetensors")
    assert_same(load(checkpoint, 2, 1, quantization="int4"), stored)
    convert(resolve_model(str(checkpoint), quantization="int4"), tmp_path, tp_size=1)
    assert_same(load(tmp_path, 2, 1), stored)


def test_a_checkpoint_of_format_version_2_opens_with_its_experts_and_mixed_formats():
    checkpoint = FIXTURES / "checkpoint-v2"
    spec = resolve_model(str(checkpoint))
    assert (spec.tp_size, spec.precision.published) == (2, "compressed-tensors")
    assert len({weight.format for weight in Shard(spec.arch, spec.precision).weights}) >= 4
    for tp_size in (1, 2):
        assert_holds(checkpoint, FIXTURES / "checkpoint-v2-source", tp_size)
