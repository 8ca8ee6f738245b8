"""Compares real embedding and reranking models with sentence-transformers, through a server's usual clients.

It needs `pip install sentence-transformers langchain-openai`, and downloads two small models. It also runs
the example in docs/embeddings.md.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.server.running import MODEL, serving
from tp_engine.benchmarks.embeddings import sample_texts

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [*sample_texts(24), "", " Ünïcode, 中文 and 🙂 [SEP] marks\n", "Berlin has 3.7 million inhabitants."]
TOO_LONG = " ".join(TEXTS)
QUERY = "How many people live in Berlin?"


def check(name, actual, expected):
    error = np.abs(np.array(actual) - expected).max()
    print(f"{name}: the largest error is {error:.1e}", flush=True)
    assert error < 1e-4


def main():
    log = Path(tempfile.mkdtemp()) / "log"
    expected = SentenceTransformer(EMBEDDER, device="cpu").encode([*TEXTS, TOO_LONG])
    with serving(EMBEDDER, log, "") as server:
        server.logged("serving")
        cut = {"truncate_prompt_tokens": -1}
        reply = server.client.embeddings.create(model=MODEL, input=[*TEXTS, TOO_LONG], extra_body=cut)
        check("openai", [it.embedding for it in reply.data], expected)
        address = {name: server.settings[name] for name in ("base_url", "api_key")}
        embeddings = OpenAIEmbeddings(model=MODEL, check_embedding_ctx_length=False, **address)
        check("LangChain", embeddings.embed_documents(TEXTS[-8:]), expected[-9:-1])
        (found,) = InMemoryVectorStore.from_texts(TEXTS[-8:], embeddings).similarity_search(QUERY, k=1)
        assert found.page_content == TEXTS[-1]

    expected = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in [*TEXTS, TOO_LONG]])
    with serving(RERANKER, log, "") as server:
        server.logged("serving")
        _, reply = server.fetch("/v1/rerank", {"query": QUERY, "documents": [*TEXTS, TOO_LONG], **cut})
        results = reply["results"]
        check("rerank", [it["relevance_score"] for it in results], expected[[it["index"] for it in results]])

    page = (Path(__file__).parents[2] / "docs/embeddings.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    printed = subprocess.run(
        [sys.executable, "-c", example], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    print("the example prints:", printed.strip())
    assert example.rstrip().endswith(printed.strip())


if __name__ == "__main__":
    main()
