"""One replica's unfinished requests: it sends them to the leader, and applies the tokens that come back."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from tp_engine.config import EngineOptions
from tp_engine.declarations.buffers import Limits
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import Job, why_it_cannot_fit
from tp_engine.frontend.replicas.router import PrefixIndex, prefix_hashes
from tp_engine.frontend.supervisor.restart_policy import RestartPolicy
from tp_engine.frontend.supervisor.suspects import CANARY
from tp_engine.frontend.supervisor.world import World
from tp_engine.messages import (
    Cancel,
    ClearCache,
    Command,
    Progress,
    Request,
    RequestParams,
    Vocabulary,
    Withdraw,
)


@dataclass(eq=False)
class Bundle:
    """A group of jobs that always stay on the same replica, so that they cannot crash more than one.

    It holds all the prompts of an HTTP request, or one prompt of a batch. A job's choices are never separated
    either, since one of them computes the prompt logprobs for all.
    """

    jobs: list[Job]
    score: int = 0  # Its suspicion score when it last left a replica. See suspects.py.

    @property
    def open_choices(self) -> list[Choice]:
        return [choice for job in self.jobs for choice in job.open_choices]

    def fail(self, error: str) -> None:
        """Finish every open choice with an error. Use it only for a bundle that no replica has."""
        for choice in self.open_choices:
            choice.finish("error", error)


class OpenRequests:
    """The unfinished choices of one replica, with the tokens from which a new world can resume them.

    A choice is either "held" in the frontend or has been sent to the world. Every choice that is added
    finishes exactly once, unless it is taken out again with its bundle.
    """

    def __init__(
        self, options: EngineOptions, policy: RestartPolicy, tokenizer_json: Callable[[], str]
    ) -> None:
        self.choices: dict[int, Choice] = {}
        self.prefixes = PrefixIndex()
        self._options = options
        self._policy = policy
        self._suspects = policy.suspects
        self._tokenizer_json = tokenizer_json
        self._bundles: dict[int, Bundle] = {}  # By the ids of their open choices, oldest first.
        self._world: World | None = None
        self._limits: Limits | None = None  # Of the latest world.
        self._world_has_vocabulary = False
        self._is_withdrawing = False
        self._is_recalling = False
        self._cache_resets = 0

    @property
    def users_choices(self) -> list[Choice]:
        return [choice for id, choice in self.choices.items() if id != CANARY]

    # The connection to the world.

    def attach(self, world: World, limits: Limits) -> None:
        """Start using a new world. `release` then sends it the held requests."""
        self._world = world
        self._limits = limits
        self._world_has_vocabulary = False
        self._is_withdrawing = False
        if self._cache_resets:
            self._send([ClearCache(self._cache_resets)])

    def detach(self) -> None:
        """Forget the world. The mirror of its prefix cache stays, since the next world may inherit it."""
        self._world = None
        self.choices.pop(CANARY, None)
        for choice in self.choices.values():
            choice.history.recoveries += 1

    def clear_cache(self) -> None:
        self._cache_resets += 1
        self._send([ClearCache(self._cache_resets)])
        self.prefixes.mirror.clear()

    def release(self) -> None:
        """Send the world the held requests, except those that must wait while suspects are tried."""
        if self._world is None or self._is_recalling:
            return
        commands: list[Command] = []
        while released := self._suspects.release():
            for id in released:
                commands += self._commands_to_start(id)
        self._send(commands)
        self._world.owes_progress = bool(self._suspects.in_world)

    def began(self, ids: list[int]) -> None:
        """Record that a step has begun with these requests, some of which are new to the batch."""
        self._suspects.began(ids)
        now = time.monotonic()
        for choice in self._open(ids):
            choice.history.scheduled_at = choice.history.scheduled_at or now

    def apply(self, progress: Progress) -> None:
        """Give each choice its output from a committed step, and cancel those that hit a stop string."""
        self._policy.stepped(progress.ids)
        if progress.cache_changes:
            self.prefixes.mirror.apply(progress.cache_changes)
        for id, count in progress.cached_tokens.items():
            if choice := self.choices.get(id):
                choice.output.cached_tokens = count
        for id, scores in progress.prompt_logprobs.items():
            if choice := self.choices.get(id):
                choice.add_prompt_scores(scores)
        for choice in self._open(progress.preempted):
            choice.history.preemptions += 1
        for choice in self._open(progress.failure.requests if progress.failure else ()):
            choice.history.recoveries += 1
        stopped = []
        for place, (id, token) in enumerate(zip(progress.ids, progress.tokens, strict=True)):
            choice = self.choices.get(id)
            if choice and choice.add(token, progress.logprobs.get(place)):
                self._finish(id, "stop")
                stopped.append(id)
        self._send([Cancel(id) for id in stopped])
        for finish in progress.finished:
            if finish.pooled and (choice := self.choices.get(finish.id)):
                choice.pooled = finish.pooled
            self._finish(finish.id, finish.reason.value, finish.error)

    # Adding and removing requests.

    def add(self, bundle: Bundle) -> None:
        """Hold a bundle's choices until the next `release`."""
        for choice in bundle.open_choices:
            self.choices[choice.id] = choice
            choice.history.submitted_at = choice.history.submitted_at or time.monotonic()
            self._bundles[choice.id] = bundle
            self._suspects.add(choice.id, bundle.score)

    def would_fit(self, bundle: Bundle) -> bool:
        """Return whether the bundle fits this replica's context without any output being cut short."""
        firsts = (choice for job in bundle.jobs for choice in job.open_choices[:1])
        return all(self._problem_with(choice.request) is None for choice in firsts)

    def prefix_hashes(self, choice: Choice) -> list[bytes]:
        """Return the hashes of the pages that a choice could find in this replica's prefix cache."""
        assert self._limits is not None
        return prefix_hashes(choice.resumed(), self._limits) if self._options.enable_kv_cache_reuse else []

    def take_held(self, suspects_too: bool) -> list[Bundle]:
        """Remove and return the bundles that have no choice in the world."""
        held = self._suspects.held
        may_go = held if suspects_too else set(filter(self._suspects.may_move, held))
        return [self._take(bundle) for bundle in self._whole_bundles(may_go)]

    def withdraw_unstarted(self, most: int, is_wanted: Callable[[Bundle], bool]) -> None:
        """Ask the leader to give back up to `most` of the newest choices that it has not scheduled yet."""
        if self._is_withdrawing or self._is_recalling:
            return
        newest = islice(filter(self._suspects.is_queued, reversed(self._bundles)), most)
        bundles = filter(is_wanted, self._whole_bundles(set(newest)))
        if ids := [choice.id for bundle in bundles for choice in bundle.open_choices]:
            self._is_withdrawing = True
            self._send([Withdraw(ids)])

    def take_withdrawn(self, ids: list[int]) -> list[Bundle]:
        """Remove and return the bundles that the leader has given back. No more tokens can come for them."""
        self._is_withdrawing = False
        return [self._take(bundle) for bundle in self._whole_bundles(set(ids))]

    def recall(self) -> bool:
        """Ask the leader to give back every request, and return whether no more tokens can come.

        Call it until that is so, and then call `take_recalled`. Nothing is sent to the world in between.
        """
        if self._world is None:
            return True
        if not (self._is_recalling or self._is_withdrawing):
            self._is_recalling = True
            self._is_withdrawing = True
            self._send([Withdraw(sorted(self._suspects.in_world - {CANARY}))])
        return not self._is_withdrawing

    def take_recalled(self) -> list[Bundle]:
        self._is_recalling = False
        return [self._take(bundle) for bundle in self._bundles_of(self._bundles)]

    def cancel(self, choices: Iterable[Choice], reason: str = "cancelled") -> None:
        own = [choice.id for choice in choices if choice.id in self.choices]
        self._send([Cancel(id) for id in own if id in self._suspects.in_world])
        for id in own:
            self._finish(id, reason)

    def fail(self, ids: Iterable[int], error: str) -> None:
        """Fail these choices, and every other choice in their bundles."""
        for bundle in self._bundles_of(ids):
            for choice in bundle.open_choices:
                self._finish(choice.id, "error", error)

    def _open(self, ids: Iterable[int]) -> Iterator[Choice]:
        return filter(None, map(self.choices.get, ids))

    def _bundles_of(self, ids: Iterable[int]) -> list[Bundle]:
        """Return the distinct bundles of these choices, oldest first."""
        return list(dict.fromkeys(self._bundles[id] for id in sorted(ids) if id in self._bundles))

    def _whole_bundles(self, ids: set[int]) -> list[Bundle]:
        """Return the bundles whose open choices are all in `ids`, oldest first."""
        return [it for it in self._bundles_of(ids) if all(choice.id in ids for choice in it.open_choices)]

    def _take(self, bundle: Bundle) -> Bundle:
        ids = [choice.id for choice in bundle.open_choices]
        bundle.score = max(map(self._suspects.score, ids))
        for id in ids:
            del self.choices[id]
            del self._bundles[id]
            self.prefixes.remove_prompt(id)
            self._suspects.remove(id)
        return bundle

    def _commands_to_start(self, id: int) -> list[Command]:
        """Return the commands that start a request. If it does not fit this world, fail it instead."""
        assert self._limits is not None
        if id == CANARY:
            room = 0 if self._limits.is_pooling else self._limits.max_seq_len - 1
            self.choices[id] = _canary(min(self._suspects.canary_tokens, room))
        request = self._fitted(self.choices[id])
        if problem := self._problem_with(request):
            self._finish(id, "error", problem)
            return []
        if request.grammar and not self._world_has_vocabulary:
            self._world_has_vocabulary = True
            return [Vocabulary(self._tokenizer_json()), request]
        return [request]

    def _fitted(self, choice: Choice) -> Request:
        """Return the request to resume, with its max_len clipped to this world's context.

        It is never clipped below its min_tokens, or below one more token.
        """
        assert self._limits is not None
        request = choice.resumed()
        context = self._limits.max_seq_len
        if request.max_len > context:
            shortest = max(len(request.tokens) + 1, request.prompt_len + request.params.min_tokens)
            return replace(request, max_len=max(context, shortest))
        return request

    def _problem_with(self, request: Request) -> str | None:
        assert self._limits is not None
        return why_it_cannot_fit(request.prompt_len, request.max_len, self._limits, self._options)

    def _send(self, commands: list[Command]) -> None:
        if commands and self._world:
            self._world.send(commands)

    def _finish(self, id: int, reason: str, error: str | None = None) -> None:
        """Finish a choice, unless it is finished already, as when a cancellation races with the leader."""
        if choice := self.choices.pop(id, None):
            self._bundles.pop(id, None)
            self._policy.ended(id, is_complete=reason in ("stop", "length"))
            self.prefixes.remove_prompt(id)
            choice.finish(reason, error)


def _canary(tokens: int) -> Choice:
    """Make the canary, a harmless request that tests whether a world can run at all.

    Its tokens are random, so that speculation cannot guess them and each takes a step.
    """
    params = RequestParams(temperature=100)
    request = Request(id=CANARY, tokens=[0], prompt_len=1, max_len=1 + tokens, params=params, seed=0)
    return Choice(request, index=0, detokenizer=None)
