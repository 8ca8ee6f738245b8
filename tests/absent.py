"""An environment in which some installed packages cannot be imported, in any process that inherits it."""

import os
import re
import tomllib
from importlib.metadata import requires
from pathlib import Path

from tests.gpu_check.environment import ROOT, WHEELS


def _names(requirements):
    required = [requirement for requirement in requirements if "extra ==" not in requirement]
    return {re.match(r"[\w-]+", requirement)[0].lower().replace("-", "_") for requirement in required}


def absent_on_a_gpu_machine():
    """Our dependencies, less those that torch, transformers and the wheels that every job needs bring."""
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    present = _names(["torch", "transformers", *requires("torch"), *requires("transformers"), *WHEELS])
    present |= _names(requires("huggingface_hub"))
    return (_names(ours) | {"pydantic", "starlette"}) - present


def without(packages, folder: Path):
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({sorted(packages)}))\n"
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
