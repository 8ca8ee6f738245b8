"""The main job on a machine that has only torch, transformers and the wheels of `make gpu-wheels`."""

import json
import subprocess

import pytest

from tests.absent import absent_on_a_gpu_machine, without
from tests.tiny import tiny_model
from tp_engine.launch import mpirun

TRITON = "--device cpu --kernels triton --max_tokens_in_paged_kvcache 256"
COMMANDS = {
    "convert": "convert --model_dir {model} --output_dir checkpoint --quantization int8",
    "generate": f"generate --model checkpoint --input in.jsonl --output out.jsonl {TRITON}",
    "dataset": "dataset --tokenizer checkpoint --output dataset.json token-norm-dist --num-requests 2 "
    "--input-mean 4 --input-stdev 0 --output-mean 2 --output-stdev 0",
    "bench": f"bench --model checkpoint --dataset dataset.json {TRITON}",
    "serve": "serve --model checkpoint",
    "CPU kernels": "generate --model checkpoint --prompt x --device cpu",
    "int4": "convert --model_dir {model} --output_dir int4 --quantization int4",
}
REQUESTS = [
    {"input_ids": [5, 6, 7], "max_new_tokens": 2, "ignore_eos": True},
    {"input_ids": [5, 6, 7], "json_schema": {"type": "integer"}},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bare")


@pytest.fixture(scope="module")
def outcomes(folder):
    """Each command's exit status and errors. One rank under mpirun runs them all, and imports torch once."""
    (folder / "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in REQUESTS))
    model = tiny_model(folder / "model")
    commands = {name: command.format(model=model).split() for name, command in COMMANDS.items()}
    done = subprocess.run(
        mpirun.command(1, ["tests.gpu_check.commands", json.dumps(commands)]),
        cwd=folder,
        env=without(absent_on_a_gpu_machine(), folder),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_the_servers_and_the_grammars_packages_are_among_the_absent():
    assert absent_on_a_gpu_machine() >= {"fastapi", "uvicorn", "prometheus_client", "llguidance", "numba"}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["convert", "dataset", "bench"])
def test_the_main_job_runs(outcomes, command):
    status, errors = outcomes[command]
    assert status == 0, errors


@pytest.mark.slow
def test_token_ids_are_answered_beside_a_request_that_needs_a_grammar(outcomes, folder):
    plain, constrained = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    assert len(plain["output_ids"]) == 2, outcomes["generate"]
    assert "pip install llguidance" in constrained["error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "package"), [("serve", "fastapi"), ("CPU kernels", "numba"), ("int4", "numba")]
)
def test_a_feature_names_the_package_that_it_lacks(outcomes, command, package):
    status, errors = outcomes[command]
    assert status == 2
    assert f"pip install {package}" in errors
