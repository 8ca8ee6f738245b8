"""Pooling models against transformers, from the texts to the results, on one rank in this process."""

import numpy as np
import pytest
import torch

from tests.pooling.models import TEXTS, add_dense, modules, reference, tiny_pooling_model, unit, write_files
from tp_engine import InputError, PoolingParams
from tp_engine.checkpoints.sources import open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.shard import Shard
from tp_engine.frontend.input_processor import InputProcessor, TooLong
from tp_engine.frontend.models import resolve
from tp_engine.frontend.pooling.processor import PoolingProcessor, PoolingRequest
from tp_engine.frontend.pooling.texts import QWEN_AFTER, QWEN_BEFORE, QWEN_TASK
from tp_engine.frontend.text import load_tokenizer
from tp_engine.kernels.backends import Backend
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.messages import Stats
from tp_engine.models import read_architecture
from tp_engine.planner.fit import Fitter
from tp_engine.planner.footprint import Device
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.startup_check.probes import CPU_EFFORT, probes_of
from tp_engine.worker.build import build_model_runner

CLASSIFIER = "AutoModelForSequenceClassification"
PROMPTS = {"config_sentence_transformers.json": {"prompts": {"query": "find ", "passage": "text "}}}


class Engine:
    """The front's processor, the scheduler and a model runner, with no processes between them."""

    def __init__(self, folder, **options):
        options, spec, _ = resolve(EngineOptions(model=str(folder), **options), ranks=1)
        plan = Fitter(spec, None, options, [Device("cpu", 2**28, 2**28)]).fit()
        self.limits = plan.limits
        self.shard = Shard(spec.arch, spec.precision)
        backend = Backend(torch.device("cpu"), triton=options.kernels == "triton")
        self.runner = build_model_runner(open_source(spec).read, self.shard, plan, backend)
        self.scheduler = Scheduler(plan.limits, PagePool(plan.pages, 0), Stats())
        self.inputs = InputProcessor(spec, load_tokenizer(spec), options)
        self.processor = PoolingProcessor(spec, self.inputs)

    def run(self, task, inputs, queries=(), budget=None, **params):
        request = PoolingRequest(task, inputs, PoolingParams(**params), queries)
        prepared = self.processor.prepare(request, self.limits)
        choices = {job.choices[0].id: job.choices[0] for job in prepared.jobs}
        for choice in choices.values():
            self.scheduler.add(Sequence(choice.request))
        while step := self.scheduler.plan(budget or self.limits.max_num_tokens):
            self.runner.launch(step.plan, step.sampling)
            for finish in self.scheduler.commit(step, self.runner.collect()).finished:
                choices[finish.id].pooled = finish.pooled
        return np.array(prepared.scores()) if task == "score" else prepared.vectors()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def softmax(logits):
    return torch.tensor(np.array(logits)).softmax(1).numpy()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    files = modules(Pooling={"pooling_mode_mean_tokens": True}, Normalize={}) | PROMPTS
    files["sentence_bert_config.json"] = {"max_seq_length": 160}
    folder = tiny_pooling_model(tmp_path_factory.mktemp("embedder"), "bert", files=files)
    return folder, Engine(folder)


@pytest.mark.parametrize(
    ("family", "mode", "pick"),
    [
        ("bert", "max", lambda states: states.max(0)),
        ("xlm-roberta", "cls", lambda states: states[0]),
        ("modernbert", "mean", lambda states: states.mean(0)),
        ("qwen3", "lasttoken", lambda states: states[-1]),
        ("qwen3", "mean", lambda states: states.mean(0)),
    ],
)
def test_embeddings_match_transformers_whatever_the_token_budget(tmp_path, family, mode, pick):
    folder = tiny_pooling_model(tmp_path, family, files=modules(Pooling={"pooling_mode": mode}))
    expected = [pick(states) for states in reference(folder, TEXTS)]
    engine = Engine(folder)
    assert_close(engine.run("embed", TEXTS, budget=20), expected)  # As recovery from an OOM would leave it.
    assert_close(engine.run("embed", TEXTS), expected)
    assert bool(engine.scheduler.stats.cached_tokens) == (mode == "lasttoken")


