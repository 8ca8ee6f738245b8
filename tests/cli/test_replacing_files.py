"""No command writes over a file that it reads, or that it did not make."""

import json
import os
import shutil

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.tiny import tiny_model
from tp_engine.benchmarks.bench import report
from tp_engine.benchmarks.compare import chart
from tp_engine.benchmarks.compare.results import JSON, MARKDOWN, Results, Row
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.entrypoints.cli.main import main
from tp_engine.entrypoints.cli.request_files import RequestFile
from tp_engine.entrypoints.cli.result_files import RESULTS, ResultFile
from tp_engine.entrypoints.cli.runs import describe_run, differences
from tp_engine.errors import InputError
from tp_engine.frontend.models import make_options, resolve
from tp_engine.user_files.replacing import Output, check_outputs

REQUESTS = "".join(json.dumps({"input_ids": [3 + index], "max_new_tokens": 2}) + "\n" for index in range(3))
LENGTHS = "token-unif-dist --num-requests 2 --input-min 2 --input-max 3 --output-min 4 --output-max 5".split()  # noqa: SIM905
GENERATE = "generate --model {model} --input in.jsonl --output out.jsonl --temperature 1 --seed 3"
BENCH = "bench --model {model} --dataset data.json"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def earlier_run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    (folder / "in.jsonl").write_text(REQUESTS)
    (folder / "data.json").write_text('[{"input_ids": [1], "output_len": 1}]')
    (folder / "out.jsonl.new").write_text("mine")
    shutil.copytree(model, folder / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main([*GENERATE.format(model="model").split(), "--stats", "stats.json"]) == 0
    return folder


@pytest.fixture
def folder(earlier_run, tmp_path, monkeypatch):
    """The current folder, after a run of GENERATE."""
    folder = shutil.copytree(earlier_run, tmp_path / "work")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def refused(folder, refusal):
    """Runs a command that must be refused, and must leave every file as it was."""

    def run(command, model="model"):
        before = contents(folder)
        message = refusal(*command.format(model=model).split())
        assert contents(folder) == before
        return message

    return run


def test_earlier_results_are_not_replaced_without_a_flag(folder, refused):
    message = refused(GENERATE)
    assert "--resume" in message
    assert "--overwrite" in message
    (folder / "out.jsonl").rename(folder / "out.jsonl.early")
    assert "--resume" in refused(GENERATE)


def test_files_beside_the_output_are_left_alone(folder, refused):
    assert (folder / "out.jsonl.new").read_text() == "mine"
    (folder / "out.jsonl.early").write_text("mine\n")
    assert "out.jsonl.early" in refused(f"{GENERATE} --overwrite")
    assert "out.jsonl.early" in refused(f"{GENERATE} --resume")


@pytest.mark.parametrize("spelling", ["{name}", "model/../{name}", "soft", "hard", "here/{name}"])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"{GENERATE} --overwrite --stats", "in.jsonl"),
        (f"{GENERATE} --overwrite --stats", "out.jsonl"),
        (f"{GENERATE} --overwrite --output", "in.jsonl"),
        (f"{GENERATE} --overwrite --output", "model/config.json"),
        (f"{GENERATE} --overwrite --config flags.yaml --output", "flags.yaml"),
        (f"{BENCH} --stats", "data.json"),
        (f"{BENCH} --overwrite --output_csv", "data.json"),
        (f"dataset --tokenizer model {' '.join(LENGTHS)} --overwrite --output", "model/tokenizer.json"),
    ],
)
def test_a_file_in_use_is_known_by_any_spelling(folder, refused, command, name, spelling):
    (folder / "flags.yaml").write_text("log_level: info")
    (folder / "soft").symlink_to(name)
    (folder / "hard").hardlink_to(name)
    (folder / "here").symlink_to(".")
    assert command.split()[-1] in refused(f"{command} {spelling.format(name=name)}")


@pytest.mark.parametrize(
    "command",
    [
        f"{GENERATE} --output new --stats ./new",
        f"{GENERATE} --output new --stats link",
        f"{GENERATE} --output new --stats new.early",
        f"{BENCH} --output_csv link --stats new",
        "build --model model --output_dir . --stats engine.json",
        "compare --model model --output_dir . --stats peers.json",
    ],
)
def test_two_outputs_cannot_be_one_new_file(folder, refused, command):
    (folder / "link").symlink_to("new")
    assert "both write" in refused(command)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"{GENERATE} --output notes", "notes"),
        (f"{GENERATE} --overwrite --stats notes", "notes"),
        ("generate --model model --prompt x --stats notes", "notes"),
        ("chat --model model --stats notes", "notes"),
        (f"{BENCH} --output_csv notes", "notes"),
        (f"dataset --tokenizer model {' '.join(LENGTHS)}", "preprocessed_dataset.json"),
        ("compare --model model --output_dir .", "peers.md"),
        ("build --model model --output_dir .", "engine.json"),
    ],
)
def test_a_file_that_is_not_ours_is_not_replaced(folder, refused, command, name):
    (folder / name).write_text("mine")
    assert f"{name} exists" in refused(command)


