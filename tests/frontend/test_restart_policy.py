"""The restart policy against simulated worlds, with no processes."""

import math
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import pytest

from tp_engine.engine.recovery import Action
from tp_engine.frontend.supervisor.restart_policy import MAX_FRUITLESS_WORLDS, RestartPolicy
from tp_engine.frontend.supervisor.suspects import CANARY, GUILTY_SCORE, STABLE_TOKENS, SUSPECT_SCORE

ON_ARRIVAL = -1  # A poison that ends the world before the leader has reported a step.
STEP_SECONDS = 0.02


@dataclass
class Run:
    """Does what the supervisor does, with worlds that die on a schedule."""

    lengths: dict  # The tokens that each request wants.
    poisons: dict = field(
        default_factory=dict
    )  # The tokens that each may gain in a world, before it ends it.
    arrivals: dict = field(default_factory=dict)  # The step at which a request comes, if it is not the first.
    lifetimes: object = ()  # The steps that each world lasts by itself. Later worlds last for ever.
    starts: object = ()  # What each try at a start meets: "ready", "ranks fail" or "no descriptors".
    batch: int = 64
    size: int = 2
    on_rank_loss: str = "restart"

    def __post_init__(self):
        self.policy = RestartPolicy(self.on_rank_loss)
        self.lifetimes = iter(self.lifetimes)
        self.starts = iter(self.starts)
        self.left = {}
        self.coming = sorted(self.lengths, key=lambda id: self.arrivals.get(id, 0), reverse=True)
        self.clock = 0
        self.losses = 0
        self.attempts = []
        self.completed = set()
        self.failed = set()
        self.gave_up = False
        while not self.gave_up and (steps := self.serve()) is not None:
            self.losses += 1
            assert self.losses < 2000
            self.gave_up = not self.replace_world(steps)

    def serve(self):
        """The steps that the world lasted, or None if it saw every request to its end."""
        suspects = self.policy.suspects
        lifetime = next(self.lifetimes, math.inf)
        world = {}  # The tokens that each request has gained here.
        steps = 0
        while self.left or self.coming:
            while self.coming and self.arrivals.get(self.coming[-1], 0) <= self.clock:
                id = self.coming.pop()
                self.left[id] = self.lengths[id]
                suspects.add(id)
            for id in suspects.release():
                assert id not in world
                world[id] = 0
                if id == CANARY:
                    self.left[id] = suspects.canary_tokens
            assert world or not self.left, "requests are held from an idle world"
            if any(self.poisons.get(id) == ON_ARRIVAL for id in world):
                return steps
            batch = list(world)[: self.batch]
            suspects.began(batch)
            if steps == lifetime or any(self.poisons.get(id) == world[id] for id in batch):
                return steps
            steps += 1
            self.clock += 1
            self.policy.stepped(batch)
            for id in batch:
                world[id] += 1
                self.left[id] -= 1
                if not self.left[id]:
                    del world[id], self.left[id]
                    self.policy.ended(id, is_complete=True)
                    self.completed |= {id} - {CANARY}
        return None

    def replace_world(self, steps):
        self.left.pop(CANARY, None)
        blame = self.policy.world_lost(self.size, steps * STEP_SECONDS)
        if blame.action is Action.FAIL:
            (culprit,) = blame.requests
            del self.left[culprit]
            self.policy.ended(culprit, is_complete=False)
            self.failed.add(culprit)
        while attempt := self.policy.next_attempt:
            self.attempts.append(attempt)
            match next(self.starts, "ready"):
                case "ready":
                    self.size = attempt.size
                    return True
                case "ranks fail":
                    self.policy.start_failed()
                case "no descriptors":
                    self.policy.launch_failed()
        return False


def losses_to_find_one_poison(count):
    return SUSPECT_SCORE + math.ceil(math.log2(count)) + GUILTY_SCORE


def random_run(random):
    count = random.choice([1, 2, 5, 20, 60])
    lengths = {id: random.choice([1, 10, 40, 150]) for id in range(count)}
    poisons = {
        id: random.choice([ON_ARRIVAL, 0, 1, 2, 7, 30])
        for id in random.sample(range(count), min(count, random.choice([0, 1, 1, 2])))
    }
    lengths |= dict.fromkeys(poisons, 5000)
    deaths = random.choice([0, 1, 3, 8])
    # Other deaths come between the poisons' own, which cut a long lifetime short.
    lifetimes = [random.choice([0, 1, 3, 17, 40, random.randrange(300)]) for _ in range(deaths)]
    lifetimes += [math.inf] * random.randrange(12)
    random.shuffle(lifetimes)
    starts = ["ready"] * 20 + random.choices(["ranks fail", "no descriptors"], k=random.randrange(4))
    random.shuffle(starts)
    arrivals = {id: random.choice([0, 0, random.randrange(200)]) for id in lengths}
    return Run(lengths, poisons, arrivals, lifetimes, starts, batch=random.choice([4, 64])), deaths


