"""Memory that outlives a rank: the keeper process, and the shared regions that hold weights and caches."""

# A spare world on a GPU warms up on this much memory, mapped again and again in place of the cache pools.
CACHE_STAND_IN_BYTES = 64 * 2**20
