"""Hashes of the model files that a world loads, which prove that a restarted world loaded the same ones.

The contents are hashed because sizes and timestamps prove nothing: a write can keep both, and a harmless copy
changes the timestamps. This needs no torch, and no knowledge of the files' formats.
"""

import mmap
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

from tp_engine.checkpoints.hf import published
from tp_engine.checkpoints.hf.adapters import adapter_files
from tp_engine.checkpoints.native.manifest import MANIFEST, shard_name
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import EngineError

BLOCK_BYTES = 2**24


class Block(NamedTuple):
    """A run of a file's bytes, which one thread of one rank hashes."""

    path: Path
    offset: int
    length: int


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # Unlike the mtime, no program can set the ctime back.


def files_of(spec: ModelSpec, shards: Iterable[int] | None = None) -> list[Path]:
    """Return every file that determines the model's weights. `shards` limits a checkpoint to those ranks."""
    adapters = [path for adapter in spec.adapters for path in adapter_files(adapter)]
    if spec.kind == "random":
        return adapters
    if spec.kind == "converted":
        ranks = range(spec.tp_size) if shards is None else shards
        files = [spec.path / MANIFEST, *(spec.path / shard_name(rank) for rank in ranks)]
    else:
        folders = [spec.path, *published.dense_folders(spec.path, spec.arch)]
        files = [file for folder in folders for file in published.model_files(folder)]
    if spec.medusa_path:
        files += published.weight_files(spec.medusa_path, published.MEDUSA_FILES)
    if spec.drafter_path:
        files += published.model_files(spec.drafter_path)
    return files + adapters


class WatchedFiles:
    """Hashes files, and fails if they changed since this object was made.

    Create it before loading the files and hash them afterwards, so that the digests describe what was loaded.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}

    def hash_share(self, share: int, shares: int, threads: int) -> dict[Block, bytes]:
        """Hash one of `shares` equal parts of the files, so that the ranks of a host divide the work."""
        blocks = [
            Block(path, offset, min(BLOCK_BYTES, stamp.size - offset))
            for path, stamp in self._stamps.items()
            if stamp is not None
            for offset in range(0, stamp.size, BLOCK_BYTES)
        ]
        own_blocks = blocks[share::shares]
        self._check_unchanged()
        with ThreadPoolExecutor(threads) as pool:
            digests = dict(zip(own_blocks, pool.map(_hash_block, own_blocks), strict=True))
        self._check_unchanged()
        return digests

    def _check_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise EngineError(f"{path} changed while it was being loaded. Wait until it is complete.")


def combine(shares: Iterable[Mapping[Block, bytes]]) -> dict[Path, str]:
    """Merge all ranks' hashes into one digest per file, which does not depend on the number of ranks."""
    blocks: dict[Block, bytes] = {}
    for share in shares:
        for block, digest in share.items():
            if blocks.setdefault(block, digest) != digest:
                raise EngineError(f"{block.path} differs between the hosts. Copy one model to all of them.")
    hashers = {block.path: xxhash.xxh3_128() for block in blocks}
    for block in sorted(blocks):
        hashers[block.path].update(blocks[block])
    return {path: hasher.hexdigest() for path, hasher in hashers.items()}


def changed_files(first: Mapping[Path, str], later: Mapping[Path, str]) -> list[Path]:
    """Return the files whose digests differ.

    A file that the later world did not load, such as a lost host's shard, does not count.
    """
    return sorted(path for path, digest in later.items() if digest != first.get(path))


def _stamp(path: Path) -> _Stamp | None:
    """Return a file's inode, size and times, or None if it is missing, which the loader reports."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _hash_block(block: Block) -> bytes:
    with (
        block.path.open("rb") as file,
        mmap.mmap(file.fileno(), block.length, access=mmap.ACCESS_READ, offset=block.offset) as data,
    ):
        return xxhash.xxh3_128_digest(data)
