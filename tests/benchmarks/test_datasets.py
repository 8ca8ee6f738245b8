import json
from pathlib import Path

import pytest

from tp_engine.benchmarks.bench.datasets import Sample, read_dataset
from tp_engine.entrypoints.cli.main import main
from tp_engine.errors import InputError

SHAPE = "benchmarks/model_shapes/llama-3.2-1b"  # A config.json, and no tokenizer.
NORMAL = "token-norm-dist --num-requests 50 --input-mean 20 --input-stdev 30 --output-mean 5 --output-stdev 0"
UNIFORM = "token-unif-dist --num-requests 50 --input-min 2 --input-max 3 --output-min 4 --output-max 5"
RECORDS = [{"input_ids": [5, 6], "output_len": 3}, {"input_ids": [7], "output_len": 1}]
LINE = '{"task_id": 0, "input_ids": [5, 6], "output_tokens": 3}\n'
FORMS = {
    "earliest": json.dumps(RECORDS, indent=1),
    "0.9": json.dumps({"metadata": {}, "samples": [r | {"delay": 0, "task_id": -1} for r in RECORDS]}),
    "later": json.dumps({"metadata": {}, "samples": [r | {"input_len": 2} for r in RECORDS]}, indent=1),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "lines": LINE + '\n{"task_id": 1, "prompt": null, "logits": [7.0], "output_tokens": 1.0}',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_the_same_however_it_is_saved(tmp_path: Path, form: str, encoding: str) -> None:
    path = tmp_path / "jeu de données"
    path.write_text(f"\n{FORMS[form]}\n\n", encoding, newline="\r\n")
    assert read_dataset(path) == [Sample([5, 6], 3), Sample([7], 1)]


def test_a_text_prompt_may_hold_anything(tmp_path: Path) -> None:
    prompts = ['the "samples" key\u2028é', "samples"]
    lines = [json.dumps({"prompt": prompt, "output_tokens": 2}, ensure_ascii=False) for prompt in prompts]
    (tmp_path / "d").write_text("\n".join(lines))
    assert read_dataset(tmp_path / "d") == [Sample(prompt, 2) for prompt in prompts]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINE + "\n" + LINE[:20] + "\n" + LINE, "line 3: the line is not valid JSON"),
        (LINE + LINE.replace("3", "0"), "line 2: output_tokens must be an integer"),
        (LINE + '{"prompt": "caf\udce9"}', "line 2: the line is not UTF-8"),
        (json.dumps([RECORDS[0], {"input_ids": [1.5], "output_len": 1}]), "sample 2: input_ids must be"),
        (json.dumps([{"input_ids": [1]}]), "sample 1: a sample needs output_len"),
        (json.dumps([RECORDS[0] | {"delay": -1}]), "sample 1: delay must be"),
        ("[" * 100_000, "not valid JSON"),
        ("\n", "holds no samples"),
    ],
    ids=range(8),
)
def test_a_malformed_sample_is_named_by_its_number(tmp_path: Path, text: str, message: str) -> None:
    (tmp_path / "d").write_text(text, errors="surrogateescape")
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path / "d")


def test_a_file_over_the_limit_is_refused(tmp_path: Path) -> None:
    with (tmp_path / "d").open("wb") as file:
        file.truncate(2 * 2**30 + 1)
    with pytest.raises(InputError, match="limit of 2 GiB"):
        read_dataset(tmp_path / "d")


def test_flags_go_before_or_after_the_distribution(tmp_path: Path, capsys: pytest.CaptureFixture) -> None:
    common = ["--tokenizer", SHAPE, "--random-seed=7", "--prefix_len", "8"]
    assert main(["dataset", *common, "--output", str(tmp_path / "d"), *NORMAL.split()]) == 0
    assert main(["dataset", *NORMAL.split(), *common, "--stdout"]) == 0
    (tmp_path / "lines").write_text(capsys.readouterr().out)
    samples = read_dataset(tmp_path / "d")
    assert samples == read_dataset(tmp_path / "lines")
    assert len(samples) == 50 and len({tuple(sample.prompt[:8]) for sample in samples}) == 1
    assert min(len(sample.prompt) for sample in samples) == 9


def test_uniform_lengths_include_both_ends(tmp_path: Path) -> None:
    assert main(["dataset", "--tokenizer", SHAPE, "--output", str(tmp_path / "d"), *UNIFORM.split()]) == 0
    lengths = {(len(sample.prompt), sample.output_len) for sample in read_dataset(tmp_path / "d")}
    assert lengths == {(2, 4), (2, 5), (3, 4), (3, 5)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{UNIFORM} --input-min 9", "above --input_max"),
        (f"{UNIFORM} --input-mean 9", "does not take --input_mean"),
        ("token-norm-dist --num-requests 1", "needs --input_mean"),
        (f"{NORMAL} --input-mean 100000000", "the limit is"),
    ],
)
def test_bad_flags_leave_the_output_as_it_was(
    tmp_path: Path, capsys: pytest.CaptureFixture, flags: str, message: str
) -> None:
    (tmp_path / "d").write_text("mine")
    assert main(["dataset", "--tokenizer", SHAPE, "--output", str(tmp_path / "d"), *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "d").read_text() == "mine"