def test_a_pad_token_inside_a_text_takes_no_position_in_roberta(tmp_path):
    folder = tiny_pooling_model(tmp_path, "xlm-roberta", files=modules(Pooling={"pooling_mode": "mean"}))
    engine = Engine(folder)
    pad = engine.inputs.tokenizer("test").decode([engine.limits.padding_id], skip_special_tokens=False)
    assert pad
    texts = [f"One {pad} and {pad}{pad} more", "None", f"{pad} first"]
    assert_close(engine.run("embed", texts), [states.mean(0) for states in reference(folder, texts)])


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert", "qwen3"])
def test_classifiers_match_transformers(tmp_path, family):
    folder = tiny_pooling_model(tmp_path, family, CLASSIFIER, num_labels=3)
    engine = Engine(folder)
    assert_close(engine.run("classify", TEXTS), softmax(reference(folder, TEXTS, CLASSIFIER)))
    with pytest.raises(InputError, match="is a classifier, and cannot score"):
        engine.run("score", TEXTS, ["tea"])


def test_the_triton_kernels_give_the_same_logits(tmp_path):
    pytest.importorskip("triton")
    folder = tiny_pooling_model(tmp_path, "modernbert", CLASSIFIER, num_labels=3)
    logits = Engine(folder, kernels="triton").run("classify", TEXTS[:2], use_activation=False)
    assert_close(logits, reference(folder, TEXTS[:2], CLASSIFIER))


def test_a_reranker_reads_pairs_with_their_token_types_and_cuts_the_longer_text(tmp_path):
    folder = tiny_pooling_model(tmp_path, "bert", CLASSIFIER, num_labels=1)
    engine = Engine(folder)
    for query in ("tea", TEXTS[3]):
        pairs = [(query, text) for text in TEXTS]
        logits = np.ravel(reference(folder, pairs, CLASSIFIER, truncation=True, max_length=30))
        assert_close(
            engine.run("score", TEXTS, [query], truncate_prompt_tokens=30), 1 / (1 + np.exp(-logits))
        )
    with pytest.raises(TooLong, match="The query with document 2 is too long"):
        engine.run("score", TEXTS, [TEXTS[2]])


def test_a_language_model_reranks_by_its_answer(tmp_path):
    files = modules(LogitScore={"true_token_id": 9, "false_token_id": 7})
    folder = tiny_pooling_model(tmp_path, "qwen3", "AutoModelForCausalLM", files, max_position_embeddings=600)
    questions = [
        f"{QWEN_BEFORE}<Instruct>: {QWEN_TASK}\n<Query>: tea\n<Document>: {it}{QWEN_AFTER}" for it in TEXTS
    ]
    logits = reference(folder, questions, "AutoModelForCausalLM", add_special_tokens=False)
    assert_close(
        Engine(folder).run("score", TEXTS, ["tea"]), softmax([it[-1, [7, 9]] for it in logits])[:, 1]
    )


def test_the_modules_apply_in_order_and_may_leave_the_prompt_out(tmp_path):
    files = modules(Pooling={"include_prompt": False}, Dense={"out_features": 9}, Normalize={})
    files["config_sentence_transformers.json"] = {"prompts": {"q": "find "}, "default_prompt_name": "q"}
    folder = tiny_pooling_model(tmp_path, "bert", "AutoModelForMaskedLM", files)
    dense = add_dense(folder, 9)
    states = reference(folder, [f"find {text}" for text in TEXTS])
    assert_close(Engine(folder).run("embed", TEXTS), unit(dense(np.array([it[5:].mean(0) for it in states]))))


def test_an_embedder_scores_by_the_cosine_with_its_own_prompts(embedder):
    folder, engine = embedder
    texts = ["find tea", *(f"text {it}" for it in TEXTS)]
    query, *documents = unit(np.array([it.mean(0) for it in reference(folder, texts)]))
    assert_close(engine.run("score", TEXTS, ["tea"]), np.array(documents) @ query)
    assert_close(engine.run("embed", ["tea"], prompt_name="query", dimensions=8), [unit(query[:8])])


