"""The methods that change a running engine, under vLLM's names, for `LLM` and the other Python classes."""

import asyncio
import functools
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from tp_engine.errors import InputError
from tp_engine.frontend.client import EngineClient
from tp_engine.lora.request import LoRARequest

P = ParamSpec("P")
T = TypeVar("T")


class AdminMethods:
    """The blocking form of the methods."""

    engine: EngineClient

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forget every cached prefix that no request holds, or also compute the running requests again."""
        self.engine.admin.reset_prefix_cache(reset_running_requests)
        return True

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Load the adapter at the request's `lora_path`, under its `lora_name`."""
        if not isinstance(lora_request, LoRARequest):
            raise InputError(f"lora_request must be a LoRARequest, not {type(lora_request).__name__}.")
        self.engine.admin.load_adapter(lora_request.lora_name, os.fspath(lora_request.lora_path))
        return True

    def remove_lora(self, lora_name: str) -> bool:
        """Unload an adapter, and return whether it was loaded. Its open requests still finish."""
        if not isinstance(lora_name, str):
            raise InputError("remove_lora takes the adapter's name. The engine does not use lora_int_id.")
        return self.engine.admin.unload_adapter(lora_name)

    def list_loras(self) -> set[str]:
        return {adapter.name for adapter in self.engine.spec.adapters if adapter.name}

    def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Make new requests wait. `mode` is "abort", "wait" or "keep", for the requests that are running."""
        self.engine.admin.pause(mode, clear_cache)

    def resume_generation(self) -> None:
        self.engine.admin.resume()

    def is_paused(self) -> bool:
        return self.engine.admin.is_paused()

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """End the ranks, which frees all their memory. Requests wait until `wake_up`."""
        self.engine.admin.sleep(level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Start the ranks again. With `tags`, that happens once "weights" and "kv_cache" are both woken."""
        self.engine.admin.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self.engine.admin.is_sleeping()

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], weight_version: str | None = None
    ) -> None:
        """Replace the weights with those of a Hugging Face folder, on every rank and replica or on none."""
        self.engine.admin.update_weights_from_disk(os.fspath(model_path), weight_version)

    def init_weight_transfer_engine(self, request: Mapping[str, Any]) -> None:
        """Join the trainer's process group that `request["init_info"]` describes."""
        self.engine.admin.init_weight_transfer_engine(request.get("init_info"))

    def shutdown_weight_transfer_engine(self) -> None:
        self.engine.admin.shutdown_weight_transfer_engine()

    def start_weight_update(self) -> None:
        self.engine.admin.start_weight_update()

    def update_weights(self, request: Mapping[str, Any]) -> None:
        """Receive the tensors that `request["update_info"]` lists, while the trainer broadcasts them."""
        self.engine.admin.update_weights(request.get("update_info"))

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        """Switch to all the tensors that were received since `start_weight_update`, at once."""
        self.engine.admin.finish_weight_update(weight_version)

    def get_weight_version(self) -> str:
        return self.engine.admin.weight_version()


def _on_a_thread(
    method: Callable[Concatenate[AdminMethods, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await asyncio.to_thread(method, self, *arguments, **keywords)

    return call


class AsyncAdminMethods:
    """The same methods as coroutines."""

    reset_prefix_cache = _on_a_thread(AdminMethods.reset_prefix_cache)
    add_lora = _on_a_thread(AdminMethods.add_lora)
    remove_lora = _on_a_thread(AdminMethods.remove_lora)
    list_loras = _on_a_thread(AdminMethods.list_loras)
    pause_generation = _on_a_thread(AdminMethods.pause_generation)
    resume_generation = _on_a_thread(AdminMethods.resume_generation)
    is_paused = _on_a_thread(AdminMethods.is_paused)
    sleep = _on_a_thread(AdminMethods.sleep)
    wake_up = _on_a_thread(AdminMethods.wake_up)
    is_sleeping = _on_a_thread(AdminMethods.is_sleeping)
    update_weights_from_disk = _on_a_thread(AdminMethods.update_weights_from_disk)
    init_weight_transfer_engine = _on_a_thread(AdminMethods.init_weight_transfer_engine)
    shutdown_weight_transfer_engine = _on_a_thread(AdminMethods.shutdown_weight_transfer_engine)
    start_weight_update = _on_a_thread(AdminMethods.start_weight_update)
    update_weights = _on_a_thread(AdminMethods.update_weights)
    finish_weight_update = _on_a_thread(AdminMethods.finish_weight_update)
    get_weight_version = _on_a_thread(AdminMethods.get_weight_version)
