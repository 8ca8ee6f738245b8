"""The HTTP server's routes, and its admission control."""

import asyncio
import time
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from tp_engine import __version__
from tp_engine.entrypoints.server.access import Access, read_body
from tp_engine.entrypoints.server.admin import AdminRoutes
from tp_engine.entrypoints.server.bodies import GenerationBody
from tp_engine.entrypoints.server.delivery import Delivery
from tp_engine.entrypoints.server.errors import CLIENT_LEFT, ApiError, json_response
from tp_engine.entrypoints.server.generation import ServedLLM, refusals_in_terms_of
from tp_engine.entrypoints.server.logs import IGNORED_HEADER, AccessLog, RequestRecord
from tp_engine.entrypoints.server.metrics import Metrics
from tp_engine.entrypoints.server.pooling import answer_pooling
from tp_engine.entrypoints.server.preparation import Preparer
from tp_engine.entrypoints.server.profiling import add_profile_routes
from tp_engine.entrypoints.server.protocols.chat import ChatBody
from tp_engine.entrypoints.server.protocols.completions import CompletionBody
from tp_engine.entrypoints.server.protocols.messages import MessagesBody
from tp_engine.entrypoints.server.protocols.pooling import POOLING_ROUTES, PoolingBody
from tp_engine.entrypoints.server.protocols.response_items import NOTHING_IS_STORED
from tp_engine.entrypoints.server.protocols.responses import ResponsesBody
from tp_engine.entrypoints.server.protocols.tokens import (
    CountTokensBody,
    DetokenizeBody,
    PromptTokenizer,
    TokenizeBody,
    TokensBody,
)
from tp_engine.entrypoints.server.reply import Json, Reply, ReplyContext
from tp_engine.entrypoints.server.reply_size import check_reply_size, json_within
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.entrypoints.server.shared_counts import IS_DRAINING, SharedCounts
from tp_engine.entrypoints.server.traces import Tracer
from tp_engine.errors import InputError
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.pooling.processor import PoolingJobs
from tp_engine.frontend.stats_logger import EngineCounts
from tp_engine.messages import Stats

