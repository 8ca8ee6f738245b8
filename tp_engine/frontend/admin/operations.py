"""The operations that change a running engine, which the admin routes and the Python methods both call.

Sleep mode stops every replica's world, which is all of its ranks. A weight update makes a new `ModelSpec` and
starts every replica's world with it, while requests wait at the gate. If any fails to start, the old spec is
started again. So an update takes effect everywhere or nowhere, and no cache survives it.
"""

import logging
import math
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tp_engine.checkpoints.hf.adapters import CONFIG, WEIGHT_FILES
from tp_engine.checkpoints.hf.published import declared_shapes
from tp_engine.checkpoints.hub import locate_files
from tp_engine.config import EngineOptions
from tp_engine.declarations.adapters import Adapter
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import EngineError, InputError, TpEngineError
from tp_engine.frontend.admin import adapter_slots
from tp_engine.frontend.admin.private_files import PrivateFiles
from tp_engine.frontend.admin.trainer import InitInfo, Trainer, UpdateInfo, checked
from tp_engine.frontend.replicas.gate import PauseMode
from tp_engine.frontend.supervisor.supervisor import Supervisor
from tp_engine.messages import NEEDS_NEW_SCALES

log = logging.getLogger("tp_engine")

SLEEP_TAGS = frozenset({"weights", "kv_cache"})
MAX_NAME_LENGTH = 256
START_TRIES = 3  # A rank may be lost while it loads, through no fault of the weights.
# Besides twice the model's own, for what a trainer has and the engine does not load, such as an audio tower.
SPARE_ELEMENTS = 2**30
Run = Callable[[Callable[[], Coroutine[Any, Any, Any]]], Any]  # Runs a coroutine on the supervisor's loop.


class Version(NamedTuple):
    """One version of the weights, with the label that the trainer gave it."""

    spec: ModelSpec
    label: str


@dataclass
class Transfer:
    """An update from a trainer that has been started and not finished."""

    folder: Path
    files: list[Path] = field(default_factory=list)


