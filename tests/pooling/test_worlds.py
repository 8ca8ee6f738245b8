"""Pooling models in real worlds: through failures, from a checkpoint, over HTTP and in batch files."""

import json

import numpy as np
import pytest

from tests.pooling.models import TEXTS, modules, reference, tiny_pooling_model, unit
from tests.server.running import MODEL, serving
from tp_engine import LLM, InputError, PoolingParams
from tp_engine.entrypoints.cli.main import main

CLASSIFIER = "AutoModelForSequenceClassification"
ON_CPU = {"device": "cpu", "spare_world": False}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def test_a_converted_reranker_is_right_through_failed_steps_and_a_lost_rank(tmp_path):
    folder = tiny_pooling_model(tmp_path / "model", "bert", CLASSIFIER, num_labels=1)
    converted = str(tmp_path / "converted")
    assert main(["convert", "--model_dir", str(folder), "--output_dir", converted, "--tp_size", "2"]) == 0
    logits = np.ravel(reference(folder, [("tea", text) for text in TEXTS], CLASSIFIER))
    faults = [
        f"kind={kind},rank=1,step={step}"
        for kind, step in {"error": 2, "oom": 5, "nan": 9, "kill": 14}.items()
    ]
    with LLM(
        converted, tp_size=3, max_num_tokens=200, overlap_steps=True, inject_fault=faults, **ON_CPU
    ) as llm:
        results = llm.score("tea", TEXTS * 20, pooling_params=PoolingParams(use_activation=False))
        assert_close([it.outputs.score for it in results], np.tile(logits, 20))
        assert llm.stats()["failed_steps"] >= 3
        assert llm.stats()["ranks_lost"] == 1
        with pytest.raises(InputError, match="generates no text"):
            llm.generate("tea")


def test_a_batch_file_classifies_on_two_pipeline_stages(tmp_path):
    folder = tiny_pooling_model(tmp_path / "model", "modernbert", CLASSIFIER, id2label={0: "no", 1: "yes"})
    bodies = [{"input": TEXTS, "use_activation": False}, {"input": "tea " * 300}]
    lines = [json.dumps({"url": "/classify", "body": body}) for body in bodies]
    (tmp_path / "in").write_text("\n".join(lines))
    flags = f"--input {tmp_path}/in --output {tmp_path}/out --pp_size 2 --device cpu --no_spare_world"
    assert main(["generate", "--model", str(folder), *flags.split()]) == 1
    answered, too_long = map(json.loads, (tmp_path / "out").read_text().splitlines())
    logits = reference(folder, TEXTS, CLASSIFIER)
    data = answered["response"]["body"]["data"]
    assert_close([it["probs"] for it in data], logits)
    assert [it["label"] for it in data] == [("no", "yes")[it.argmax()] for it in logits]
    assert "too long" in too_long["error"]["message"]


def test_a_server_embeds_scores_and_reranks(tmp_path):
    folder = tiny_pooling_model(tmp_path / "model", "xlm-roberta", files=modules(Pooling={}, Normalize={}))
    states = reference(folder, TEXTS)
    expected = unit(np.array([it.mean(0) for it in states]))
    cosines = expected @ expected[1]
    with serving(folder, tmp_path / "log", "--api_server_count 2 --max_queue 300") as server:
        server.logged("serving tiny")
        reply = server.client.embeddings.create(model=MODEL, input=TEXTS)  # The client asks for base64.
        assert_close([it.embedding for it in reply.data], expected)
        assert reply.usage.prompt_tokens == sum(map(len, states))
        many = server.client.embeddings.create(
            model=MODEL, input=TEXTS * 75, encoding_format="float", dimensions=60
        )
        assert_close([it.embedding for it in many.data], np.tile(unit(expected[:, :60]), (75, 1)))

        _, scored = server.fetch("/v1/score", {"text_1": TEXTS[1], "text_2": TEXTS})
        assert_close([it["score"] for it in scored["data"]], cosines)
        _, ranked = server.fetch("/v1/rerank", {"query": TEXTS[1], "documents": TEXTS, "top_n": 2})
        assert [it["document"]["text"] for it in ranked["results"]] == [
            TEXTS[i] for i in np.argsort(-cosines)[:2]
        ]

        status, refusal = server.fetch("/v1/embeddings", {"input": "tea " * 300})
        assert (status, refusal["error"]["code"]) == (400, "context_length_exceeded")
        assert server.fetch("/v1/embeddings", {"input": "tea " * 300, "truncate_prompt_tokens": -1})[0] == 200
        assert server.fetch("/v1/embeddings", {"input": ["a"] * 301})[0] == 413
        for path, body in (
            ("/classify", {"input": "a"}),
            ("/v1/completions", {"prompt": "a"}),
            ("/score", {}),
        ):
            assert server.fetch(path, body)[0] == 400
        server.idle()
    assert "Traceback" not in (tmp_path / "log").read_text()
