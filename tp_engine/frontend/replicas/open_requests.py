"""The requests that one replica has been given, and what passes between them and its world."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from tp_engine.config import EngineOptions
from tp_engine.declarations.buffers import Limits
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import Job, why_it_cannot_fit
from tp_engine.frontend.replicas.router import PrefixIndex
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
    """Jobs that stay together on one replica, so that they cannot crash more than one.

    It holds all the prompts of an HTTP request, or one prompt of a batch. A job's choices are never parted
    either, since one of them scores the prompt for all.
    """

    jobs: list[Job]
    score: int = 0  # How far lost worlds had made it suspect when it last left a replica.

    @property
    def open_choices(self) -> list[Choice]:
        return [choice for job in self.jobs for choice in job.open_choices]

    def fail(self, error: str) -> None:
        """For a bundle that no replica has."""
        for choice in self.open_choices:
            choice.finish("error", error)


class OpenRequests:
    """Keeps each choice's tokens, so a new world can go on where a lost one stopped.

    Every choice that is added either finishes exactly once, or is taken out again with its bundle.
    """

    def __init__(
        self, options: EngineOptions, policy: RestartPolicy, tokenizer_json: Callable[[], str]
    ) -> None:
        self.choices: dict[int, Choice] = {}
        self.prefixes = PrefixIndex()  # What the world has probably cached.
        self._options = options
        self._policy = policy
        self._suspects = policy.suspects
        self._tokenizer_json = tokenizer_json
        self._bundles: dict[int, Bundle] = {}  # By the ids of their open choices, oldest first.
        self._world: World | None = None
        self._limits: Limits | None = None  # Of the latest world.
        self._world_has_vocabulary = False
        self._is_withdrawing = False

    # Their world.

    def attach(self, world: World, limits: Limits, prefixes: PrefixIndex) -> None:
        self.prefixes = prefixes
        self._world = world
        self._limits = limits
        self._world_has_vocabulary = False
        self._is_withdrawing = False

    def detach(self) -> None:
        self._world = None
        self.choices.pop(CANARY, None)
        self.prefixes.clear()

    def clear_cache(self) -> None:
        self._send([ClearCache()])
        self.prefixes.clear()

    def release(self) -> None:
        """Send the world the held requests that the policy lets in."""
        if self._world is None:
            return
        commands: list[Command] = []
        while released := self._suspects.release():
            for id in released:
                commands += self._commands_to_start(id)
        self._send(commands)
        self._world.owes_progress = bool(self._suspects.in_world)

    def apply(self, progress: Progress) -> None:
        """Hand out what a step committed."""
        self._policy.stepped(progress.ids)
        for id, count in progress.cached_tokens.items():
            if choice := self.choices.get(id):
                choice.output.cached_tokens = count
        for id, scores in progress.prompt_logprobs.items():
            if choice := self.choices.get(id):
                choice.add_prompt_scores(scores)
        stopped = []
        for place, (id, token) in enumerate(zip(progress.ids, progress.tokens, strict=True)):
            choice = self.choices.get(id)
            if choice and choice.add(token, progress.logprobs.get(place)):
                self._finish(id, "stop")
                stopped.append(id)
        self._send([Cancel(id) for id in stopped])
        for finish in progress.finished:
            self._finish(finish.id, finish.reason.value, finish.error)

    # Coming and going.

    def add(self, bundle: Bundle) -> None:
        for choice in bundle.open_choices:
            self.choices[choice.id] = choice
            self._bundles[choice.id] = bundle
            self._suspects.add(choice.id, bundle.score)

    def would_fit(self, bundle: Bundle) -> bool:
        """Whether this replica could run it with no answer cut short by its context."""
        firsts = (choice for job in bundle.jobs for choice in job.open_choices[:1])
        return all(self._problem_with(choice.request) is None for choice in firsts)

    def take_held(self, suspects_too: bool) -> list[Bundle]:
        """Give up the bundles that have no choice in the world."""
        held = self._suspects.held
        may_go = held if suspects_too else set(filter(self._suspects.may_move, held))
        return [self._take(bundle) for bundle in self._whole_bundles(may_go)]

    def withdraw_unstarted(self, most: int, is_wanted: Callable[[Bundle], bool]) -> None:
        """Ask the world to give back up to `most` choices, the newest of those that are still queued."""
        if self._is_withdrawing:
            return
        newest = islice(filter(self._suspects.is_queued, reversed(self._bundles)), most)
        bundles = filter(is_wanted, self._whole_bundles(set(newest)))
        if ids := [choice.id for bundle in bundles for choice in bundle.open_choices]:
            self._is_withdrawing = True
            self._send([Withdraw(ids)])

    def take_withdrawn(self, ids: list[int]) -> list[Bundle]:
        """The world has answered, so no token of these can follow."""
        self._is_withdrawing = False
        return [self._take(bundle) for bundle in self._whole_bundles(set(ids))]

    def cancel(self, choices: Iterable[Choice]) -> None:
        own = [choice.id for choice in choices if choice.id in self.choices]
        self._send([Cancel(id) for id in own if id in self._suspects.in_world])
        for id in own:
            self._finish(id, "cancelled")

    def fail(self, ids: Iterable[int], error: str) -> None:
        """Each with the rest of its bundle."""
        for bundle in self._bundles_of(ids):
            for choice in bundle.open_choices:
                self._finish(choice.id, "error", error)

    def _bundles_of(self, ids: Iterable[int]) -> list[Bundle]:
        """Each of them once, oldest first."""
        return list(dict.fromkeys(self._bundles[id] for id in sorted(ids) if id in self._bundles))

    def _whole_bundles(self, ids: set[int]) -> list[Bundle]:
        """Those whose open choices are all in `ids`, oldest first."""
        return [it for it in self._bundles_of(ids) if all(choice.id in ids for choice in it.open_choices)]

    def _take(self, bundle: Bundle) -> Bundle:
        ids = [choice.id for choice in bundle.open_choices]
        bundle.score = max(map(self._suspects.score, ids))
        for id in ids:
            del self.choices[id]
            del self._bundles[id]
            self._suspects.remove(id)
        return bundle

    def _commands_to_start(self, id: int) -> list[Command]:
        """There are none for a request that does not fit this world, which fails."""
        assert self._limits is not None
        if id == CANARY:
            self.choices[id] = _canary(min(self._suspects.canary_tokens, self._limits.max_seq_len - 1))
        request = self._fitted(self.choices[id])
        if problem := self._problem_with(request):
            self._finish(id, "error", problem)
            return []
        if request.grammar and not self._world_has_vocabulary:
            self._world_has_vocabulary = True
            return [Vocabulary(self._tokenizer_json()), request]
        return [request]

    def _fitted(self, choice: Choice) -> Request:
        """In a world with a shorter context, a request ends sooner, as far as its min_tokens allows."""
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
        """It may have finished already: the leader's word can cross a cancellation."""
        if choice := self.choices.pop(id, None):
            self._bundles.pop(id, None)
            self._policy.ended(id, is_complete=reason in ("stop", "length"))
            if reason != "error":
                self.prefixes.add_answer(choice)
            choice.finish(reason, error)


def _canary(tokens: int) -> Choice:
    """A request that has nothing in it to fail on. Its tokens are random, so that each takes a step."""
    params = RequestParams(temperature=100)
    request = Request(id=CANARY, tokens=[0], prompt_len=1, max_len=1 + tokens, params=params, seed=0)
    return Choice(request, index=0, detokenizer=None)
