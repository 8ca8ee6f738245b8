import json
from pathlib import Path

import pytest

from tp_engine.entrypoints.cli.main import main

SHAPES = Path(__file__).parents[2] / "benchmarks" / "model_shapes"


@pytest.fixture
def plan(capsys):
    def run(model, flags):
        assert main(["plan", "--model", str(SHAPES / model), "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run
