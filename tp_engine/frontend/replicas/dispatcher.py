"""Load balancing over data-parallel replicas: it assigns each request, and moves those that would wait."""

from collections.abc import Iterable

from tp_engine.frontend.replicas import router
from tp_engine.frontend.replicas.open_requests import Bundle
from tp_engine.frontend.replicas.replica import Replica


class Dispatcher:
    """Assigns bundles of requests to replicas.

    Every open request belongs to exactly one replica. A replica that has no world holds its requests back.
    """

    def __init__(self) -> None:
        self.replicas: list[Replica] = []

    def place(self, bundles: Iterable[Bundle]) -> None:
        """Route each bundle to a replica, and then let every replica send its held requests to its world."""
        for bundle in bundles:
            self._choose(bundle).requests.add(bundle)
        for replica in self.replicas:
            replica.requests.release()

    def move_held_requests(self) -> None:
        """Move held requests away from the replicas that cannot run them now.

        A request that may have crashed a world stays where it is, so that it cannot take down one replica
        after another. It moves only if its replica is down, with no new world expected soon. Any request
        stays if a spare is about to take over its KV cache, which another replica would compute again.
        """
        if not any(replica.is_staying for replica in self.replicas):
            return
        has_open_replica = any(replica.takes_requests for replica in self.replicas)
        moving = []
        for replica in self.replicas:
            should_wait = replica.takes_requests or replica.resumes_at_once or not has_open_replica
            if not replica.is_staying or not should_wait:
                moving += replica.requests.take_held(suspects_too=replica.is_down)
        if moving:
            self.place(moving)

    def balance(self, taker: Replica) -> None:
        """Steal work for `taker`: if it has room, ask the busiest replica for some of its queued requests.

        They arrive later in `place_withdrawn`, once that replica's leader has given them up.
        """
        batch = taker.plan.limits.max_batch_size
        if taker.load >= batch or taker.stats_logger.stats.waiting or not taker.takes_requests:
            return
        giver = max(self.replicas, key=lambda replica: replica.load)
        if giver.load > batch or router.is_much_busier(giver.load, taker.load):
            surplus = min(giver.stats_logger.stats.waiting, (giver.load - taker.load) // 2)
            if surplus and giver.takes_requests:
                giver.requests.withdraw_unstarted(surplus, taker.requests.would_fit)

    def place_withdrawn(self, bundles: list[Bundle]) -> None:
        """Route stolen requests by load alone.

        Routing by prefix might send them back to the queue that they have just left.
        """
        for bundle in bundles:
            min(self._candidates(bundle), key=lambda replica: replica.load).requests.add(bundle)
        self.place([])

    def _choose(self, bundle: Bundle) -> Replica:
        """Choose a replica by its load and by its prefix match with the bundle's first prompt."""
        if len(self.replicas) == 1:
            return self.replicas[0]
        candidates = self._candidates(bundle)
        first = bundle.open_choices[0]
        hashes = candidates[0].requests.prefix_hashes(first)
        matches = [router.Candidate(it.requests.prefixes.match(hashes), it.load) for it in candidates]
        chosen = candidates[router.choose(matches)]
        chosen.requests.prefixes.add_prompt(first.id, hashes)
        return chosen

    def _candidates(self, bundle: Bundle) -> list[Replica]:
        """Return the replicas that are best able to run the bundle, of which there is always one.

        A replica that has shrunk may have too short a context. The bundle fails only if that is true of all.
        """
        staying = [replica for replica in self.replicas if replica.is_staying] or self.replicas
        fitting = [replica for replica in staying if replica.requests.would_fit(bundle)] or staying
        return [replica for replica in fitting if replica.takes_requests] or fitting
