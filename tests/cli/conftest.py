import pytest

from tests.tiny import tiny_model
from tp_engine.entrypoints.cli.main import main


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def refusal(capsys):
    """Runs a command that must be refused, and returns its message."""

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        message = capsys.readouterr().err
        assert status == 2, message
        return message

    return run
