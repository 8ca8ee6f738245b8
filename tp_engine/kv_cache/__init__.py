"""The paged KV cache, the prefix cache, and the recurrent states of hybrid models.

A page is what vLLM calls a KV cache block, and a page table is its block table. `page_pool.py` has the
reference counts and LRU eviction, and `page_tables.py` allocates pages to sequences.
"""