def test_under_any_schedule_every_request_ends_restarts_are_bounded_and_no_innocent_fails():
    outcomes = Counter()
    for seed in range(600):
        run, deaths = random_run(Random(seed))
        innocents = run.lengths.keys() - run.poisons.keys()
        assert run.completed == innocents, seed
        assert run.failed == run.poisons.keys() or run.gave_up, seed
        # A death of another cause can at worst make the search for a poison begin again.
        searches = len(run.poisons) + deaths if run.poisons else 0
        assert run.losses <= deaths + searches * losses_to_find_one_poison(len(run.lengths)), seed
        outcomes["gave up" if run.gave_up else len(run.failed)] += 1
    assert min(outcomes[0], outcomes[1], outcomes[2]) > 50
    assert outcomes["gave up"] < 6  # And then with only poisons open.


@pytest.mark.parametrize("tokens", [ON_ARRIVAL, 0, 1, 5, 20, 100, STABLE_TOKENS - 1])
@pytest.mark.parametrize("poison", [0, 31])
def test_a_request_that_ends_each_world_after_some_tokens_fails_alone(poison, tokens):
    run = Run(dict.fromkeys(range(32), 400) | {poison: 100_000}, {poison: tokens})
    assert run.failed == {poison}
    assert run.completed == run.lengths.keys() - {poison}
    assert run.losses <= losses_to_find_one_poison(32)


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("lifetime", [0, 1, 2, 15, 16, 17, 33, 255, 257])
def test_worlds_that_all_die_at_the_same_age_get_no_request_blamed(count, lifetime):
    run = Run(dict.fromkeys(range(count), 1500), lifetimes=[lifetime] * 2000)
    assert not run.failed
    if lifetime < 16:
        assert run.gave_up and run.losses == MAX_FRUITLESS_WORLDS
    else:
        assert run.completed == run.lengths.keys()


@pytest.mark.parametrize("mean_lifetime", [20, 100])
@pytest.mark.parametrize("count", [1, 8])
def test_long_requests_outlive_any_number_of_random_deaths(count, mean_lifetime):
    random = Random(0)
    lifetimes = (int(random.expovariate(1 / mean_lifetime)) for _ in range(2000))
    run = Run(dict.fromkeys(range(count), 3000), lifetimes=lifetimes)
    assert run.completed == run.lengths.keys()
    assert run.losses > 20


@pytest.mark.parametrize("arrivals", [{}, {id: 20 * id for id in range(40)}], ids=["at once", "one by one"])
def test_any_number_of_poisons_fail_alone_and_do_not_end_the_job(arrivals):
    run = Run(dict.fromkeys(range(40), 10), dict.fromkeys(range(40), ON_ARRIVAL), arrivals)
    assert run.failed == set(range(40)) and not run.gave_up


@pytest.mark.parametrize("machine_is_sound", [True, False])
def test_poisons_whose_clients_leave_before_the_verdict_end_the_job_only_if_the_canary_dies(machine_is_sound):
    policy = RestartPolicy("restart")
    actions = set()
    for id in range(3 * MAX_FRUITLESS_WORLDS):
        policy.suspects.add(id)
        if policy.suspects.release() == [CANARY] and machine_is_sound:
            policy.ended(CANARY, is_complete=True)
            policy.suspects.release()
        actions.add(policy.world_lost(1, 1).action)
        policy.ended(id, is_complete=False)
    assert (Action.GIVE_UP not in actions) == machine_is_sound


def test_a_run_of_poisons_does_not_take_the_other_requests_with_it():
    run = Run(dict.fromkeys(range(32), 100), dict.fromkeys(range(8), 0))
    assert run.completed == set(range(8, 32))


@pytest.mark.parametrize("failure", ["ranks fail", "no descriptors"])
def test_starts_that_fail_count_against_the_same_bound(failure):
    run = Run({0: 10}, lifetimes=[0] * 2000, starts=[failure, "ready"] * 2000)
    assert run.gave_up
    assert run.losses == MAX_FRUITLESS_WORLDS // 2


def test_a_front_that_is_short_of_descriptors_waits_longer_each_time_and_keeps_its_size():
    run = Run({0: 10}, lifetimes=[0], starts=["no descriptors"] * 7, size=4)
    assert run.attempts == [(4, pause) for pause in (0, 0.25, 0.5, 1, 2, 4, 4, 4)]
    assert run.completed == {0}


@pytest.mark.parametrize(
    ("on_rank_loss", "sizes"),
    [("restart", [3, 3, 3, 3, 2, 1, 3]), ("shrink", [2, 1, 3, 3, 3, 3, 3]), ("exit", [])],
)
def test_the_sizes_that_are_tried(on_rank_loss, sizes):
    run = Run({0: 10}, lifetimes=[0], starts=["ranks fail"] * 100, size=3, on_rank_loss=on_rank_loss)
    assert [attempt.size for attempt in run.attempts] == sizes
    assert run.gave_up


@pytest.mark.parametrize(("seconds", "gives_up"), [(1, True), (3600, False)])
def test_idle_worlds_count_only_if_they_die_young(seconds, gives_up):
    policy = RestartPolicy("restart")
    actions = {policy.world_lost(1, seconds).action for _ in range(MAX_FRUITLESS_WORLDS)}
    assert (Action.GIVE_UP in actions) == gives_up


def test_a_world_in_which_every_step_fails_is_replaced_once():
    policy = RestartPolicy("restart")
    actions = [policy.world_lost(1, 1, is_stalled=True).action for _ in range(2)]
    assert actions == [Action.RETRY, Action.GIVE_UP]
