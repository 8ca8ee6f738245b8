import shutil
import subprocess
import sys

import pytest

from tests.checkpoints.reference import assert_same, edit_json, load
from tp_engine.checkpoints.native.built_engine import write_engine
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model, stored_tp_size
from tp_engine.checkpoints.sources import open_source
from tp_engine.errors import InputError
from tp_engine.frontend.models import make_options, resolve


@pytest.fixture
def home(model, tmp_path):
    """A folder with a checkpoint and an engine built from it."""
    convert(resolve_model(str(model)), tmp_path / "home" / "checkpoint", tp_size=2)
    spec = resolve_model(str(tmp_path / "home" / "checkpoint"), quantization="int8")
    write_engine(spec, tmp_path / "home" / "engine", {"max_batch_size": 24})
    return tmp_path / "home"


def test_an_engine_gives_back_its_options_and_its_checkpoints_weights(model, home):
    options, spec, _ = resolve(make_options({"model": home / "engine"}), ranks=1)
    assert (options.max_batch_size, spec.precision.dtype, spec.precision.name) == (24, "float32", "int8")
    assert [stored_tp_size(str(path)) for path in (home / "engine", model, "some/hub-id")] == [2, 1, 1]
    assert [path.name for path in (home / "engine").iterdir()] == ["engine.json"]
    assert_same(load(home / "engine"), load(model))


def test_an_engine_moves_alone_or_with_its_checkpoint(home, tmp_path):
    alone = shutil.copytree(home / "engine", tmp_path / "alone")
    assert resolve_model(str(alone)).path == home / "checkpoint"
    moved = home.rename(tmp_path / "moved")
    assert resolve_model(str(moved / "engine")).path == moved / "checkpoint"
    with pytest.raises(InputError, match=r"moved or deleted\. Run tp-engine build"):
        resolve_model(str(alone))


def test_engines_and_running_jobs_notice_a_new_conversion(model, home):
    running = resolve_model(str(home / "checkpoint"))
    convert(resolve_model(str(model)), home / "checkpoint", tp_size=2)
    with pytest.raises(InputError, match="converted again"):
        resolve_model(str(home / "engine"))
    with pytest.raises(InputError, match="not the conversion that this job started with"):
        open_source(running)


def test_an_engine_is_not_written_over_a_model(model, home):
    with pytest.raises(InputError, match="holds a model"):
        write_engine(resolve_model(str(model)), home / "checkpoint", {})


def test_engines_checkpoints_and_folders_seen_before_start_without_torch_or_transformers(model, home):
    script = """
import sys
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.frontend.text import load_tokenizer
for model in sys.argv[1:]:
    load_tokenizer(resolve_model(model)).encode("Hi")
print({"torch", "transformers"} & sys.modules.keys())
"""
    command = [sys.executable, "-c", script, home / "engine", home / "checkpoint", model]
    assert subprocess.check_output(command, text=True) == "set()\n"


def test_the_cache_follows_edits_and_outlives_damage(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = shutil.copytree(model, tmp_path / "model")
    first = resolve_model(str(folder)).arch
    (entry,) = (tmp_path / "tp-engine").iterdir()
    assert resolve_model(str(folder)).arch == first
    entry.write_text("{")
    assert resolve_model(str(folder)).arch == first
    edit_json(folder / "config.json", rms_norm_eps=0.5)
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))  # Not a folder, so it cannot be written.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert resolve_model(str(folder)).arch.norm_eps == 0.5


def test_a_path_that_is_not_a_model_is_explained(model, tmp_path):
    for path, message in (
        (tmp_path / "absent", "does not exist"),
        ("", "does not exist"),
        (tmp_path, "is not a model"),
        (model / "model.safetensors", "is not a model"),
    ):
        with pytest.raises(InputError, match=message):
            resolve_model(str(path))
    shutil.copy(model / "config.json", tmp_path)
    with pytest.raises(InputError, match=r"has no weights.*--random_weights"):
        resolve_model(str(tmp_path))
    (tmp_path / "config.json").write_text('{\n"model_type": llama}')
    with pytest.raises(InputError, match=r"config\.json is not valid JSON.*line 2"):
        resolve_model(str(tmp_path))
