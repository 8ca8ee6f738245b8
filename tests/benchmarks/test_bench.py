import csv
import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tp_engine.benchmarks.bench.datasets import Sample
from tp_engine.benchmarks.bench.harness import Done, Trial, drive
from tp_engine.benchmarks.bench.report import summarize
from tp_engine.entrypoints.cli.main import main
from tp_engine.errors import InputError

REFUSED, CUT_OFF, BROKEN = 201, 202, 203  # Last tokens for which the server below misbehaves.


def figures(output: str) -> dict[str, str]:
    return dict(line.removeprefix("[BENCHMARK] ").rsplit(" ", 1) for line in output.splitlines())


def dataset(folder: Path, *prompts: list[int]) -> str:
    (folder / "d.json").write_text(json.dumps([{"input_ids": ids, "output_len": 6} for ids in prompts]))
    return str(folder / "d.json")


def test_under_mpirun_a_bad_sample_fails_alone_and_warm_up_caches_nothing(tmp_path: Path) -> None:
    config = json.loads(Path("benchmarks/model_shapes/llama-3.2-1b/config.json").read_text())
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes | {"bos_token_id": 1, "eos_token_id": 2}))
    samples = dataset(tmp_path, list(range(100)), [9] * 100, [5] * 200, [999])
    programs = Path(sys.executable).parent
    command = (
        f"{programs}/mpirun --allow-run-as-root --oversubscribe -n 2 {programs}/tp-engine bench "
        f"--engine_dir {tmp_path} --dataset {samples} --random_weights --max_seq_len 128 --type IFB "
        "--kv_cache_free_gpu_mem_fraction 0.85 --enable_kv_cache_reuse -enable_chunked_context "
        "--max_tokens_in_paged_kvcache 1024 --tokens_per_block 16 --speculative ngram --log_iteration_data "
        f"--inject_fault kind=error,rank=1,step=2 --output_csv {tmp_path}/out.csv"
    )
    done = subprocess.run(command.split(), capture_output=True, text=True, timeout=600)
    report = figures(done.stdout)
    assert done.returncode == 1, done.stderr
    expected = {"num_samples": "2", "num_error_samples": "2", "num_cached_tokens": "0", "random_weights": "1"}
    assert report.items() >= (expected | {"num_failed_steps": "1", "num_recovered_steps": "1"}).items()
    assert int(report["num_steps"]) <= 8
    assert float(report["avg_acceptance_rate(tokens/decoding steps)"]) >= 1
    assert "sample 3 failed" in done.stderr and "Stats(steps=" in done.stderr
    assert list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines())) == [report]


@pytest.mark.parametrize(("flags", "method"), [("", "none"), ("--speculative ngram", "ngram")])
def test_bench_speculates_only_if_asked(tmp_path: Path, monkeypatch, capsys, flags: str, method: str) -> None:
    def refuse_to_start(options):
        raise InputError(f"speculative is {options.speculative}")

    monkeypatch.setattr("tp_engine.entrypoints.cli.bench.LLM", refuse_to_start)
    main(["bench", "--model", "some/model", "--dataset", dataset(tmp_path, [1]), *flags.split()])
    assert f"speculative is {method}" in capsys.readouterr().err


def test_a_failed_request_adds_time_and_no_throughput() -> None:
    trials = [Trial(Sample([1], 3), sent=0, first_token=0.5, ended=end, tokens=3) for end in range(1, 11)]
    report = summarize([*trials, Trial(Sample([1], 99), 0, 0.1, ended=20, tokens=50, error="lost")], {})
    assert list(report.values())[:5] == [10, 1, 20_000, 0.5, 1.5]
    assert [report[f"p{p}_sequence_latency(ms)"] for p in (99, 90, 50)] == [10_000, 9_000, 5_000]
    assert (report["min_time_to_first_token(ms)"], report["min_inter_token_latency(ms)"]) == (500, 250)


class Instant:
    """A target that answers at once."""

    def __init__(self) -> None:
        self.batches: list[int] = []

    def send(self, trials: list[Trial], done: Done) -> None:
        self.batches.append(len(trials))
        for trial in trials:
            done(trial.end(1))


def test_concurrency_bounds_the_open_requests() -> None:
    drive(target := Instant(), [Sample([1], 1)] * 6, concurrency=3)
    assert target.batches == [3, 1, 1, 1]


def test_a_delay_holds_back_the_next_sample() -> None:
    first, second = drive(Instant(), [Sample([1], 1, delay=0.05), Sample([1], 1, delay=1000)])
    assert second.ended - first.sent >= 0.05


class Completions(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.reply(200 if self.headers["Authorization"] == "Bearer key" else 401, '{"data": [{"id": "m"}]}')

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        last, usage = body["prompt"][-1], {"usage": {"completion_tokens": body["max_tokens"]}}
        token = {"choices": [{"text": "a", "finish_reason": None}]}
        ending = {CUT_OFF: [], BROKEN: [{"error": {"message": "lost"}}, usage]}.get(last, [usage])
        stream = "".join(f"data: {json.dumps(event)}\n\n" for event in [token, token, *ending])
        self.reply(400 if last == REFUSED else 200, stream if body.get("stream") else json.dumps(usage))

    def reply(self, status: int, text: str) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: object) -> None:
        """The command's own messages are the only ones on standard error."""


@pytest.fixture
def server() -> Iterator[ThreadingHTTPServer]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.bodies, server.flags = [], ["bench", "--url", f"http://127.0.0.1:{server.server_port}/v1"]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_server_is_credited_only_with_whole_replies(server, tmp_path: Path, capsys) -> None:
    samples = dataset(tmp_path, [0, 0], [1, REFUSED], [1, CUT_OFF], [1, BROKEN], [1, 1])
    assert main([*server.flags, "--api_key", "key", "--dataset", samples, "--eos_id", "2"]) == 1
    report = figures(capsys.readouterr().out)
    assert (report["num_samples"], report["num_error_samples"]) == ("2", "3")
    assert "p50_inter_token_latency(ms)" in report
    assert [body["prompt"][0] for body in server.bodies[:2]] == [2, 2]  # Warm-up shares no prefix.
    assert all((b["model"], b["temperature"], b["stop_token_ids"]) == ("m", 0, [2]) for b in server.bodies)


def test_without_streaming_there_is_no_time_to_first_token(server, tmp_path: Path, capsys) -> None:
    flags = [
        "--streaming",
        "false",
        "--request_rate",
        "1000",
        "--enable_exp_delays",
        "--max_num_samples",
        "2",
    ]
    assert (
        main([*server.flags, "--api_key", "key", "--dataset", dataset(tmp_path, [1], [2], [3]), *flags]) == 0
    )
    report = figures(capsys.readouterr().out)
    assert report["num_samples"] == "2" and "avg_time_to_first_token(ms)" not in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--beam_width 4", "--beam_width must be 1"),
        ("--type V1", "--type V1"),
        ("--request_rate 1 --concurrency 2", "not both"),
        ("--enable_exp_delays", "needs --request_rate"),
        ("--tp_size 2", "--tp_size cannot reach the server"),
        ("--output_csv DATASET", "which this command reads"),
        ("--api_key wrong", "HTTP 401"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(
    server, tmp_path: Path, capsys, flags: str, message: str
) -> None:
    samples = dataset(tmp_path, [1])
    assert main([*server.flags, "--dataset", samples, *flags.replace("DATASET", samples).split()]) == 2
    assert message in capsys.readouterr().err and not server.bodies
