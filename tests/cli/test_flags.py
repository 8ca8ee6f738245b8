"""From a command line or keywords to the options, with no ranks."""

import shlex

import pytest

from tests.cli.vllm_lines import LINES, words_of
from tp_engine import LLM, SamplingParams, __version__
from tp_engine.checkpoints.native.built_engine import write_engine
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import EngineOptions
from tp_engine.config.compat.vllm_names import own_options
from tp_engine.entrypoints.cli import serve
from tp_engine.entrypoints.cli.main import COMMANDS, main, parse_command
from tp_engine.entrypoints.cli.options import engine_options, given_model
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.errors import InputError
from tp_engine.frontend.models import make_options, resolve

REQUIRED = {
    "convert": "--output_dir out",
    "build": "--output_dir out",
    "generate": "--prompt x",
    "dataset": "--num_requests 1 token-norm-dist",
    "bench": "--dataset data.json",
}


def parse(line, command="serve"):
    return parse_command(command, shlex.split(line))


def options_of(line):
    return engine_options(parse(line))


@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in ("doctor", "tune")])
def test_every_command_takes_the_model_as_an_argument(command):
    for spelling in ("some/model", "--model some/model", "--log_level info some/model"):
        assert given_model(parse(f"{spelling} {REQUIRED.get(command, '')}", command)) == "some/model"


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"{__version__}\n"


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_vllms_command_lines_are_taken(model, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    args = parse_command("serve", words_of(line, model, tmp_path))
    options = engine_options(args)
    assert serve.server_settings(args, options).model_name in (str(model), "house")
    assert resolve(options, options.tp_size or 1)[1].path == model


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-tp 2 -pp 3 -dp 1 --enforce-eager", {"tp_size": 2, "pp_size": 3}),
        ("--max-model-len 32k", {"max_seq_len": 32_000}),
        (
            "--max-model-len=32K --max-num-batched-tokens 1.1k",
            {"max_seq_len": 32_768, "max_num_tokens": 1100},
        ),
        ("--max-model-len -1", {"max_seq_len": None}),
        ("--dtype half --kv-cache-dtype fp8_e4m3", {"dtype": "float16", "kv_cache_dtype": "fp8"}),
        (
            "--no-enable-prefix-caching --block-size 16",
            {"enable_kv_cache_reuse": False, "tokens_per_block": 16},
        ),
        ("--load-format dummy", {"random_weights": True}),
        (
            """--speculative-config '{"model": "small", "num_speculative_tokens": 3}'""",
            {"speculative": "draft", "draft_model": "small", "num_draft_tokens": 3},
        ),
        (
            "--speculative-config.method ngram --speculative-config.num_speculative_tokens=2",
            {"speculative": "ngram", "num_draft_tokens": 2},
        ),
        ("--speculative-config.method qwen3_next_mtp", {"speculative": "mtp"}),
        ("--speculative-config.num_speculative_tokens 1", {"speculative": "mtp", "num_draft_tokens": 1}),
        ("--rope-theta 5 --hf-overrides.a.b 1", {"hf_overrides": {"rope_theta": 5, "a": {"b": 1}}}),
        ("-dp 2", {"dp_size": 2}),
        ("--no-async-scheduling", {"overlap_steps": False}),
        ("-O0 --no-enforce-eager", {"enforce_eager": True}),
        ("-O3 -cc.mode=3 -cc.cudagraph_mode NONE -n 1", {"enforce_eager": True}),
        ("--spec-method mtp --spec-tokens 2", {"speculative": "mtp", "num_draft_tokens": 2}),
        (
            "--kv-cache-memory-bytes 2G --max-logprobs 100",
            {"kv_cache_memory_bytes": 2**31, "max_logprobs": 100},
        ),
        ("--hf-token --tokenizer-revision v1", {"hf_token": None, "tokenizer_revision": "v1"}),
        (
            "--structured-outputs-config.backend xgrammar --structured-outputs-config.reasoning_parser qwen3",
            {"reasoning_parser": "qwen3"},
        ),
        ("--data-parallel-size 3", {"dp_size": 3}),
    ],
)
def test_vllms_flags_set_our_options(flags, expected):
    options = options_of(f"m {flags}")
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--quantization bitsandbytes", "must be one of"),
        ("--kv-cache-dtype fp8_e5m2", "must be one of"),
        ("--load-format tensorizer", "safetensors"),
        ("--runner draft", "files say what it is for"),
        ("--speculative-config.method eagle", "'eagle' is not supported"),
        ("--speculative-config.method ngram --speculative none", "disagree"),
        ("--hf-overrides [1]", "must be a JSON object"),
        ("--max-model-len many", "must be an integer"),
        ("--model other", "Two models"),
        ("--response-role user", "always assistant"),
        ("--structured-outputs-config.disable_any_whitespace true", "white space"),
        ("--tensor-paralel-size 2", "Did you mean --tensor-parallel-size?"),
        ("--max_seq_lne=2", "Did you mean --max_seq_len?"),
        ("--zzz", "unrecognized flag --zzz. See"),
    ],
)
def test_what_the_engine_cannot_do_is_refused_with_the_reason(refusal, flags, reason):
    assert reason in refusal("serve", "m", *flags.split())


