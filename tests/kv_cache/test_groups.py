"""How caches share pages, and what the ranks are sent of their block tables."""

from itertools import count
from random import Random

import torch

from tests.engine.simulation import World, limits_of
from tp_engine.kv_cache.layout import CacheLayout, choose_groups
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.spec import CacheId, PagedEntries, PagedKV, PagedLatent
from tp_engine.kv_cache.tensors import KVCache
from tp_engine.messages import PageMove


def layout_of(specs, page_size=32, max_positions=2**17):
    caches = {CacheId(layer): spec for layer, spec in enumerate(specs)}
    return caches, CacheLayout.of(
        caches, choose_groups(specs, page_size, "bfloat16", max_positions), "bfloat16"
    )


def test_a_narrow_cache_takes_only_its_own_size():
    _, layout = layout_of([PagedLatent(576)] * 4 + [PagedEntries(128, "bfloat16")])
    assert (len(layout.groups), layout.page_bytes) == (1, 32 * 2 * (4 * 576 + 128))


def test_wide_and_short_windows_get_small_pages_beside_compressed_caches():
    """These are the caches of DeepSeek V4 Flash."""
    specs = [PagedEntries(512, "bfloat16", window=128)] * 43
    for width in (512, 128):
        specs += [PagedEntries(width, "bfloat16", tokens_per_entry=4)] * 21
        specs += [PagedEntries(4 * width, "float32", window=8)] * 21
    specs += [
        PagedEntries(512, "bfloat16", tokens_per_entry=128),
        PagedEntries(1024, "float32", window=128),
    ] * 20
    _, layout = layout_of(specs, page_size=128)
    tokens = 2**17
    held = layout.page_bytes * sum(group.peak_pages(tokens, chunk=1) for group in layout.groups)
    needed = sum((it.window or tokens) * sum(it.tensor_bytes(128, "bfloat16")) // 128 for it in specs)
    assert held < 1.02 * needed


def test_the_caches_of_a_page_never_overlap_and_all_return_from_the_host():
    for seed in range(40):
        random = Random(seed)
        specs = []
        for _ in range(random.randint(1, 9)):
            window = random.choice([0, 0, 8, 50])
            entries = PagedEntries(random.randint(1, 99), "float32", tokens_per_entry=4, window=window)
            specs += random.choice([[entries], [PagedKV(random.randint(1, 3), 6, window=window)] * 2])
        caches, layout = layout_of(specs, page_size=8)
        cache = KVCache(caches, layout, "bfloat16", torch.zeros(9 * layout.page_bytes, dtype=torch.uint8), 9)
        views = [cache.of(layer) for layer in range(len(specs))]
        assert all(len({tensor.stride() for tensor in tensors}) == 1 for _, tensors in views)
        pages = [tensor[table] for table, tensors in views for tensor in tensors]  # Table t owns page t.
        for page, value in zip(pages, count(1)):
            page.fill_(value)
        cache.move([PageMove(True, page, 8 - page) for page in range(9)])
        cache.pool.zero_()
        cache.move([PageMove(False, page, 8 - page) for page in range(9)])
        assert all((page == value).all() for page, value in zip(pages, count(1)))


def test_each_block_table_entry_is_sent_once():
    world = World(limits_of(context=400), pages=200)
    world.submit([1] * 200, new=101)
    world.run()
    assert world.ranks.entries_sent == 300 // 4


def test_a_listener_can_mirror_the_prefix_cache():
    class Mirror(dict):
        def __bool__(self):
            return True

        def used(self, page):
            assert page in self

        def cached(self, page, key, is_copy):
            assert page not in self
            self[page] = key

        def evicted(self, page, key):
            assert self.pop(page) == key

    pool = PagePool(2, host_pages=1)
    mirror = pool.listener = Mirror()
    for key in (b"a", b"b", b"c"):
        page = pool.allocate()
        pool.cache(page, key)
        pool.release([page])
    assert mirror == {0: b"c", 1: b"b"}
    pool.reuse([b"a"])
    pool.evict(b"c")
    assert mirror == {1: b"a"}
    pool.reset_prefix_cache()
    assert mirror == {}
