"""Gives each request to a replica, and moves it when another would serve it sooner."""

from collections.abc import Iterable

from tp_engine.frontend.replicas import router
from tp_engine.frontend.replicas.open_requests import Bundle
from tp_engine.frontend.replicas.replica import Replica


class Dispatcher:
    """Every open request belongs to exactly one of its replicas, which holds it while it has no world."""

    def __init__(self) -> None:
        self.replicas: list[Replica] = []

    def place(self, bundles: Iterable[Bundle]) -> None:
        for bundle in bundles:
            self._choose(bundle).requests.add(bundle)
        for replica in self.replicas:
            replica.requests.release()

    def rehome(self) -> None:
        """Move the requests that wait for a replica which cannot run them now.

        A request that may have ended a world stays where it is, so that it cannot end one replica after
        another. Only a replica that has no world in sight gives those up too.
        """
        if not any(replica.is_staying for replica in self.replicas):
            return
        has_open_replica = any(replica.takes_requests for replica in self.replicas)
        moving = []
        for replica in self.replicas:
            if not replica.is_staying or (has_open_replica and not replica.takes_requests):
                moving += replica.requests.take_held(suspects_too=replica.is_down)
        if moving:
            self.place(moving)

    def balance(self, taker: Replica) -> None:
        """If `taker` has room, ask the busiest replica for some of its queue. They come back to `place`."""
        batch = taker.plan.limits.max_batch_size
        if taker.load >= batch or taker.stats_logger.stats.waiting or not taker.takes_requests:
            return
        giver = max(self.replicas, key=lambda replica: replica.load)
        if giver.load > batch or router.is_much_busier(giver.load, taker.load):
            surplus = min(giver.stats_logger.stats.waiting, (giver.load - taker.load) // 2)
            if surplus and giver.takes_requests:
                giver.requests.withdraw_unstarted(surplus, taker.requests.would_fit)

    def place_withdrawn(self, bundles: list[Bundle]) -> None:
        """By load alone. By their prefixes they might go back to the queue that they have just left."""
        for bundle in bundles:
            min(self._candidates(bundle), key=lambda replica: replica.load).requests.add(bundle)
        self.place([])

    def _choose(self, bundle: Bundle) -> Replica:
        """Its first prompt decides."""
        if len(self.replicas) == 1:
            return self.replicas[0]
        candidates = self._candidates(bundle)
        keys = candidates[0].requests.prefixes.keys_of(bundle.open_choices[0])
        offers = [router.Offer(it.requests.prefixes.match(keys), it.load) for it in candidates]
        chosen = candidates[router.choose(offers)]
        chosen.requests.prefixes.add_prompt(keys)
        return chosen

    def _candidates(self, bundle: Bundle) -> list[Replica]:
        """A shrunken world may be too small for it. It fails only if every replica's is."""
        staying = [replica for replica in self.replicas if replica.is_staying] or self.replicas
        fitting = [replica for replica in staying if replica.requests.would_fit(bundle)] or staying
        return [replica for replica in fitting if replica.takes_requests] or fitting