ENDED_STATES = ("failed", "closed")
GENERATION_ROUTES: dict[str, type[GenerationBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
TOKEN_ROUTES: dict[str, type[TokensBody]] = {
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/messages/count_tokens": CountTokensBody,
}


class Service:
    """The HTTP application: its route handlers, and the count of admitted sequences.

    The handlers run on one event loop. With several API processes, each has a Service, and they share
    `counts`. The main thread sets `llm`.
    """

    def __init__(
        self,
        settings: ServerSettings,
        access: Access,
        may_profile: bool = False,
        counts: SharedCounts | None = None,
        supervisor_pid: int | None = None,
    ) -> None:
        self.settings = settings
        self.llm: ServedLLM | None = None  # None until the model is loaded.
        self.counts = counts or SharedCounts()
        self._access = access
        self._may_profile = may_profile
        self._preparer = Preparer(settings)
        self._created = int(time.time())
        self._metrics = Metrics(settings.model_name, self.counts, self._snapshot, supervisor_pid)
        self._tracer = Tracer(settings.otlp_traces_endpoint) if settings.otlp_traces_endpoint else None

    @property
    def state(self) -> str:
        if self.counts.total(IS_DRAINING):
            return "draining"
        return self.llm.engine.state if self.llm else "starting"

    def app(self) -> ASGIApp:
        """Build the ASGI application, with its routes, CORS and access log."""
        settings = self.settings
        routes = FastAPI(openapi_url=None, redirect_slashes=False)
        routes.add_route("/health", self._health, ["GET"])
        routes.add_route("/ping", self._health, ["GET", "POST"])
        routes.add_route("/live", self._live, ["GET"])
        routes.add_route("/version", self._version, ["GET"])
        routes.add_route("/metrics", self._scrape, ["GET"])
        routes.add_route("/v1/models", self._models, ["GET"])
        routes.add_route("/v1/models/{name:path}", self._models, ["GET"])
        routes.add_route("/v1/responses/{id:path}", self._stored_response, ["GET", "POST", "DELETE"])
        for path, generation_body in GENERATION_ROUTES.items():
            routes.add_route(path, partial(self._generate, generation_body), ["POST"])
        for path, pooling_body in POOLING_ROUTES.items():
            routes.add_route(path, partial(self._pool, pooling_body), ["POST"])
        for path, tokens_body in TOKEN_ROUTES.items():
            routes.add_route(path, partial(self._tokens, tokens_body), ["POST"])
        if self._may_profile:
            add_profile_routes(routes, self._access, self._serving)
        if settings.enable_admin_routes:
            AdminRoutes(settings, self._access, self._serving).add_to(routes)
        for kind in (ApiError, InputError, HTTPException, ClientDisconnect, Exception):
            routes.add_exception_handler(kind, self._refuse)

        async def under_root_path(scope: Scope, receive: Receive, send: Send) -> None:
            """Serve each route with or without the root path, so that a proxy may strip it or not."""
            await routes({**scope, "root_path": settings.root_path.rstrip("/")}, receive, send)

        app: ASGIApp = under_root_path
        if settings.allowed_origins:
            app = CORSMiddleware(
                app,
                allow_origins=settings.allowed_origins,
                allow_methods=settings.allowed_methods,
                allow_headers=settings.allowed_headers,
                allow_credentials=settings.allow_credentials,
                expose_headers=["x-request-id", IGNORED_HEADER],
            )
        return AccessLog(app, is_on=settings.access_log, trace=self._tracer)

    async def _health(self, request: Request) -> Response:
        state = self.state
        return json_response({"status": state}, 200 if state in ("ready", "degraded", "sleeping") else 503)

    async def _live(self, request: Request) -> Response:
        state = self.state
        return json_response({"status": state}, 503 if state in ENDED_STATES else 200)

    async def _version(self, request: Request) -> Response:
        self._access.tenant(request)
        return json_response({"version": __version__})

    async def _scrape(self, request: Request) -> Response:
        self._access.tenant(request)
        return Response(
            await asyncio.to_thread(generate_latest, self._metrics.registry), media_type=CONTENT_TYPE_LATEST
        )

    async def _models(self, request: Request) -> Response:
        self._access.tenant(request)
        name = request.path_params.get("name")
        self._check_model(name)
        if name:
            return json_response(self._model_card(name))
        return json_response({"object": "list", "data": list(map(self._model_card, self._model_names()))})

    async def _stored_response(self, request: Request) -> Response:
        self._access.tenant(request)
        raise ApiError(404, NOTHING_IS_STORED)

    async def _tokens(self, schema: type[TokensBody], request: Request) -> Response:
        self._access.tenant(request)
        raw = await read_body(request, self._body_limit)

        def answer(budget: RequestBudget) -> Response:
            body = schema.parse(raw)
            request.state.record.ignored_fields = body.ignored
            self._check_model(body.model)
            prompts = PromptTokenizer(self._serving().engine, self.settings, budget)
            with refusals_in_terms_of(body.parameters()):
                return Response(json_within(body.answer(prompts), budget), media_type="application/json")

        return await self._preparer.run(request, len(raw), answer)

    async def _generate(self, schema: type[GenerationBody], request: Request) -> Response:
        arrived_at = time.monotonic()
        tenant = self._access.tenant(request)
        raw = await read_body(request, self._body_limit)
        record: RequestRecord = request.state.record
        prepare = partial(self._prepare, schema, raw, tenant, record)
        llm, reply = await self._preparer.run(request, len(raw), prepare)

        def on_end(error: ApiError | None) -> None:
            self.counts.release(len(reply.choices))
            self._metrics.count_request(error.status if error else 200)
            self._metrics.record(reply.context.jobs, arrived_at)
            usage = reply.usage()
            record.note_choices(reply.choices, arrived_at)
            if error:
                record.note_refusal(error)
            record.cached_tokens = usage.cached
            record.prompt_tokens = usage.prompt
            record.output_tokens = usage.output

        return Delivery(llm, reply, on_pause=self._metrics.record_pause, on_end=on_end)

    def _prepare(
        self,
        schema: type[GenerationBody],
        raw: bytearray,
        tenant: str,
        record: RequestRecord,
        budget: RequestBudget,
    ) -> tuple[ServedLLM, Reply]:
        """Turn a body into jobs that have their places in the queue. This runs on the request's thread."""
        body = schema.parse(raw)
        record.request_id = body.request_id or record.request_id
        record.ignored_fields = body.ignored
        self._check_model(body.model)
        llm = self._serving()
        with refusals_in_terms_of(body.parameters()):
            generation = body.generation().for_model(body.model, self.settings)
            record.model = generation.params.lora or self.settings.model_name
            self._admit(generation.sequences, "n" if generation.params.n > 1 else "prompt")
            try:
                jobs, size = generation.prepare(llm.engine, self.settings, tenant, budget)
                context = ReplyContext(
                    jobs=jobs,
                    size=size,
                    model=record.model,
                    request_id=record.request_id,
                    tokenizer=llm.engine.tokenizer,
                    is_streamed=body.stream,
                    settings=self.settings,
                )
                return llm, body.reply(context)
            except BaseException:
                self.counts.release(generation.sequences)
                raise

    async def _pool(self, schema: type[PoolingBody], request: Request) -> Response:
        arrived_at = time.monotonic()
        tenant = self._access.tenant(request)
        raw = await read_body(request, self._body_limit)
        record: RequestRecord = request.state.record
        admitted = 0

        def prepare(budget: RequestBudget) -> tuple[ServedLLM, PoolingBody, PoolingJobs]:
            nonlocal admitted
            body = schema.parse(raw)
            record.ignored_fields = body.ignored
            self._check_model(body.model)
            record.model = self.settings.model_name
            llm = self._serving()
            with refusals_in_terms_of(body.parameters()):
                wanted = body.request()._replace(cache_salt=f"{tenant} {body.cache_salt}")
                self._admit(len(wanted.inputs), "documents" if wanted.task == "score" else "input")
                admitted = len(wanted.inputs)
                prepared = llm.engine.prepare_pooling(wanted)
                check_reply_size(body.reply_bytes(prepared), budget.reply_bytes)
            return llm, body, prepared

        try:
            llm, body, prepared = await self._preparer.run(request, len(raw), prepare)
            response = await answer_pooling(llm, request, body, prepared)
        finally:
            self.counts.release(admitted)
        self._metrics.count_request(response.status_code)
        self._metrics.record(prepared.jobs, arrived_at)
        record.note_choices([job.choices[0] for job in prepared.jobs], arrived_at)
        record.prompt_tokens = prepared.prompt_tokens
        return response

    def _model_card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "tp-engine",
            "parent": None if name in self.settings.served_model_name else self.settings.model_name,
            "max_model_len": self._serving().engine.plan.limits.max_seq_len,
        }

    def _snapshot(self) -> tuple[str, EngineCounts]:
        return self.state, self.llm.engine.counts() if self.llm else EngineCounts(Stats(), [Stats()])

    def _model_names(self) -> list[str]:
        adapters = (
            [it.name for it in self.llm.engine.spec.adapters] if self.llm else self.settings.adapter_names
        )
        return [*self.settings.served_model_name, *filter(None, adapters)]

    def _check_model(self, name: str | None) -> None:
        served = self._model_names()
        if name is not None and name not in served:
            names = ", ".join(map(repr, served))
            raise ApiError(404, f"This server has {names}, not {name!r:.200}.", "model", "model_not_found")

    @property
    def _body_limit(self) -> int:
        # Until the model is loaded, a request that may turn out to fit must get 503 and not 413.
        return self.settings.body_limit(self.llm is None or self.llm.engine.spec.arch.vision is not None)

    def _serving(self) -> ServedLLM:
        """Return the engine, or raise a 503 if it is loading, draining or stopped."""
        if not self.llm or self.state in ("draining", *ENDED_STATES):
            raise ApiError(503, f"The server takes no requests now: its state is {self.state}.")
        return self.llm

    def _admit(self, sequences: int, field: str) -> None:
        """Count the request's sequences against --max_queue, or raise a 413 or a 429."""
        limit = self.settings.max_queue
        if sequences > limit:
            raise ApiError(
                413,
                f"The request has {sequences} sequences (prompts times n), but --max_queue is {limit}.",
                field,
            )
        if not self.counts.admit(sequences, limit):
            message = f"The queue is full: --max_queue is {limit}. Try again soon."
            raise ApiError(429, message, code="rate_limit_exceeded")

    async def _refuse(self, request: Request, error: Exception) -> Response:
        """Turn any exception into an error response, in the shape of the API that was called."""
        match error:
            case ApiError():
                refusal = error
            case InputError():
                refusal = ApiError(400, str(error), error.field)
            case HTTPException():
                refusal = ApiError(
                    error.status_code, f"{error.detail}: {request.method} {request['path']:.200}"
                )
            case ClientDisconnect():
                refusal = ApiError(CLIENT_LEFT, "The client left before its request was ready.")
            case _:  # Starlette raises it again, and uvicorn logs the traceback.
                refusal = ApiError(500, "The server met an error of its own. Its log has the details.")
        self._metrics.count_request(refusal.status)
        request.state.record.note_refusal(refusal)
        return refusal.response(request["path"])
