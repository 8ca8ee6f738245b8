import itertools
import json
import sys
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.tiny import FAMILIES, tiny_model
from tp_engine.benchmarks import leader
from tp_engine.benchmarks.compare import gpu_suite, quality, race
from tp_engine.benchmarks.compare.chart import to_svg
from tp_engine.benchmarks.compare.machine import Machine, measure
from tp_engine.benchmarks.compare.peers.gguf_file import write_gguf
from tp_engine.benchmarks.compare.peers.llama_cpp import IK_LLAMA_CPP, LLAMA_CPP, GgufFiles, LlamaCpp
from tp_engine.benchmarks.compare.peers.model_files import ModelFiles
from tp_engine.benchmarks.compare.peers.openvino import OpenVino
from tp_engine.benchmarks.compare.peers.process import Process
from tp_engine.benchmarks.compare.peers_suite import Peers
from tp_engine.benchmarks.compare.results import OURS, Results
from tp_engine.benchmarks.compare.workloads import Prompts, Workload
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import EngineOptions
from tp_engine.entrypoints.cli.main import main
from tp_engine.errors import EngineError, InputError
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device

SHAPE = "benchmarks/model_shapes/llama-3.1-8b"
STREAM = Workload("single", 1, 16, 100)


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def experts(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tiny_model(tmp_path_factory.mktemp("experts"), **FAMILIES["granitemoe"])


@dataclass
class Scripted:
    """A contender whose times are given. None is a failure."""

    label: str
    times: list[float | None]
    turns: list[tuple[str, Prompts]]
    used: itertools.count = field(default_factory=lambda: itertools.count(0, 0))

    def skips(self, workload: Workload) -> bool:
        return False

    def seconds(self, workload: Workload, prompts: Prompts, decoys: Prompts) -> float:
        self.turns.append((self.label, prompts))
        if (seconds := self.times.pop(0)) is None:
            raise EngineError("<b>broke</b> | badly")
        return seconds

    def cpu_seconds(self) -> float:
        return next(self.used)

    def remarks(self) -> list[str]:
        return []

    def close(self) -> None:
        self.times.clear()


def run_race(contenders: list, runs: int, title: str = "") -> Results:
    track = race.Track(Results(title), "cuda", runs, Machine("H100", 3e12, 8e14))
    track.race(contenders, [STREAM], resolve_model(SHAPE, config_only=True), EngineOptions(model=SHAPE))
    return track.results


def test_engines_alternate_on_equal_prompts_and_one_failure_stops_no_other() -> None:
    turns: list[tuple[str, Prompts]] = []
    scripts = {OURS: [1, 9, 0.5], "peer": [2, 2, 2], "bad": [None]}
    results = run_race([Scripted(*script, turns) for script in scripts.items()], 3, "<script>&\0")
    assert [label for label, _ in turns] == [OURS, "peer", "bad", "peer", OURS, OURS, "peer"]
    assert [len(list(same)) for _, same in itertools.groupby(turns, lambda turn: turn[1])] == [3, 2, 2]
    assert "| 100 | 50 (2.00x) | failed | 2.00x | 200 | 50% |" in results.to_markdown()
    assert r"\<b>broke\</b> \| badly" in results.to_markdown()
    texts = [element.text for element in ElementTree.fromstring(to_svg(results))]
    assert {"<script>& ", "failed", "200"} <= set(texts)


def test_a_peer_that_spins_while_idle_is_reported(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(race, "IDLE_WINDOW", 0.001)
    quiet, busy = (
        Scripted(OURS, [1], [], itertools.count(1, 0)),
        Scripted("busy", [1], [], itertools.count(1)),
    )
    (note,) = run_race([quiet, busy], 1).notes
    assert note.startswith("busy used the CPU while idle")


def test_each_workload_is_judged_by_the_rates_measured_next_to_it() -> None:
    # The machine doubles its speed during the second workload, and so does the engine.
    speeds = iter([1, 1, 1, 2])

    def read() -> Machine:
        speed = next(speeds)
        return Machine("CPU", speed * 3e12, speed * 8e14, {"float32": speed * 3e12})

    gauge = SimpleNamespace(read=read)
    track = race.Track(Results(""), "cpu", 1, Machine("CPU", 1e9, 1e9, {"float32": 1e9}), gauge)
    workloads = [STREAM, replace(STREAM, name="later")]
    spec = resolve_model(SHAPE, config_only=True)
    track.race([Scripted(OURS, [1, 0.5], [])], workloads, spec, EngineOptions(model=SHAPE))
    flops = 2 * (6.98e9 * 115 + 0.525e9 * 100)
    for row in track.results.rows.values():
        assert row.share_of_limit == pytest.approx(0.5, rel=0.01)
        assert row.against_float32 == pytest.approx(flops / 3e12, rel=0.01)


@pytest.mark.parametrize("weights", ["bfloat16", "int4"])
def test_the_machine_is_measured_with_the_engines_kernels(weights: str) -> None:
    threads = torch.get_num_threads()
    machine = measure("cpu", tiny=True, weights=weights)
    torch.set_num_threads(threads)
    assert min(machine.bandwidth, machine.matmul_rate, machine.other_rates["float32"]) > 0


def test_a_workload_takes_other_sizes() -> None:
    assert STREAM.resized("8x96/32") == Workload("single", 8, 96, 32)
    assert STREAM.resized("8x512+16/1") == Workload("single", 8, 16, 1, prefix_len=512)


def test_the_limit_counts_a_common_prefix_once() -> None:
    spec, layers, head = resolve_model(SHAPE, config_only=True), 6.98e9, 0.525e9
    shared = Workload("shared", 32, 16, 64, prefix_len=1024)
    flops = 2 * (layers * (1024 + 32 * (16 + 63)) + head * 32 * 64)
    assert shared.limit(spec, "bfloat16", 1e18, 1e12) == pytest.approx(32 * 64 * 1e12 / flops, rel=0.05)


def test_only_fp8_matrices_and_an_fp8_cache_are_held_to_the_fp8_rate() -> None:
    """The block-fp8 file has its head in bfloat16. An expert multiplies only the tokens that choose it."""
    spec = resolve_model("benchmarks/model_shapes/qwen3-30b-a3b-fp8", config_only=True)
    prompt = Workload("prompt", 1, 1000, 1, kind="total")
    in_fp8 = 2 * 1000 * 48 * 2048 * (2 * 4096 + 2 * 512 + 8 * 3 * 768)
    in_16_bits = 2 * 2048 * (151936 + 1000 * 48 * 128)  # The head and the routers.
    attention = 4 * 48 * 4096 * 1000 * 1001 / 2
    for kv_dtype, attention_rate in (("bfloat16", 1e12), ("fp8", 2e12)):
        seconds = in_fp8 / 2e12 + in_16_bits / 1e12 + attention / attention_rate
        assert prompt.limit(spec, kv_dtype, 1e18, 1e12, 2e12) == pytest.approx(1001 / seconds, rel=1e-3)


def test_a_turn_reads_the_weights_and_its_cached_context_once() -> None:
    read = 2 * (6.98e9 + 0.525e9) + 32800 * 131072
    limit = gpu_suite.TURN.limit(resolve_model(SHAPE, config_only=True), "bfloat16", 3e12, 8e14)
    assert limit == pytest.approx(1e3 * read / 3e12, rel=0.01)


@pytest.mark.parametrize("race", [*gpu_suite.HEADLINES, gpu_suite.OTHERS[0]], ids=str)
def test_an_h100_holds_each_headline_rows_whole_batch(race: gpu_suite.Race) -> None:
    options = EngineOptions(model=str(gpu_suite.SHAPES / race.model), **race.options)
    spec = resolve_model(options.model, quantization=race.quantization, random_weights=True)
    plan = plan_memory(spec, None, options, [Device("cuda", 80 * 2**30, 78 * 2**30)])
    assert plan.fits and not plan.offload
    for workload in race.targets:
        tokens = workload.prefix_len + workload.input_len + workload.output_len
        assert workload.sequences * tokens <= plan.kv_tokens


@pytest.mark.parametrize(
    ("program", "message"),
    [("exec sleep 60", "out of time"), ("echo 'Error: no vllm' >&2", "Error: no vllm")],
)
def test_a_peer_that_hangs_or_dies_fails_with_the_cause(tmp_path: Path, program: str, message: str) -> None:
    python = script(tmp_path / "python", program)
    allowed = 0.2 if "sleep" in program else 60
    peer = Process("peer", "vllm", {}, str(python), deadline=time.monotonic() + allowed)
    with pytest.raises(EngineError, match=message):
        peer.seconds(STREAM, [[1]], [[2]])


def script(path: Path, text: str) -> Path:
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def bench_row(seconds: float) -> str:
    return f"echo '|    16 |  99 |  1 | 115 | 0.250 | 64.00 | {seconds - 0.25} | nan | {seconds} | 76.67 |'"


def test_llama_cpp_gets_every_weight_and_keeps_its_best_setting(model: Path, tmp_path: Path) -> None:
    cases = f'*BF16*"-npl 1 -fa off") {bench_row(1.5)};; *) {bench_row(3.0)};;'
    script(tmp_path / "llama-batched-bench", f'cp "$2" {tmp_path}\ncase "$*" in {cases} esac')
    with closing(ModelFiles(resolve_model(str(model)))) as files:
        peer = LlamaCpp(LLAMA_CPP, tmp_path, GgufFiles(files, tmp_path / "none"), threads=1)
        assert peer.seconds(STREAM, [], []) == 1.5
        assert peer.seconds(replace(STREAM, kind="decode"), [], []) == 1.25
    assert "BF16 with -fa off" in peer.remarks()[0]
    shapes = {tensor.name: tensor.shape.tolist() for tensor in gguf.GGUFReader(tmp_path / "F16.gguf").tensors}
    assert len(shapes) == 3 + 2 * 9 and shapes["blk.1.attn_k.weight"] == [96, 32]


def test_ik_llama_cpp_has_equal_bits_and_no_flash_attention_on_a_batch(model: Path, tmp_path: Path) -> None:
    quantizer = script(tmp_path / "llama-quantize", 'shift 7; echo "$3" > "$2"')
    script(tmp_path / "llama-batched-bench", f'echo $(cat "$2") "$*" >> {tmp_path}/calls; {bench_row(1)}')
    with closing(ModelFiles(resolve_model(str(model), quantization="int4"))) as files:
        peer = LlamaCpp(IK_LLAMA_CPP, tmp_path, GgufFiles(files, quantizer), threads=1)
        assert peer.seconds(Workload("shared", 4, 16, 8, prefix_len=64), [], []) == 1
    (call,) = (tmp_path / "calls").read_text().splitlines()
    assert call.startswith("Q4_0 ") and call.endswith("-npp 64 -ntg 7 -npl 4 -fa off -rtr -pps")


def test_a_gguf_model_is_raced_on_that_very_file(model: Path, tmp_path: Path) -> None:
    file = tmp_path / "model.gguf"
    write_gguf(resolve_model(str(model)), file, "F16")
    for program in ("llama-batched-bench", "llama-quantize"):
        script(tmp_path / program, f'echo "$2" > {tmp_path}/read; {bench_row(1)}')
    spec = resolve_model(str(file))
    assert Peers(None, llama_cpp=tmp_path, openvino_python=tmp_path).chosen(spec) == ["llama.cpp"]
    with pytest.raises(InputError, match="only beside llama"):
        Peers(["transformers"]).chosen(spec)
    with closing(ModelFiles(spec)) as files:
        assert files.bits == 16
        assert (
            LlamaCpp(LLAMA_CPP, tmp_path, GgufFiles(files, tmp_path), threads=1).seconds(STREAM, [], []) == 1
        )
    assert (tmp_path / "read").read_text().strip() == str(file)


def test_a_failed_export_is_reported_and_leaves_no_model(model: Path, tmp_path: Path) -> None:
    python = script(tmp_path / "python", 'mkdir "$4"; [ $5 = fp16 ] || { echo "Error: no nncf"; exit 1; }')
    files = ModelFiles(resolve_model(str(model), quantization="int8"), tmp_path / "kept")
    with closing(files), pytest.raises(EngineError, match="no nncf"):
        OpenVino(python, files, threads=1).seconds(STREAM, [[1]], [[2]])
    assert [path.name for path in tmp_path.glob("kept/*/*")] == ["openvino-fp16"]


def test_experts_are_written_as_stacks_and_the_file_is_kept_for_that_model(
    experts: Path, tmp_path: Path
) -> None:
    def model_file(**settings) -> Path:
        with closing(ModelFiles(resolve_model(str(experts), **settings), tmp_path)) as files:
            return GgufFiles(files, tmp_path / "none").path("F16")

    path = model_file()
    file = gguf.GGUFReader(path)
    assert file.fields["general.architecture"].contents() == "granitemoe"
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in file.tensors}
    layer = AutoModelForCausalLM.from_pretrained(experts).model.layers[1]
    stacks = [parameter.half() for parameter in layer.parameters() if parameter.dim() == 3]
    gate_up = torch.cat([tensors[f"blk.1.ffn_{name}_exps.weight"] for name in ("gate", "up")], dim=1)
    assert [stack.tolist() for stack in stacks] == [
        gate_up.tolist(),
        tensors["blk.1.ffn_down_exps.weight"].tolist(),
    ]
    written_at = path.stat().st_mtime_ns
    assert model_file().stat().st_mtime_ns == written_at
    assert model_file(random_weights=True) != path


def test_one_streams_limit_counts_only_the_experts_that_it_reads(experts: Path) -> None:
    reference = AutoModelForCausalLM.from_pretrained(experts)
    share = reference.config.num_experts_per_tok / reference.config.num_local_experts
    read = sum(4 * each.numel() * (share if each.dim() == 3 else 1) for each in reference.parameters())
    if not reference.config.tie_word_embeddings:
        read -= 4 * reference.get_input_embeddings().weight.numel()
    limit = Workload("single", 1, 1, 8).limit(resolve_model(str(experts)), "float32", 1e9, 1e18)
    assert limit == pytest.approx(1e9 / read, rel=0.01)


def test_q4_0_rounds_as_llama_cpp_does() -> None:
    weights, kind = (
        torch.randn(64, 128, generator=torch.Generator().manual_seed(0)),
        gguf.GGMLQuantizationType.Q4_0,
    )
    weights[0] = 0
    expected = gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind)
    assert quality.round_as_q4_0(weights).tolist() == expected.tolist()


