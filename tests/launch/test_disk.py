"""A disk that is full or read-only may cost time, but never a request or a start."""

import errno
import importlib.util
import os
import stat
import sys
from pathlib import Path

import numba
import pytest
import triton
from numba.core import caching
from triton.runtime.cache import get_cache_manager

from tp_engine.errors import EngineError
from tp_engine.kernels.runtime.cpu.numba_cache import cached_cfunc, cached_njit
from tp_engine.kernels.runtime.gpu.triton_cache import TolerantCacheManager
from tp_engine.user_files import cache
from tp_engine.user_files.temporary import temporary_folder


@pytest.fixture
def unwritable_cache(tmp_path, monkeypatch):
    """The cache folder is below a file, which not even root can write into. Returns the temporary folder."""
    (tmp_path / "file").touch()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(cache, "SYSTEM_TEMPORARY_FOLDERS", ())
    return tmp_path / "tmp"


def test_an_entry_is_kept_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.read_entry("tiles/card.json") is None
    assert cache.write_entry("tiles/card.json", b"1") == tmp_path / "tp-engine/tiles/card.json"
    assert cache.read_entry("tiles/card.json") == b"1"


def test_an_unwritable_cache_falls_back_to_a_private_folder(unwritable_cache):
    path = cache.write_entry("entry", b"1")
    assert path.parent.parent == unwritable_cache
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    assert cache.read_entry("entry") == b"1"


def test_a_fallback_that_others_could_have_written_is_not_used(unwritable_cache):
    folder = cache.write_entry("entry", b"1").parent
    folder.chmod(0o777)
    assert (cache.read_entry("entry"), cache.write_entry("entry", b"2")) == (None, None)
    folder.chmod(0o700)
    folder.symlink_to(folder.rename(unwritable_cache / "elsewhere"))
    assert (cache.read_entry("entry"), cache.write_entry("entry", b"2")) == (None, None)


def test_temporary_files_go_to_the_first_folder_that_takes_them(unwritable_cache, tmp_path, monkeypatch):
    assert temporary_folder() == unwritable_cache
    unwritable_cache.rmdir()
    with pytest.raises(OSError, match="Set TMPDIR"):
        temporary_folder()
    monkeypatch.setattr(cache, "SYSTEM_TEMPORARY_FOLDERS", [str(tmp_path / "file"), str(tmp_path)])
    assert temporary_folder() == tmp_path


@pytest.fixture
def double(unwritable_cache, tmp_path, monkeypatch):
    """A function to compile, in a package of its own. Numba's first choice of cache is beside it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "kernel.py").write_text("def double(x):\n    return 2 * x\n")
    spec = importlib.util.spec_from_file_location("kernel", tmp_path / "kernel.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "kernel", module)
    return module.double


def was_cached(function):
    compiled = cached_cfunc(function, "int64(int64)")
    assert compiled.ctypes(21) == 42
    return bool(compiled.cache_hits)


def test_a_kernel_that_does_not_fit_in_numbas_cache_runs_and_is_kept_elsewhere(double, monkeypatch):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(caching.IndexDataCacheFile, "_save_data", fill_disk)
    assert [was_cached(double), was_cached(double)] == [False, True]


def test_a_kernel_runs_with_no_writable_folder_at_all(double, unwritable_cache, tmp_path):
    (tmp_path / "__pycache__").touch()
    unwritable_cache.rmdir()
    assert [was_cached(double), was_cached(double)] == [False, False]
    assert cached_njit("int64(int64)")(double)(21) == 42


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_kernel_whose_file_is_cut_short_is_compiled_again(double, tmp_path, suffix):
    assert not was_cached(double)
    (path,) = (tmp_path / "__pycache__").glob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert [was_cached(double), was_cached(double)] == [False, True]


def test_triton_keeps_its_kernels_elsewhere_if_its_cache_is_unwritable(
    unwritable_cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file"))
    with triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = TolerantCacheManager
        manager = get_cache_manager("ab")
        assert manager.get_group("kernel.json") is None
        group = {"kernel.cubin": manager.put(b"code", "kernel.cubin")}
        manager.put_group("kernel.json", group)
        assert get_cache_manager("ab").get_group("kernel.json") == group
        assert Path(get_cache_manager("ab").get_file("kernel.cubin")).read_bytes() == b"code"

        unwritable_cache.rename(tmp_path / "gone")
        with pytest.raises(EngineError, match="Set TRITON_CACHE_DIR"):
            manager.put(b"code", "kernel.cubin")
