"""Runs the lines of an OpenAI Batch API file. Each is answered as the server would answer its body."""

import json
from dataclasses import replace
from typing import Any

from tp_engine.config.request_fields import IgnoredFields, known_keys
from tp_engine.entrypoints.cli.options import LENGTH_NAMES, sampling_params
from tp_engine.entrypoints.cli.result_files import Result
from tp_engine.entrypoints.server.json_text import to_json
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.errors import EngineError, InputError
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.client import EngineClient
from tp_engine.frontend.outputs import CompletionOutput
from tp_engine.messages import GRAMMAR_FAILED
from tp_engine.packages import require
from tp_engine.user_files.records import whole_numbers

BATCH_KEYS = known_keys("custom_id", "method", "url", "body")
BODY_LENGTH_NAMES = (*LENGTH_NAMES, "max_output_tokens")
TOKEN_ID_LISTS = {"prompt", "stop_token_ids", "allowed_token_ids"}
LOGPROB_COUNTS = {"logprobs", "top_logprobs", "prompt_logprobs"}


def is_batch_line(request: dict[str, Any]) -> bool:
    return "body" in request or "url" in request


def read_batch_line(
    engine: EngineClient, line: dict[str, Any], id: str, defaults: dict[str, Any], settings: ServerSettings
) -> "BatchRequest | PoolingBatchRequest":
    """Validate one line of an OpenAI batch file and prepare its jobs, or raise InputError."""
    require("OpenAI's batch lines", "fastapi", "prometheus_client", "pydantic")
    from tp_engine.entrypoints.server.app import GENERATION_ROUTES
    from tp_engine.entrypoints.server.protocols.pooling import POOLING_ROUTES

    _check_line(line, urls=[*GENERATION_ROUTES, *POOLING_ROUTES])
    if line["url"] in POOLING_ROUTES:
        return PoolingBatchRequest(engine, line, id, settings)
    return BatchRequest(engine, line, id, defaults, settings)


class PoolingBatchRequest:
    """A batch line that embeds, reranks, scores or classifies."""

    def __init__(self, engine: EngineClient, line: dict[str, Any], id: str, settings: ServerSettings) -> None:
        from tp_engine.entrypoints.server.protocols.pooling import POOLING_ROUTES

        self._body = POOLING_ROUTES[line["url"]].parse(json.dumps(line["body"]).encode())
        self.ignored = self._body.ignored
        self.ignored.remove_unknown(line, BATCH_KEYS)
        adapter_for(self._body.model, engine, settings, self.ignored)  # This only checks the model's name.
        self._prepared = engine.prepare_pooling(
            self._body.request()._replace(cache_salt=self._body.cache_salt)
        )
        self.jobs = self._prepared.jobs
        self._id = id
        self._custom_id = line.get("custom_id")
        self._model = settings.model_name

    def result(self) -> Result:
        try:
            reply = self._body.reply(self._prepared, self._model, self._id)
        except EngineError as error:
            return failed_batch_line(self._id, self._custom_id, str(error), "server_error")
        return _answered_batch_line(self._id, self._custom_id, reply)


class BatchRequest:
    """A batch line that generates text."""

    def __init__(
        self,
        engine: EngineClient,
        line: dict[str, Any],
        id: str,
        defaults: dict[str, Any],
        settings: ServerSettings,
    ) -> None:
        from tp_engine.entrypoints.server.app import GENERATION_ROUTES
        from tp_engine.entrypoints.server.reply import ReplyContext

        body = GENERATION_ROUTES[line["url"]].parse(json.dumps(_with_whole_numbers(line["body"])).encode())
        if body.stream:
            raise InputError("a batch line cannot stream")
        self.ignored = body.ignored
        self.ignored.remove_unknown(line, BATCH_KEYS)
        generation = body.generation()
        changes = _unset_defaults(line["body"], defaults)
        if adapter := adapter_for(body.model, engine, settings, self.ignored):
            changes["lora"] = adapter
        params = replace(generation.params, **changes)
        generation = replace(generation, params=params)
        self.jobs, size = generation.prepare(engine, settings, tenant="", budget=RequestBudget())

        self._id = id
        self._custom_id = line.get("custom_id")
        context = ReplyContext(
            jobs=self.jobs,
            size=size,
            model=params.lora or settings.model_name,
            request_id=id,
            tokenizer=engine.tokenizer,
            is_streamed=False,
            settings=settings,
        )
        self._reply = body.reply(context)
        self._deltas: list[CompletionOutput] = []
        for choice in self._reply.choices:
            choice.on_delta = self._deltas.append

    def result(self) -> Result:
        """Build the line's result in OpenAI's batch format, once all of its choices have finished."""
        for delta in self._deltas:
            if delta.error:
                code = "invalid_request" if delta.error.startswith(GRAMMAR_FAILED) else "server_error"
                return failed_batch_line(self._id, self._custom_id, delta.error, code)
            self._reply.advance(delta)
        return _answered_batch_line(self._id, self._custom_id, self._reply.whole())


def _answered_batch_line(id: str, custom_id: object, reply: object) -> Result:
    response = {"status_code": 200, "request_id": id, "body": json.loads(to_json(reply))}
    return {"id": f"batch_req_{id}", "custom_id": custom_id, "response": response, "error": None}


def adapter_for(
    model: object, engine: EngineClient, settings: ServerSettings, ignored: IgnoredFields
) -> str | None:
    """Return the LoRA adapter that a line's `model` names, or None for the base model.

    An unknown name is an error if adapters are loaded. Otherwise it is only added to `ignored`, so that a
    file that was written for another model can be run.
    """
    adapters = settings.adapter_names
    if model in adapters:
        return str(model)
    if model not in (None, engine.spec.name, *settings.served_model_name):
        if adapters:
            names = ", ".join(map(repr, [*settings.served_model_name, *adapters]))
            raise InputError(f"the models are {names}, not {model!r:.200}", "model")
        ignored.add("model")
    return None


def failed_batch_line(id: str, custom_id: object, message: str, code: str = "invalid_request") -> Result:
    error = {"code": code, "message": message}
    return {"id": f"batch_req_{id}", "custom_id": custom_id, "response": None, "error": error}


def _check_line(line: dict[str, Any], urls: list[str]) -> None:
    if line.get("method", "POST") != "POST":
        raise InputError("method must be POST")
    if line.get("url") not in urls:
        raise InputError(f"url must be one of {', '.join(urls)}")
    if not isinstance(line.get("body"), dict):
        raise InputError("body must be a JSON object")


def _with_whole_numbers(body: dict[str, Any]) -> dict[str, Any]:
    """Turn floats such as 3.0 into integers in the token ids and the logprob counts.

    Data frames write integers that way, and the HTTP schemas would refuse them.
    """
    lists = {key: whole_numbers(body[key]) for key in body.keys() & TOKEN_ID_LISTS}
    counts = {key: whole_numbers([body[key]])[0] for key in body.keys() & LOGPROB_COUNTS}
    return body | lists | counts


def _unset_defaults(body: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the sampling flags that the body does not set itself, under SamplingParams' names."""
    given = {name for name, value in body.items() if value is not None}
    given.add("logprobs")  # Only the body says what its reply holds.
    if given.intersection(BODY_LENGTH_NAMES):
        given.add("max_new_tokens")
    unset = {name: value for name, value in defaults.items() if name not in given}
    params = sampling_params(unset)
    names = ["max_tokens" if name == "max_new_tokens" else name for name in unset]
    return {name: getattr(params, name) for name in names}
