"""The real HTTP server and input processor, over a model that writes what a test tells it to.

The script goes through the request's real grammar, so a test fails if the mask would alter it.
"""

import asyncio
import json
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import uvicorn

from tests.chat.published import EOS, allows, make_tokenizer, vocabularies_of
from tests.tiny import SIZES
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec
from tp_engine.entrypoints.server.access import Access
from tp_engine.entrypoints.server.app import Service
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.frontend.input_processor import InputProcessor
from tp_engine.frontend.stats_logger import EngineCounts
from tp_engine.messages import Stats

KEY = "key"
LIMITS = SimpleNamespace(max_seq_len=100_000, max_num_tokens=100_000)


@cache
def model_spec(vocab_size: int) -> ModelSpec:
    with tempfile.TemporaryDirectory() as folder:
        config = SIZES | {"model_type": "llama", "vocab_size": vocab_size}
        Path(folder, "config.json").write_text(json.dumps(config))
        return resolve_model(folder, config_only=True)


class ScriptedLLM:
    def __init__(self, template: str) -> None:
        self.tokenizer = make_tokenizer(template, has_marks=True)
        self.script: list[str | Exception] = []  # The replies to come.
        self.prompts: list[str] = []
        self.engine = self
        self.state = "ready"
        self.plan = SimpleNamespace(limits=LIMITS)
        self.counts = lambda: EngineCounts(Stats(), [Stats()], serving_replicas=1)
        self.spec = model_spec(self.tokenizer.vocab_size)
        self._processor = InputProcessor(self.spec, self.tokenizer, EngineOptions(model="scripted"))
        self.check_params = self._processor.check_params
        self.chat_text = self._processor.chat_text

    def prepare(self, prompt, params, cache_salt="", budget=None):
        return self._processor.prepare(prompt, params, LIMITS, cache_salt, budget)

    async def stream_batches(self, jobs, shortcut=None):
        for job in jobs:
            self.prompts.append(self.tokenizer.decode(job.prompt_token_ids, skip_special_tokens=False))
            for choice in job.choices:
                outputs = []
                choice.on_delta = outputs.append
                self.write(choice, self.script.pop(0))
                yield outputs

    def write(self, choice, text) -> None:
        request = choice.request
        if isinstance(text, Exception):
            return choice.finish("error", str(text))
        matcher = request.grammar and vocabularies_of(self.tokenizer).compile(request.grammar)
        for count, token in enumerate([*self.tokenizer.encode(text, add_special_tokens=False), EOS], 1):
            if matcher and not (allows(matcher.mask(), token) and matcher.consume(token)):
                return choice.finish("error", f"the grammar bars token {count} of {text!r}")
            if choice.add(token, None) or token == EOS:
                return choice.finish("stop")
            if request.prompt_len + count == request.max_len:
                return choice.finish("length")
        return None


class ScriptedServer:
    def __init__(self, service: Service, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0)
        self.http = httpx2.Client(base_url=self.url)
        self._service = service

    def load(self, template: str, *script: str | Exception) -> ScriptedLLM:
        llm = ScriptedLLM(template)
        self._service.llm = llm
        llm.script += script
        return llm


@contextmanager
def scripted_server(**settings) -> Iterator[ScriptedServer]:
    given = {"served_model_name": ["scripted"], "max_body_size": 100_000} | settings
    service = Service(ServerSettings(**given), Access([KEY], allow_no_api_key=False))
    server = uvicorn.Server(uvicorn.Config(service.app(), lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
        thread.start()
        try:
            yield ScriptedServer(service, listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
