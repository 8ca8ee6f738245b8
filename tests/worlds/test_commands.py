"""The commands as a user runs them, and what they leave behind when they are killed."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.worlds.processes import is_gone, ranks_of, wait_until
from tp_engine.launch import mpirun

PROGRAM = [str(Path(sys.executable).with_name("tp-engine"))]
MPIRUN = [mpirun.find_mpirun(), "--allow-run-as-root", "--oversubscribe", "-n", "2"]


def run(*words, launcher=()):
    return subprocess.run(
        [*launcher, *PROGRAM, *map(str, words)], capture_output=True, text=True, timeout=300
    )


def start(*words, launcher=()):
    return psutil.Popen([*launcher, *PROGRAM, *map(str, words)], stderr=subprocess.PIPE, text=True)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def long_job(tiny, tmp_path):
    """The first request is the longest, so the others finish out of turn."""
    lines = [
        {"id": f"r{i}", "input_ids": [3 + i, 9], "max_new_tokens": 3 if i % 4 else 500} for i in range(40)
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    flags = ["--ignore_eos", "--temperature", "1", "--seed", "1", "--max_batch_size", "2", "--device", "cpu"]
    flags += ["--speculative", "none"]  # How much is drafted, and so each step's number, follows the clock.
    output = tmp_path / "out.jsonl"
    return ["generate", "--model", tiny, "--input", tmp_path / "in.jsonl", "--output", output, *flags], output


def test_a_bad_line_fails_alone_in_a_file_from_windows(tiny, tmp_path):
    lines = [
        '{"id": "a", "prompt": "caf\u00e9", "logprobs": true}',
        "",
        '{"prompt": "cut off',
        '{"input_ids": [1, 999]}',
        '{"prompt": "x", "temperature": NaN}',
        '{"prompt": ""}',
        '{"prompt": "x", "stop": "\\ud800"}',
        '{"prompt": "x", "max_new_tokens": 9999, "min_tokens": 9999}',
        '{"prompt": "x", "top_p": 7}',
        '{"messages": [{"role": "user", "content": "hi"}], "stop": "zzz", "tools": [{"type": "web_search"}]}',
        '{"id": 7, "prompt": "caf\u00e9", "logprobs": true}',
    ]
    folder = tmp_path / "r\u00e9sultats 1"
    folder.mkdir()
    (folder / "in.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    files = [
        "--input",
        folder / "in.jsonl",
        "--output",
        folder / "out.jsonl",
        "--stats",
        folder / "stats.json",
        "--profiler_dir",
        tmp_path / "traces",
    ]
    done = run(
        "generate",
        "--model",
        tiny,
        *files,
        "--max-new-tokens",
        5,
        "-ignore_eos",
        "--temperature=0",
        launcher=MPIRUN,
    )
    assert done.returncode == 1, done.stderr
    first, *bad, chat, last = results = read(folder / "out.jsonl")
    assert [result["index"] for result in results] == list(range(10))
    causes = [
        "line 3: the line is not valid JSON",
        "999",
        "temperature",
        "empty",
        "Unicode",
        "max_seq_len",
        "top_p",
    ]
    assert all(cause in result["error"] for cause, result in zip(causes, bad, strict=True))
    assert (first["id"], last["id"], chat["finish_reason"], len(first["logprobs"])) == ("a", 7, "length", 5)
    assert first["output_ids"] == last["output_ids"]
    assert chat["ignored_fields"] == ["tools[].web_search"]
    assert json.loads((folder / "stats.json").read_text())["tp_size"] == 2
    assert sorted(path.name for path in folder.iterdir()) == ["in.jsonl", "out.jsonl", "stats.json"]
    assert ['"layer 1"' in trace.read_text() for trace in (tmp_path / "traces").iterdir()] == [True, True]


def test_a_killed_front_leaves_no_rank_and_resume_completes_its_file(long_job):
    command, output = long_job
    assert run(*command).returncode == 0
    whole = read(output)
    output.unlink()
    front = start(*command, "--tp_size", 2, "--inject_fault", "kind=hang,rank=1,step=300")
    early = output.with_name("out.jsonl.early")
    wait_until(lambda: early.exists() and early.read_text().count("\n") == 3)
    family = front.children(recursive=True)
    front.kill()
    wait_until(lambda: all(map(is_gone, family)))
    with output.open("a") as file:
        file.write('{"index": 0, "id')

    assert run(*command, "--resume", "--stats", stats := output.with_name("stats.json")).returncode == 0
    assert read(output) == whole
    assert json.loads(stats.read_text())["output_tokens"] == 10 * 500 + 27 * 3
    assert not early.exists()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_loading_leaves_no_process(long_job, ending):
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # The command inherits it.
    try:
        front = start(*long_job[0], "--tp_size", 2)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    wait_until(lambda: len(ranks_of(front)) == 2)
    family = [front, *front.children(recursive=True)]
    front.send_signal(ending)
    wait_until(lambda: all(map(is_gone, family)))
    assert "Traceback" not in front.communicate()[1]


def test_a_killed_front_leaves_no_process_though_mpirun_and_every_rank_are_stopped(long_job):
    front = start(*long_job[0], "--tp_size", 2)
    wait_until(lambda: len(ranks_of(front)) == 2)
    family = front.children(recursive=True)
    for rank in ranks_of(front).values():  # A rank ties itself to mpirun before it loads MPI.
        wait_until(lambda rank=rank: any("libmpi" in mapping.path for mapping in rank.memory_maps()))
    for process in family:
        process.suspend()
    front.kill()
    wait_until(lambda: all(map(is_gone, family)))


def test_under_the_users_mpirun_a_lost_rank_ends_the_job_and_is_named(long_job):
    done = run(*long_job[0], "--inject_fault", "kind=kill,rank=1,step=20", launcher=MPIRUN)
    assert done.returncode != 0
    assert "rank 1" in done.stderr


def test_another_mpis_launcher_is_detected(tiny):
    done = run("generate", "--model", tiny, "--prompt", "x", launcher=["env", "PMI_RANK=0", "PMI_SIZE=2"])
    assert done.returncode == 2
    assert "does not belong" in done.stderr


def test_one_ranks_damaged_shard_ends_them_all_with_one_message(tiny, tmp_path):
    assert (
        run("convert", "--model_dir", tiny, "--output_dir", tmp_path / "ckpt", "--tp_size", 2).returncode == 0
    )
    shard = tmp_path / "ckpt" / "rank1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-64] + b"damaged!" * 8)
    done = run("generate", "--model", tmp_path / "ckpt", "--prompt", "x")
    assert (done.returncode, done.stderr.count("rank1.safetensors"), "Traceback" in done.stderr) == (
        2,
        1,
        False,
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tp_size 7", "6 query heads"),
        ("--tokens_per_block 3", "power of two"),
        ("--inject_fault kind=error", "step=N"),
        ("--inject_fault kind=error,rank=3,step=1", "rank below 1"),
        ("--top_p 2", "top_p"),
        ("--stats /no/such/folder/stats.json", "Cannot write"),
        ("--hostfile /no/such/hosts", "hostfile"),
        ("--model /no/such/model", "/no/such/model"),
        ("--beam_width 2", "unrecognized"),
    ],
)
def test_bad_input_gets_one_message(tiny, flags, cause):
    done = run("generate", "--model", tiny, "--prompt", "x", *flags.split())
    assert (done.returncode, done.stderr.count("\n"), done.stdout) == (2, 1, ""), done.stderr
    assert cause in done.stderr


@pytest.mark.parametrize("flags", ["--context_fmha disable", "--max_beam_width 4"])
def test_build_refuses_what_the_engine_cannot_do(tiny, tmp_path, flags):
    done = run("build", "--checkpoint_dir", tiny, "--output_dir", tmp_path / "engine", *flags.split())
    assert (done.returncode, flags.split()[0] in done.stderr, (tmp_path / "engine").exists()) == (
        2,
        True,
        False,
    )


@pytest.mark.slow
def test_doctor_checks_the_collectives_and_the_kernels():
    done = run("doctor", "--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(word in done.stdout for word in ("2 ranks", "all-reduce", "attention", "All checks passed"))