def test_the_leader_benchmark_drives_the_real_step_loop(model: Path) -> None:
    assert min(leader.measure(str(model), context=4, queued=3)) > 0


def test_the_quality_suite_scores_the_engines_own_logits(experts: Path, tmp_path: Path) -> None:
    flags = f"--suite quality --tiny --runs 1 --formats int4 Q4_0 --model {experts} --output_dir {tmp_path}"
    assert main(["compare", *flags.split(), "--max_tokens_in_paged_kvcache", "1024"]) == 0
    rows = json.loads((tmp_path / "quality.json").read_text())["rows"]
    size, divergence, speed = (row["medians"] for row in rows)
    assert size["int4"] > size["Q4_0"]
    assert speed.keys() == {"int4"}
    assert 0.1 * divergence["Q4_0"] < divergence["int4"] < divergence["Q4_0"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--suite gpu --device cpu", "needs a GPU"),
        ("--suite gpu --tiny --model MODEL", "does not take --model"),
        ("MODEL --hf_overrides.rms_norm_eps 0.1", "Peers read config.json as it is"),
        ("--model MODEL --peers vllm", "needs --vllm_python"),
        ("--model MODEL --llama_cpp MODEL", "a folder with llama-batched-bench"),
        ("--model MODEL --peers ik_llama.cpp", "needs --ik_llama_cpp"),
        ("--model MODEL --peers openvino", "needs --openvino_python"),
        ("--model MODEL --workloads bach", "Choose from single"),
        ("--model MODEL --workloads batch=0x4/4", "Write SEQUENCESxINPUT/OUTPUT"),
        (f"--model MODEL --output_dir {sys.executable}", "Choose another --output_dir"),
    ],
    ids=range(10),
)
def test_bad_flags_are_refused_before_anything_runs(model: Path, capsys, flags: str, message: str) -> None:
    assert main(["compare", *flags.replace("MODEL", str(model)).split()]) == 2
    assert message in capsys.readouterr().err
