from functools import cache
from pathlib import Path

import pytest

from tests.checkpoints.gguf_models import write_mixtral
from tests.checkpoints.quantized_models import MODELS, RECIPES, write_quantized
from tests.tiny import tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A published model that no test may change."""
    return tiny_model(tmp_path_factory.mktemp("modèle à lire"), attention_bias=True)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Gives a recipe's model and its twin, which no test may change."""

    @cache
    def original(name):
        return tiny_model(tmp_path_factory.mktemp(name), **MODELS[name])

    @cache
    def write(name):
        return write_quantized(original(RECIPES[name].model), tmp_path_factory.mktemp(name), RECIPES[name])

    return write


@pytest.fixture(scope="session")
def gguf_model(tmp_path_factory: pytest.TempPathFactory) -> tuple[Path, Path]:
    """A GGUF file with every type of tensor and its float32 twin, which no test may change."""
    return write_mixtral(tmp_path_factory.mktemp("gguf"))
