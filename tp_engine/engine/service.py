"""The leader's main loop, like vLLM's `EngineCoreProc`: it takes the front's commands between steps.

When there is no work, it lets the followers sleep.
"""

import gc
from dataclasses import replace
from weakref import WeakValueDictionary

from tp_engine.engine.adapter_slots import WriteAdapter
from tp_engine.engine.channel import Channel
from tp_engine.engine.handshake import Start
from tp_engine.engine.leader import Leader
from tp_engine.engine.pipeline import all_ranks
from tp_engine.engine.profiling import Profile
from tp_engine.engine.ranks import unknown_command
from tp_engine.engine.startup import Loaded
from tp_engine.errors import EngineError
from tp_engine.kv_cache.events import ChangeLog
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.messages import (
    AdapterAnswer,
    Cancel,
    ClearCache,
    Command,
    LoadAdapter,
    ProfilerAction,
    ProfilerAnswer,
    ProfilerCommand,
    Progress,
    Request,
    StartProfile,
    StopProfile,
    Vocabulary,
    Withdraw,
    Withdrawn,
)
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence, SharedPrompt
from tp_engine.spec_decode.policy import Speculator
from tp_engine.structured_output.mask_process import Setup
from tp_engine.structured_output.masks import Grammars

# How long to wait before the followers sleep, since a new request often comes at once.
LINGER_SECONDS = 0.005


class Service:
    """Connects the socket to the step loop. Commands take effect only between steps."""

    def __init__(self, start: Start, loaded: Loaded, channel: Channel) -> None:
        options = start.options
        plan = loaded.plan
        self.ranks = all_ranks(loaded.control, loaded.runner)
        self.spec = start.spec
        self.options = options
        self.channel = channel
        pool = PagePool(plan.pages, plan.host_pages)
        if options.kv_events or options.dp_size > 1:
            pool.changes = ChangeLog(pool, with_contents=options.kv_events is not None)
        self.scheduler = Scheduler(
            plan.limits,
            pool,
            start.stats,
            host_state_slots=plan.host_state_slots,
            reuse=options.enable_kv_cache_reuse,
            chunking=options.enable_chunked_context,
            reserve=options.scheduler_policy == "guaranteed_no_evict",
            stages=plan.shape.pp_size,
            record_memory=loaded.memory.record if loaded.memory else None,
        )
        on_gpu = loaded.runner.ops.device.type == "cuda"
        self.leader = Leader(
            self.scheduler,
            self.ranks,
            channel.send,
            speculator=_speculator(start, loaded),
            faults=options.faults,
            overlap=on_gpu if options.overlap_steps is None else options.overlap_steps,
        )
        self._prompts: WeakValueDictionary[int, SharedPrompt] = WeakValueDictionary()  # By `prompt_id`.
        self._capture_failures = loaded.capture_failures
        self._profile: Profile | None = None

    def run(self) -> None:
        """Serve until the front closes the socket."""
        gc.freeze()  # A full collection would walk all of torch, in the middle of a step.
        try:
            self.leader.note(self._capture_failures, "run every step without a graph")
            if self.options.enable_nvtx:
                self._mark_nvtx_ranges()
            while True:
                if self.leader.is_idle and not self.channel.has_message(LINGER_SECONDS):
                    self.ranks.rest()
                    self._handle(self.channel.receive_commands())
                while self.channel.has_message():
                    self._handle(self.channel.receive_commands())
                if not self.leader.is_idle:
                    self.leader.step()
                    if self._profile:
                        self._profile.follow_steps()
        except (EOFError, ConnectionError):
            return
        finally:
            if self.leader.grammars:
                self.leader.grammars.close()

    def _handle(self, commands: list[Command]) -> None:
        for command in commands:
            match command:
                case Request():
                    self.scheduler.add(Sequence(command, self._shared_prompt(command)))
                case Cancel(id):
                    self.scheduler.remove(id)
                case Withdraw(ids):
                    for id in ids:
                        self.scheduler.remove(id)
                    self.channel.send(Withdrawn(ids))
                case Vocabulary(tokenizer_json):
                    setup = Setup(tokenizer_json, self.spec.arch.vocab_size, self.spec.eos_ids)
                    self.leader.grammars = Grammars(setup, self.scheduler)
                case ClearCache(number):
                    self.scheduler.reset_prefix_cache(number)
                case LoadAdapter():
                    self._load_adapter(command)
                case StartProfile(stem):
                    self._profile = Profile(self.ranks, self.leader.stats, self.options, stem)
                    self.channel.send(ProfilerAnswer(self._profile.error))
                case StopProfile():
                    self.channel.send(ProfilerAnswer(self._stop_profile()))
                case _:
                    raise unknown_command(command)
        if self.leader.is_idle:  # No step will tell the front that the pages have returned.
            self.leader.report(Progress())

    def _load_adapter(self, command: LoadAdapter) -> None:
        failures = self.ranks.run(
            WriteAdapter(command.number, replace(self.spec, adapters=(command.adapter,)))
        )
        error = failures[0].cause if failures else None
        if not command.is_replay:
            self.channel.send(AdapterAnswer(error))
        elif error:
            raise EngineError(f"the adapter {command.adapter.name} could not be loaded again: {error}")

    def _stop_profile(self) -> str | None:
        """End the profile, and return the reason if its traces are missing."""
        profile, self._profile = self._profile, None
        if profile is None:
            return "the ranks that held it have been replaced"
        profile.end()
        return profile.error

    def _mark_nvtx_ranges(self) -> None:
        failures = self.ranks.run(ProfilerCommand(ProfilerAction.MARK_NVTX))
        self.leader.note(failures, "go on without NVTX ranges")

    def _shared_prompt(self, request: Request) -> SharedPrompt | None:
        """The prompt that this request shares with its sibling choices, if it has a `prompt_id`."""
        if request.prompt_id is None:
            return None
        prompt = self._prompts.get(request.prompt_id) or SharedPrompt(request)
        self._prompts[request.prompt_id] = prompt
        return prompt


def _speculator(start: Start, loaded: Loaded) -> Speculator | None:
    """Build the speculator that the plan has room for, or None if there is no speculation."""
    max_drafts = loaded.plan.limits.draft_tokens
    is_fixed = start.options.num_draft_tokens is not None
    return Speculator(loaded.runner.shard.drafter, max_drafts, is_fixed) if max_drafts else None