def test_a_dataset_replaces_an_empty_file_or_its_like_and_any_other_on_request(folder):
    command = ["dataset", "model", "--output", "data.json", *LENGTHS]
    assert main([*command, "--overwrite"]) == 0
    first = (folder / "data.json").read_text()
    assert main([*command, "--random_seed", "1"]) == 0
    assert (folder / "data.json").read_text() != first
    os.truncate("data.json", 0)
    assert main(command) == 0
    assert (folder / "data.json").read_text() == first


def test_a_report_replaces_its_like_unless_the_user_has_added_to_it(folder):
    results = Results("title", facts={"versions": {"tp-engine": "1"}}, notes=["a note"])
    results.add(Row("single", "tokens/s")).cell("tp-engine").runs.append(1)
    texts = {
        report.CSV: report.to_csv({"num_samples": 1, "num_error_samples": 0, "total_latency(ms)": 2.5}),
        MARKDOWN: results.to_markdown(),
        JSON: json.dumps(results.to_json(), indent=1),
        chart.SVG: chart.to_svg(results),
    }
    for number, (kind, text) in enumerate(texts.items()):
        output = Output("--flag", folder / str(number), kind)
        output.write(text)
        output.write(text)
        if kind in (report.CSV, MARKDOWN):
            output.path.write_text(f"{text}Measured on Monday\n")
            with pytest.raises(InputError, match="exists"):
                output.write(text)


def test_streams_are_never_refused(folder):
    os.mkfifo("pipe")
    paths = [folder / "pipe", *[folder / os.devnull] * 2]
    check_outputs([Output("--flag", path, RESULTS) for path in paths], reads=[])
    assert all(Output("--flag", path, RESULTS).is_stream for path in paths)


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        ("--temperature 0.5", "temperature was 1.0, and is 0.5"),
        ("--stop x", "stop was not set"),
        ("--quantization int8", "quantization was not set, and is int8"),
    ],
)
def test_resume_with_other_flags_is_refused_by_name(refused, flags, difference):
    assert difference in refused(f"{GENERATE} --resume {flags}")


def test_resume_with_other_weights_under_the_same_name_is_refused(folder, refused):
    tiny_model(folder / "model", seed=1)
    assert "weights changed" in refused(f"{GENERATE} --resume")


def test_resume_tells_a_checkpoints_adapters_apart(model, tmp_path):
    convert(resolve_model(str(model)), tmp_path / "ckpt")
    for rank in "12":
        adapted = get_peft_model(
            AutoModelForCausalLM.from_pretrained(model), LoraConfig(r=int(rank), target_modules=["q_proj"])
        )
        adapted.save_pretrained(tmp_path / rank)

    def run_with(*modules):
        options = make_options({"model": tmp_path / "ckpt", "lora_modules": modules})
        return describe_run(resolve(options, 1)[1], options, {})

    first = run_with(f"a={tmp_path / '1'}")
    assert differences(first, run_with(f"a={tmp_path / '2'}")) == ["the adapter a changed or is missing"]
    assert differences(first, run_with(f"b={tmp_path / '2'}", f"a={tmp_path / '1'}")) == []


def test_resume_follows_a_model_that_has_moved_and_replaces_the_statistics(folder):
    whole = (folder / "out.jsonl").read_text().splitlines(keepends=True)
    (folder / "out.jsonl").write_text(whole[0] + whole[1][:30])
    (folder / "model").rename(folder / "moved")
    flags = ["--resume", "--max_batch_size", "1", "--stats", "stats.json"]
    assert main([*GENERATE.format(model="moved").split(), *flags]) == 0
    assert (folder / "out.jsonl").read_text().replace('"moved"', '"model"') == "".join(whole)
    assert json.loads((folder / "stats.json").read_text())["output_tokens"] == 4


def test_overwrite_discards_the_results_and_one_run_writes_at_a_time(folder):
    requests = RequestFile(folder / "in.jsonl")
    first, second = (ResultFile(folder / "out.jsonl", requests, resume=False, overwrite=True) for _ in "12")
    with first.open({}):
        first.add(0, {"id": "new", "error": None})
        with pytest.raises(InputError, match="Another run"), second.open({}):
            pass
    assert json.loads((folder / "out.jsonl").read_text())["id"] == "new"


@pytest.mark.parametrize("flags", ["--quantization int4", "--dtype float16", "--random_weights"])
def test_a_checkpoint_is_not_converted_onto_itself_with_a_loss(folder, refused, flags):
    assert main(["convert", "--model_dir", "model", "--output_dir", "ckpt"]) == 0
    (folder / "link").symlink_to("ckpt")
    shutil.copytree(folder / "ckpt", folder / "farm", copy_function=os.symlink)
    for source, output in (("ckpt", "ckpt"), ("link", "./ckpt/"), ("ckpt", "link"), ("farm", "ckpt")):
        assert "would be lost" in refused(f"convert --model_dir {source} --output_dir {output} {flags}")


def test_the_converter_clears_only_its_own_leftovers(folder, refused):
    (folder / "ckpt" / ".partial").mkdir(parents=True)
    (folder / "ckpt" / ".partial" / "thesis.tex").write_text("mine")
    assert "thesis.tex" in refused("convert --model_dir model --output_dir ckpt")