def test_a_long_text_is_an_error_unless_it_may_be_cut(embedder):
    folder, engine = embedder
    long = " " * 20_000 + "tea for two " * 30
    with pytest.raises(TooLong, match=r"Text 1 of input is too long.*160 tokens"):
        engine.run("embed", ["tea", long])
    (states,) = reference(folder, [long], truncation=True, max_length=160)
    assert_close(engine.run("embed", [long * 500], truncate_prompt_tokens=-1), [unit(states.mean(0))])


def test_a_text_has_the_same_bits_in_any_batch(embedder):
    _, engine = embedder
    assert np.array_equal(engine.run("embed", TEXTS), [engine.run("embed", [text])[0] for text in TEXTS])


@pytest.mark.parametrize(
    ("task", "inputs", "settings", "message"),
    [
        ("embed", [], {}, "input must not be empty"),
        ("embed", [[]], {}, "has no tokens"),
        ("embed", [[301]], {}, "token id 301"),
        ("embed", ["a", 3.5], {}, "only texts"),
        ("embed", ["\ud800"], {}, "not valid Unicode"),
        ("embed", ["a"], {"dimensions": 71}, "dimensions is at most 70"),
        ("embed", ["a"], {"prompt_name": "title"}, "It has query, passage"),
        ("embed", ["a"], {"truncate_prompt_tokens": 2}, "2 special tokens"),
        ("classify", ["a"], {}, "is an embedding model"),
        ("score", ["a", "b", "c"], {"queries": ["a", "b"]}, "2 queries for 3 documents"),
    ],
)
def test_a_bad_request_is_refused_by_name(embedder, task, inputs, settings, message):
    with pytest.raises(InputError, match=message):
        embedder[1].run(task, inputs, **settings)


@pytest.mark.parametrize(
    ("options", "least_cosine"),
    [({"dtype": "float16"}, 0.9999), ({"dtype": "bfloat16"}, 0.999), ({"quantization": "int8"}, 0.998)],
)
def test_lower_precisions_stay_close(embedder, options, least_cosine):
    folder, engine = embedder
    cosines = (Engine(folder, **options).run("embed", TEXTS) * engine.run("embed", TEXTS)).sum(1)
    assert cosines.min() > least_cosine


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (modules(Pooling={"pooling_mode": "weightedmean"}), {}, "weightedmean .* is not supported"),
        (modules(Pooling={}, LSTM={}), {}, "LSTM.* is not supported"),
        ({"modules.json": [{"path": "../other", "type": "Pooling"}]}, {}, "not one of its folders"),
        ({"modules.json": {}}, {}, "Cannot read"),
        ({}, {"speculative": "ngram"}, "cannot use speculative decoding"),
        ({}, {"max_seq_len": 100, "max_num_tokens": 64}, "reads a whole text in one step"),
        ({}, {"hf_overrides": {"architectures": ["BertForTokenClassification"]}}, "is not supported"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, files, options, message):
    write_files(tiny_pooling_model(tmp_path, "bert"), files)
    with pytest.raises(InputError, match=message):
        Engine(tmp_path, **options)


def test_the_start_up_check_probes_every_encoder_kernel(tmp_path):
    from tests.kernels.conftest import make_cases

    engine = Engine(tiny_pooling_model(tmp_path, "modernbert", CLASSIFIER))
    probes = [it for it in probes_of(engine.shard, engine.limits, CPU_EFFORT) if it.operation == "encoder"]
    assert {it.name.split()[0] for it in probes} == {
        "LayerNorm",
        "gated",
        "gelu",
        "RoPE",
        "bidirectional",
        "pooling",
    }
    for probe in probes:
        case = probe.build(make_cases("numba-float32"))
        assert case.error() <= case.tolerance, probe.name


def test_the_class_of_a_multimodal_models_text_model_does_not_make_it_an_embedder():
    text = {"model_type": "mistral", "architectures": ["MistralModel"], "num_hidden_layers": 1}
    assert read_architecture({"model_type": "mistral3", "text_config": text}).pooler is None
    assert read_architecture(text).pooler.mode == "last"