def test_a_mistyped_name_gets_a_suggestion(refusal):
    assert "Did you mean serve?" in refusal("sevre", "m")
    assert "Did you mean --prompt?" in refusal("generate", "m", "--promt", "Hi")
    with pytest.raises(InputError, match="Did you mean max_model_len"):
        LLM("m", max_model_length=2)
    with pytest.raises(TypeError, match="Did you mean temperature"):
        SamplingParams(temprature=0)


def test_serves_help_opens_with_an_example_and_the_main_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["serve", "--help"])
    opening, rest = capsys.readouterr().out.split("\noptions:")
    assert all(text in opening for text in ("tp-engine serve Hugging", "--tp_size N", "--port", "--api_key"))
    assert "--hostfile" in rest and "--port" not in rest


def test_python_takes_the_same_names():
    given = {"max_model_len": "2k", "dtype": "half", "trust_remote_code": True, "block_size": 16}
    assert own_options(given) == {"max_seq_len": 2000, "dtype": "float16", "tokens_per_block": 16}
    with pytest.raises(InputError, match="files say what it is for"):
        LLM("m", runner="draft")
    with pytest.raises(InputError, match="no option beam_width"):
        LLM("m", beam_width=2)


def test_server_flags_reach_the_settings(monkeypatch):
    args = parse(
        """m --served-model-name a b --api-key 1 2 --api-key 3 --allowed-origins '["x", "y"]' """
        "--disable-uvicorn-access-log --default-chat-template-kwargs.enable_thinking false --root-path /llm"
    )
    assert serve.server_settings(args, engine_options(args)) == ServerSettings(
        served_model_name=["a", "b"],
        allowed_origins=["x", "y"],
        access_log=False,
        default_chat_template_kwargs={"enable_thinking": False},
        root_path="/llm",
    )
    monkeypatch.delenv("TP_ENGINE_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert serve.api_keys(args) == ["1", "2", "3"]
    assert serve.api_keys(parse("m")) == ["theirs"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_what_the_command_line_does_not(tmp_path, encoding):
    lines = [
        "model: from/file",
        "tensor-parallel-size: 4",
        "max_seq_len: 100  # A comment.",
        "enable-prefix-caching: no",
        "disable-uvicorn-access-log: true",
        "quantization: null",
        "api-key: [0123, 1.10]",
        "served-model-name: [a, b]",
        "hf-overrides: {rms_norm_eps: 0.5}",
    ]
    (tmp_path / "c.yaml").write_text("\n".join(lines), encoding, newline="\r\n")
    assert options_of(f"--config {tmp_path}/c.yaml").model == "from/file"
    args = parse(f"typed/model -tp 2 --served-model-name c --config {tmp_path}/c.yaml")
    assert engine_options(args) == EngineOptions(
        model="typed/model",
        tp_size=2,
        max_seq_len=100,
        enable_kv_cache_reuse=False,
        hf_overrides={"rms_norm_eps": 0.5},
    )
    assert (args.api_key, args.served_model_name, args.access_log) == (["0123", "1.10"], ["c"], False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temprature: 1", "no option 'temprature'"),
        ("port: [1, 2]", "one value"),
        ("- port", "option: value"),
        ("port: [", "not valid YAML"),
        ("port: !!python/name:os.getpid", "not valid YAML"),
        ("port: 1\nport: 2", "port twice"),
        ("api-key:", "api-key has no value"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, refusal, text, message):
    (tmp_path / "c.yaml").write_text(text)
    error = refusal("serve", "m", "--config", tmp_path / "c.yaml")
    assert message in error
    assert "c.yaml" in error


@pytest.fixture(scope="module")
def engine(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    spec = resolve_model(str(model), dtype="bfloat16", quantization="int8", random_weights=True)
    recorded = {"enable_kv_cache_reuse": False, "kv_cache_dtype": "fp8", "kv_host_cache_bytes": 9}
    recorded |= {"max_seq_len": 64, "speculative": "draft", "draft_model": str(model), "num_draft_tokens": 2}
    write_engine(spec, folder, recorded)
    return folder


def test_an_option_given_at_its_default_wins_over_a_built_engines(engine):
    as_built, spec, draft = resolve(options_of(str(engine)), 1)
    assert (as_built.enable_kv_cache_reuse, as_built.kv_cache_dtype) == (False, "fp8")
    assert (spec.precision.dtype, spec.precision.quantization, spec.kind) == ("bfloat16", "int8", "random")
    assert draft is not None

    flags = "--enable_kv_cache_reuse --kv_cache_dtype auto --kv_host_cache_bytes 0 --max_model_len -1"
    flags += " --dtype auto --quantization none --no_random_weights --speculative none"
    options, spec, draft = resolve(options_of(f"{engine} {flags}"), 1)
    assert options == EngineOptions(model=str(engine), speculative="none")
    assert (spec.precision.dtype, spec.precision.quantization, spec.kind) == ("float32", None, "published")
    assert draft is None
    assert options_of(f"{engine} --quantization q4f16_1").dtype == "float16"


@pytest.mark.parametrize(
    ("given", "method"),
    [({}, "none"), ({"speculative": "ngram"}, "ngram"), ({"draft_model": "small"}, "draft")],
)
def test_a_commands_default_gives_way_to_what_is_asked(engine, given, method):
    defaults = {"speculative": "none"}
    assert make_options({"model": "m", **given}, defaults).speculative == method
    assert make_options({"model": engine}, defaults).speculative == "draft"
