"""A disk that is full or read-only may cost time, but never a request or a start."""

import stat

import pytest

from tp_engine.user_files import cache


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
