"""The routes that change a running server. They exist only with --enable_admin_routes, and follow vLLM's."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from msgspec import Struct

from tp_engine.checkpoints.hf.adapters import MAX_RANK
from tp_engine.entrypoints.server.access import Access, read_body
from tp_engine.entrypoints.server.errors import ApiError, json_response
from tp_engine.entrypoints.server.generation import ServedLLM
from tp_engine.entrypoints.server.reply import Json
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.errors import EngineError
from tp_engine.frontend.adapters import MAX_ADAPTERS

T = TypeVar("T")
THREADS = 32  # A call can block for minutes, so it does not take a thread that other routes need.


class PauseQuery(Struct):
    """The query of /pause."""

    mode: str = "abort"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False  # The older name of the mode "wait".


class SleepQuery(Struct):
    """The query of /sleep."""

    level: int = 1
    mode: str = "abort"


class ResetQuery(Struct):
    """The query of /reset_prefix_cache."""

    reset_running_requests: bool = False


class FromDiskBody(Struct):
    """The body of /update_weights_from_disk, which is SGLang's route."""

    model_path: str
    weight_version: str | None = None


class InitBody(Struct):
    """The body of /init_weight_transfer_engine."""

    init_info: Json


class UpdateBody(Struct):
    """The body of /update_weights."""

    update_info: Json


class FinishBody(Struct):
    """The optional body of /finish_weight_update."""

    weight_version: str | None = None


class LoadBody(Struct):
    """The body of /v1/load_lora_adapter."""

    lora_name: str
    lora_path: str
    load_inplace: bool = False  # Whether it may replace an adapter of the same name.


class UnloadBody(Struct):
    """The body of /v1/unload_lora_adapter."""

    lora_name: str