class Admin:
    """Changes a running engine. Any thread may call its methods, which block, and take turns."""

    def __init__(
        self,
        supervisor: Supervisor,
        run: Run,
        options: EngineOptions,
        spec: ModelSpec,
        on_new_spec: Callable[[ModelSpec], None],
    ) -> None:
        self._supervisor = supervisor
        self._run_on_loop = run
        self._options = options
        self._on_new_spec = on_new_spec
        self._files = PrivateFiles()
        self._lock = threading.RLock()
        self._version = Version(spec, "default")
        self._unproved: Version | None = None  # An update that came while the engine slept.
        self._adapters = dict(enumerate(spec.adapters, start=1))  # Those that requests may name, by id.
        self._adapter_copies: set[Path] = set()
        self._is_paused = False
        self._sleeping: frozenset[str] = frozenset()  # The tags that have not been woken.
        self._trainer_lock = threading.RLock()  # It is taken before `_lock`.
        self._trainer: Trainer | None = None
        self._transfer: Transfer | None = None

    def close(self) -> None:
        if trainer := self._trainer:
            trainer.close()
        self._files.close()

    # Pausing

    def is_paused(self) -> bool:
        return self._is_paused

    def pause(self, mode: str = "abort", clear_cache: bool = True) -> None:
        with self._requests_held(checked("mode", mode, PauseMode)):
            self._is_paused = True
            if clear_cache:
                self._call(self._supervisor.clear_prefix_cache)

    def resume(self) -> None:
        with self._lock:
            self._is_paused = False
            self._open_gate_unless_held()

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> None:
        if not reset_running_requests:
            self._call(self._supervisor.clear_prefix_cache)
            return
        with self._requests_held(PauseMode.KEEP):
            self._call(self._supervisor.clear_prefix_cache)

    # Sleeping

    def is_sleeping(self) -> bool:
        return bool(self._sleeping)

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        if level not in (1, 2):
            raise InputError("level must be 1 or 2. To stop generating and keep the memory, pause instead.")
        self._check_replaceable()
        with self._requests_held(checked("mode", mode, PauseMode)):
            self._sleeping = SLEEP_TAGS
            self._run(self._supervisor.stop_worlds)
        log.info("the engine is asleep, and requests wait until it is woken")

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Wake what the tags name, and return whether all is awake. Nothing is loaded before then."""
        woken = set(checked("tags", tags or [], list[Literal["weights", "kv_cache"]])) or SLEEP_TAGS
        with self._lock:
            if not self._sleeping or self._sleeping - woken:
                self._sleeping -= woken
                return not self._sleeping
            with self._requests_held(PauseMode.WAIT):
                unproved, self._unproved = self._unproved, None
                if unproved:
                    self._switch_to(unproved)
                else:
                    self._start(self._version.spec, is_new=False)
            return True

    # New weights

    def weight_version(self) -> str:
        return self._version.label

    def update_weights_from_disk(self, model_path: str, weight_version: str | None = None) -> None:
        self._check_replaceable()
        label = checked("weight_version", weight_version or "", str)
        with self._lock:
            path = checked("model_path", model_path, str)
            spec = self._files.copy_of_model(path, self._newest.spec, self._options, self._supervisor.size)
            self._update(spec, label)

    def init_weight_transfer_engine(self, init_info: Any) -> None:
        self._check_replaceable()
        info = checked("init_info", init_info, InitInfo)
        if (info.rank_offset, info.world_size) != (1, 2):
            raise InputError(
                "rank_offset must be 1 and world_size 2. One process receives the weights for all the ranks, "
                "so the group has only that process and the trainer."
            )
        if self._version.spec.precision.published:
            raise InputError("The model's files are quantized, so it cannot take a trainer's tensors.")
        info.backend = info.backend or ("nccl" if self._supervisor.is_on_gpus else "gloo")
        self.shutdown_weight_transfer_engine()
        with self._trainer_lock, self._leaving_on_error():
            self._trainer = Trainer()
            self._trainer.join(info)

    def shutdown_weight_transfer_engine(self) -> None:
        if trainer := self._trainer:
            trainer.close()  # This ends a call that is waiting for a trainer that has gone.
        with self._trainer_lock:
            self._trainer = None
            self._drop_transfer()

    def start_weight_update(self) -> None:
        with self._trainer_lock:
            if self._trainer is None:
                raise InputError("No trainer has joined. Call init_weight_transfer_engine first.")
            self._drop_transfer()
            with self._files.new_folder() as folder:
                self._transfer = Transfer(folder)

    def update_weights(self, update_info: Any) -> None:
        with self._trainer_lock, self._leaving_on_error():
            transfer = self._started_transfer()
            assert self._trainer is not None
            info = checked("update_info", update_info, UpdateInfo)
            stem = transfer.folder / str(len(transfer.files))
            transfer.files += self._trainer.receive(info, stem, self._max_elements)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        label = checked("weight_version", weight_version or "", str)
        with self._trainer_lock, self._lock:
            transfer = self._started_transfer()
            try:
                if transfer.files:
                    digests = self._supervisor.digests
                    self._update(self._files.with_tensors(transfer.files, self._newest.spec, digests), label)
            finally:
                self._drop_transfer()

    @property
    def _newest(self) -> Version:
        return self._unproved or self._version

    @cached_property
    def _max_elements(self) -> int:
        shapes = declared_shapes(replace(self._version.spec.arch, encoded_drafter=None))
        return 2 * sum(map(math.prod, shapes.values())) + SPARE_ELEMENTS

    def _started_transfer(self) -> Transfer:
        if self._transfer is None:
            raise InputError("No update is under way. Call start_weight_update first.")
        return self._transfer

    def _drop_transfer(self) -> None:
        if self._transfer:
            self._files.remove(self._transfer.folder)
        self._transfer = None

    @contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """Leave the trainer's group if the block fails, so that half an update can never be finished."""
        try:
            yield
        except BaseException:
            self.shutdown_weight_transfer_engine()
            raise

    def _update(self, spec: ModelSpec, label: str) -> None:
        version = Version(spec, label or self._newest.label)
        if self._sleeping:
            if self._unproved:
                self._files.remove(self._unproved.spec.path)
            self._unproved = version
            return
        with self._requests_held(PauseMode.WAIT):
            self._switch_to(version)

    # Adapters

    def load_adapter(self, name: str, path: str, may_replace: bool = False) -> None:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
            raise InputError(f"lora_name must be 1 to {MAX_NAME_LENGTH} printable characters.")
        source = locate_files(
            checked("lora_path", path, str), [CONFIG, WEIGHT_FILES[0]], self._options.download_dir, None
        )
        with self._lock:
            if self._sleeping:
                raise InputError("The engine is asleep. Wake it before you load an adapter.")
            if not may_replace and len(self._without(name)) < len(self._adapters):
                raise InputError(
                    f"An adapter named {name} is loaded already. Unload it, or give load_inplace."
                )
            adapter = self._files.copy_of_adapter(name, source, self._version.spec)
            self._adapter_copies.add(adapter.path)
            try:
                self._adapters = self._without(name) | {self._place(adapter): adapter}
                self._publish()
            finally:
                self._remove_unused_copies()

    def unload_adapter(self, name: str) -> bool:
        """Return whether there was such an adapter. Its open requests finish, and then its id is free."""
        with self._lock:
            was_loaded = len(self._without(name)) < len(self._adapters)
            self._adapters = self._without(name)
            self._publish()
            return was_loaded

    def _without(self, name: str) -> dict[int, Adapter]:
        return {number: adapter for number, adapter in self._adapters.items() if adapter.name != name}

    def _place(self, adapter: Adapter) -> int:
        """Give the adapter to every rank, and return its id."""
        supervisor = self._supervisor
        spec = self._version.spec
        taken = self._adapters.keys() | self._call(supervisor.adapters_in_use)
        free = [number for number in range(1, len(spec.adapters) + 1) if number not in taken]
        if number := adapter_slots.fitting_slot(spec, adapter, free):
            try:
                self._run(lambda: supervisor.write_adapter(number, adapter))
            except InputError as error:
                if NEEDS_NEW_SCALES not in str(error):
                    raise
            else:
                return number
        self._check_replaceable()
        # New ranks compute the KV cache's scales from all the weights. Those of fp8 leave no room for more.
        limits = supervisor.plan.limits
        has_room = limits.kv_dtype == "float16" and not spec.arch.attends_without_a_norm
        may_be_slot = has_room or not limits.has_kv_scales
        spec, numbers = adapter_slots.with_room_for(spec, adapter, free, may_be_slot)
        with self._requests_held(PauseMode.KEEP):
            written = supervisor.written_adapters
            supervisor.written_adapters = {slot: it for slot, it in written.items() if slot not in numbers}
            self._switch_to(self._version._replace(spec=spec))
        return numbers[0]

    def _remove_unused_copies(self) -> None:
        needed = (*self._version.spec.adapters, *self._supervisor.written_adapters.values())
        for folder in self._adapter_copies - {adapter.path for adapter in needed}:
            self._adapter_copies.remove(folder)
            self._files.remove(folder)

    def _publish(self) -> None:
        """Show requests the present weights and adapters. The supervisor refuses those that name others."""
        spec = adapter_slots.as_requests_see_it(self._version.spec, self._adapters)
        loads = {number: it.load_id for number, it in enumerate(spec.adapters, start=1)}
        # On the supervisor's thread, so that a request that was submitted earlier is still admitted.
        self._call(lambda: setattr(self._supervisor, "adapter_loads", loads))
        self._on_new_spec(spec)

    # Replacing the worlds

    def _switch_to(self, new: Version) -> None:
        """Start every replica with a new version, or else with the old one again, and raise why."""
        old = self._version
        self._run(self._supervisor.stop_worlds)
        written, self._supervisor.written_adapters = self._supervisor.written_adapters, {}
        new = new._replace(spec=adapter_slots.with_written(new.spec, written))
        try:
            self._start(new.spec, is_new=True)
        except TpEngineError as error:
            self._supervisor.written_adapters = written
            if new.spec.path != old.spec.path:
                self._files.remove(new.spec.path)
            problem = f"The change was not made: {str(error).rstrip('.')}."
            try:
                self._start(old.spec, is_new=False)
            except TpEngineError as second:
                self._sleeping = SLEEP_TAGS
                raise EngineError(
                    f"{problem} The engine is asleep, since it failed again: {second}"
                ) from error
            raise (InputError if isinstance(error, InputError) else EngineError)(problem) from error
        self._version = new
        self._publish()
        if new.spec.path != old.spec.path:
            self._files.remove(old.spec.path)
            log.info("every replica has the new weights, of version %r", new.label)

    def _start(self, spec: ModelSpec, is_new: bool) -> None:
        self._run(lambda: self._supervisor.start_worlds(spec, is_new, START_TRIES))
        self._sleeping = frozenset()

    def _check_replaceable(self) -> None:
        if not self._supervisor.can_restart:
            raise InputError(
                "This starts new ranks, and ranks under your own mpirun cannot be replaced. "
                "Leave out mpirun, and give tp_size."
            )

    @contextmanager
    def _requests_held(self, mode: PauseMode) -> Iterator[None]:
        """Run a block while no replica has a request."""
        with self._lock:
            try:
                self._run(lambda: self._supervisor.gate.close(mode))
                yield
            finally:
                self._open_gate_unless_held()

    def _open_gate_unless_held(self) -> None:
        if not (self._is_paused or self._sleeping):
            self._call(self._supervisor.gate.open)

    def _run(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        return self._run_on_loop(lambda: self._supervisor.while_running(work))

    def _call(self, function: Callable[[], Any]) -> Any:
        async def work() -> Any:
            return function()

        return self._run(work)
