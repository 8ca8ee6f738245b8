"""Converts a model to a sharded checkpoint one weight at a time, and commits it only once it is complete."""

import fcntl
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path

from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from tp_engine.checkpoints.native.manifest import (
    MANIFEST,
    PARTIAL,
    READY,
    Manifest,
    finish_publishing,
    is_checkpoint,
    listed_files,
    read_manifest,
    shard_name,
)
from tp_engine.checkpoints.native.shard_file import ShardWriter
from tp_engine.checkpoints.sources import Source, open_source
from tp_engine.checkpoints.tokenizers.files import CONVERTED, tokenizer_files
from tp_engine.checkpoints.tokenizers.processor_files import converted_processor_files
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Weight
from tp_engine.errors import InputError

log = logging.getLogger(__name__)


def convert(spec: ModelSpec, output_dir: Path, tp_size: int = 1, workers: int = 1) -> Manifest:
    """Write `spec` in its precision for `tp_size` ranks. If this fails, `output_dir` is as it was."""
    # The manifest records how the experts are split, so that it does not depend on how that is chosen.
    arch = spec.arch.with_expert_split(None, tp_size)
    shards = Shard.all_ranks(arch, spec.precision, tp_size)
    source = open_source(spec)
    texts = tokenizer_files(spec) | converted_processor_files(spec)
    conversion_id = uuid.uuid4().hex
    names = {MANIFEST, *texts, *map(shard_name, range(tp_size))}
    try:
        with _staging(output_dir, names) as folder:
            writers = {shard: ShardWriter(folder, shard, conversion_id) for shard in shards}
            needed = sum(writer.data_size for writer in writers.values())
            free = shutil.disk_usage(folder).free
            if needed > free:
                raise OSError(f"it takes {needed / 1e6:,.0f} MB and the disk has {free / 1e6:,.0f} MB free")
            _write_weights(source, writers, workers)
            for name, text in texts.items():
                (folder / name).write_text(text, "utf-8")
            manifest = Manifest(
                source=_origin(spec),
                conversion_id=conversion_id,
                tp_size=tp_size,
                precision=spec.precision,
                arch=arch,
                eos_ids=spec.eos_ids,
                sampling_defaults=spec.sampling_defaults,
                random_weights=spec.random_weights,
                files={path.name: path.stat().st_size for path in sorted(folder.iterdir())},
                checksums=[writer.checksums for writer in writers.values()],
            )
            manifest.write(folder)
    except OSError as error:
        raise InputError(
            f"Cannot write a checkpoint to {output_dir}: {error.strerror or error}. Nothing there has "
            "changed. Make room, or choose another --output_dir."
        ) from error
    return manifest


def _origin(spec: ModelSpec) -> str:
    """Return the original model's name or path, for converting it again if this checkpoint is damaged."""
    if is_checkpoint(spec.path):
        return read_manifest(spec.path).source
    return str(Path(spec.name).resolve()) if Path(spec.name).exists() else spec.name


def _write_weights(source: Source, writers: dict[Shard, ShardWriter], workers: int) -> None:
    """Write every shard.

    Each task writes one weight or expert for all ranks, since they read the same pages of the source file.
    """

    def write(weights: tuple[Weight | None, ...]) -> int:
        pairs = zip(weights, writers.items(), strict=True)
        return sum(writer.write(source.read(weight, shard)) for weight, (shard, writer) in pairs if weight)

    tasks = zip_longest(*(shard.stored_weights() for shard in writers))
    total = sum(writer.data_size for writer in writers.values())
    with (
        ThreadPoolExecutor(workers) as pool,
        tqdm(desc="Converting", total=total, unit="B", unit_scale=True) as bar,
    ):
        for size in pool.map(write, tasks):
            bar.update(size)


@contextmanager
def _staging(output_dir: Path, names: set[str]) -> Iterator[Path]:
    """Yield an empty folder, whose files replace the checkpoint in `output_dir` on success.

    The folder is inside `output_dir`, because that may be a mount point or hold the user's own files, and so
    cannot itself be replaced.
    """
    is_new = not output_dir.exists()
    partial = output_dir / PARTIAL
    output_dir.mkdir(parents=True, exist_ok=True)
    with _locked(output_dir):
        finish_publishing(output_dir)
        strays = _check_replaceable(output_dir, names)
        _check_left_by_a_converter(partial)
        try:
            shutil.rmtree(partial, ignore_errors=True)  # A killed conversion may have left it.
            partial.mkdir()
            yield partial
            for path in [*partial.iterdir(), partial]:
                with _opened(path) as descriptor:
                    os.fsync(descriptor)
            partial.rename(output_dir / READY)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    output_dir.rmdir()
            raise
        finish_publishing(output_dir)
        for name in strays - names:
            (output_dir / name).unlink()


def _check_left_by_a_converter(partial: Path) -> None:
    own_names = (MANIFEST, f".{MANIFEST}.*", "rank*.safetensors", *CONVERTED)
    for path in partial.glob("*"):
        if not any(map(path.match, own_names)):
            raise InputError(f"{path} is in the converter's way. Move it, or choose another --output_dir.")


def _check_replaceable(folder: Path, names: set[str]) -> set[str]:
    """Refuse to overwrite any of `names` that tp-engine did not write.

    Return the names of its own shards that no manifest lists.
    """
    present = {path.name for path in folder.iterdir()} - {PARTIAL, READY, "lost+found"}
    ours = listed_files(folder)
    shards = set()
    if ours is None:  # With its manifest lost, a checkpoint is known by its shards.
        shards = {path.name for path in folder.glob("rank*.safetensors") if _is_our_shard(path)}
        if present and not shards:
            raise InputError(
                f"{folder} is not empty and is not a tp-engine checkpoint. Choose another --output_dir."
            )
        ours = {MANIFEST, *CONVERTED, *shards}
    if clashes := sorted(present & names - ours):
        raise InputError(
            f"Converting would overwrite {', '.join(clashes)} in {folder}, which tp-engine did not write. "
            "Move that away, or choose another --output_dir."
        )
    return shards


def _is_our_shard(path: Path) -> bool:
    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        return "conversion_id" in (file.metadata() or {})
    return False


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"Another conversion is writing to {folder}. Wait for it to end.") from error
        except OSError as error:  # Some network file systems have no locks.
            log.warning("Cannot lock %s (%s): run one conversion there at a time.", folder, error.strerror)
        yield


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
