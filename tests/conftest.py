import gc
import logging
import os

import pytest
import torch

from tests.interpreter import use_interpreter

if not torch.cuda.is_available():
    use_interpreter()
# Each of hundreds of tiny models would be a first start. The tests of the check ask for it by its option.
os.environ.setdefault("TP_ENGINE_STARTUP_CHECK", "0")
torch.set_num_threads(1)  # The models are tiny, and its threads would spin against the other worker.

# Files start in the order of their folders. While one worker runs the longest test, the other compiles each
# Numba kernel into the cache, so that ranks do not all compile it at once. The short files fill in the end.
FIRST_FOLDERS = ["gpu_check", "kernels", "worlds", "server"]


def pytest_collection_modifyitems(items):
    places = {folder: place for place, folder in enumerate(FIRST_FOLDERS)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all of torch and transformers.


@pytest.fixture(autouse=True)
def restored_logging():
    """A command that runs in this process gives the logger a handler, on a stream that pytest then closes."""
    logger = logging.getLogger("tp_engine")
    handlers = list(logger.handlers)
    level = logger.level
    yield
    logger.handlers = handlers
    logger.setLevel(level)