class AdminRoutes:
    """Translates each route to a method of the engine's `Admin`, which may be in another process."""

    def __init__(self, settings: ServerSettings, access: Access, serving: Callable[[], ServedLLM]) -> None:
        """`serving` returns the engine, or raises if it is starting or ending."""
        self._settings = settings
        self._access = access
        self._serving = serving
        self._threads = ThreadPoolExecutor(THREADS, "admin")

    def add_to(self, routes: FastAPI) -> None:
        reads = (self.is_paused, self.is_sleeping, self.weight_info, self.get_world_size, self.server_info)
        changes = (
            *(self.pause, self.resume, self.sleep, self.wake_up),
            *(self.reset_prefix_cache, self.reset_encoder_cache, self.update_weights_from_disk),
            *(self.init_weight_transfer_engine, self.shutdown_weight_transfer_engine),
            *(self.start_weight_update, self.update_weights, self.finish_weight_update),
        )
        for method, handlers in (("GET", reads), ("POST", changes)):
            for handler in handlers:
                routes.add_route(f"/{handler.__name__}", partial(self._answer, handler), [method])
        for handler in (self.load_lora_adapter, self.unload_lora_adapter):
            routes.add_route(f"/v1/{handler.__name__}", partial(self._answer, handler), ["POST"])

    async def load_lora_adapter(self, request: Request) -> Json:
        body = await self._body(request, LoadBody)
        if body.lora_name in self._settings.served_model_name:
            raise ApiError(400, f"{body.lora_name} is the model's own name.", "lora_name")
        await self._call("load_adapter", body.lora_name, body.lora_path, body.load_inplace)
        return {"message": "Adapter loaded"}

    async def unload_lora_adapter(self, request: Request) -> Json:
        name = (await self._body(request, UnloadBody)).lora_name
        if not await self._call("unload_adapter", name):
            raise ApiError(404, f"There is no adapter named {name!r:.200}.", "lora_name")
        return {"message": "Adapter unloaded"}

    async def pause(self, request: Request) -> Json:
        query = _query(request, PauseQuery)
        await self._call(
            "pause", "wait" if query.wait_for_inflight_requests else query.mode, query.clear_cache
        )
        return {"status": "paused"}

    async def resume(self, request: Request) -> Json:
        await self._call("resume")
        return {"status": "resumed"}

    async def is_paused(self, request: Request) -> Json:
        return {"is_paused": await self._call("is_paused")}

    async def sleep(self, request: Request) -> Json:
        query = _query(request, SleepQuery)
        await self._call("sleep", query.level, query.mode)
        return {"status": "sleeping", "level": query.level}

    async def wake_up(self, request: Request) -> Json:
        tags = request.query_params.getlist("tags") or None
        return {"status": "awake" if await self._call("wake_up", tags) else "sleeping", "tags": tags}

    async def is_sleeping(self, request: Request) -> Json:
        return {"is_sleeping": await self._call("is_sleeping")}

    async def reset_prefix_cache(self, request: Request) -> Json:
        await self._call("reset_prefix_cache", _query(request, ResetQuery).reset_running_requests)
        return {"success": True}

    async def reset_encoder_cache(self, request: Request) -> Json:
        """Do nothing. RL trainers call this after a weight update, which has already cleared every cache."""
        return {}

    async def update_weights_from_disk(self, request: Request) -> Json:
        body = await self._body(request, FromDiskBody)
        await self._call("update_weights_from_disk", body.model_path, body.weight_version)
        return {"success": True, "message": "Weights updated"}

    async def init_weight_transfer_engine(self, request: Request) -> Json:
        await self._call("init_weight_transfer_engine", (await self._body(request, InitBody)).init_info)
        return {"message": "Weight transfer initialized"}

    async def shutdown_weight_transfer_engine(self, request: Request) -> Json:
        await self._call("shutdown_weight_transfer_engine")
        return {"message": "Weight transfer shut down"}

    async def start_weight_update(self, request: Request) -> Json:
        await self._call("start_weight_update")
        return {"message": "Weight update started"}

    async def update_weights(self, request: Request) -> Json:
        await self._call("update_weights", (await self._body(request, UpdateBody)).update_info)
        return {"message": "Weights updated"}

    async def finish_weight_update(self, request: Request) -> Json:
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        body = await self._body(request, FinishBody) if has_body else FinishBody()
        await self._call("finish_weight_update", body.weight_version)
        return {"message": "Weight update finished"}

    async def weight_info(self, request: Request) -> Json:
        return {"weight_version": await self._call("weight_version")}

    async def get_world_size(self, request: Request) -> Json:
        """Report 1. Trainers size their process group by this, and one process receives for all ranks."""
        return {"world_size": 1}

    async def server_info(self, request: Request) -> Json:
        """Describe the server with those parts of vLLM's config that trainers read."""
        engine = self._serving().engine
        config = {
            "model_config": {
                "model": self._settings.model_name,
                "dtype": f"torch.{engine.spec.precision.dtype}",
                "max_model_len": engine.plan.limits.max_seq_len,
                "quantization": engine.spec.precision.published,
            },
            "parallel_config": {
                "tensor_parallel_size": engine.plan.shape.tp_size,
                "pipeline_parallel_size": engine.plan.shape.pp_size,
                "data_parallel_size": engine.options.dp_size,
            },
            "weight_transfer_config": {"backend": "nccl"},
            "lora_config": {"max_lora_rank": MAX_RANK, "max_loras": MAX_ADAPTERS},
        }
        return {"vllm_config": config}

    async def _answer(self, handler: Callable[[Request], Awaitable[Json]], request: Request) -> Response:
        self._access.check_operator(request)
        return json_response(await handler(request))

    async def _call(self, method: str, *arguments: Any) -> Any:
        call = partial(self._serving().engine.administer, method, *arguments)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call)
        except EngineError as error:
            raise ApiError(503, str(error)) from error

    async def _body(self, request: Request, kind: type[T]) -> T:
        try:
            limit = self._settings.body_limit(takes_images=False)
            return msgspec.json.decode(await read_body(request, limit), type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid: {error!s:.300}.") from error


def _query(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"The query is not valid: {error!s:.300}.") from error
