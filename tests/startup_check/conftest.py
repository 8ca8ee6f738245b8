from functools import cache

import pytest

from tests.tiny import FAMILIES, tiny_config


@pytest.fixture(scope="session")
def config_of(tmp_path_factory):
    """Gives the folder with a tiny family's config.json, which is all that the check of the kernels needs."""

    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_config(**FAMILIES[family]).save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The folder of verdicts, in a user's cache of the test's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tp-engine" / "verdicts"
