"""The engine's own copies of the weights that it was given while running.

A world that replaces a lost one loads them again, long after a trainer may have overwritten its checkpoint.
"""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from safetensors import safe_open

from tp_engine.checkpoints import fingerprints
from tp_engine.checkpoints.hf import adapters, published
from tp_engine.checkpoints.hf.names import declared_name
from tp_engine.config import EngineOptions
from tp_engine.declarations.adapters import Adapter
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import EngineError, InputError
from tp_engine.frontend.models import resolve
from tp_engine.user_files.temporary import temporary_folder

HASHING_THREADS = 4
INDEX = "model.safetensors.index.json"


class PrivateFiles:
    """A temporary folder that only this user can enter, with a subfolder for each version or adapter."""

    def __init__(self) -> None:
        self._root: Path | None = None
        self._numbers = itertools.count(1)

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """Yield an empty folder, and remove it if the block fails."""
        folder = None
        try:
            self._root = self._root or Path(tempfile.mkdtemp(prefix="tp-weights-", dir=temporary_folder()))
            folder = self._root / str(next(self._numbers))
            folder.mkdir()
            yield folder
        except BaseException as error:
            if folder:
                self.remove(folder)
            if isinstance(error, OSError):
                raise EngineError(f"The weights cannot be copied to the temporary folder: {error}") from error
            raise

    def remove(self, folder: Path) -> None:
        """Delete a folder if it is one of ours."""
        if folder.parent == self._root:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        if self._root:
            shutil.rmtree(self._root, ignore_errors=True)

    def copy_of_model(self, path: str, running: ModelSpec, options: EngineOptions, ranks: int) -> ModelSpec:
        """Return the running model with the weights of the Hugging Face folder at `path`."""
        source = Path(path).expanduser().absolute()
        files = safetensors_in(source, published.MODEL_FILES)
        precision = running.precision
        as_running = replace(
            options,
            model=str(source),
            dtype=precision.dtype,
            quantization=precision.quantization or options.quantization,
            random_weights=False,
            lora_modules=(),
            tokenizer=None,
            chat_template=None,
        )
        _, given, _ = resolve(as_running, ranks)
        if given.arch != running.arch:
            raise InputError(f"{source} has another architecture or config than the model that is running.")
        if replace(given.precision, kv_scales=precision.kv_scales) != precision:
            raise InputError(f"{source} is not quantized as the model that is running is.")
        with self.new_folder() as folder:
            self._gather(files, folder)
            return _moved(replace(running, precision=given.precision, encodings=given.encodings), folder)

    def with_tensors(self, received: list[Path], base: ModelSpec, digests: Mapping[Path, str]) -> ModelSpec:
        """Return `base` with the tensors of a trainer's files. Those that it did not send stay as they are.

        `digests` are those of the files that the running ranks have loaded.
        """
        with self.new_folder() as folder:
            sent = {name for file in received for name in _names_in(file)}
            expected = published.declared_shapes(replace(base.arch, encoded_drafter=None))
            self._gather(received, folder)
            try:
                published.checked_tensors(published.list_tensors(folder), base.arch, folder)
                if not base.arch.medusa_heads or base.medusa_path:
                    return _moved(base, folder)
            except InputError as error:
                is_whole = len(sent) >= len(expected)
                if is_whole or base.kind != "published" or not base.path.is_dir():
                    raise InputError(str(error).replace(str(folder), "the update")) from error
        self.remove(folder)
        if base.arch.tied and published.HEAD in sent and published.EMBEDDING not in map(declared_name, sent):
            raise InputError(f"The model ties its head to the embedding, so send {published.EMBEDDING}.")
        files = safetensors_in(base.path, published.MODEL_FILES)
        with self.new_folder() as folder:
            watched = fingerprints.WatchedFiles([] if base.path.parent == self._root else files)
            self._gather([*files, *received], folder)
            now = fingerprints.combine([watched.hash_share(0, 1, HASHING_THREADS)])
            if changed := fingerprints.changed_files(digests, now):
                raise InputError(f"{changed[0]} has changed since it was loaded, so send every tensor.")
            try:
                published.checked_tensors(published.list_tensors(folder), base.arch, folder)
            except InputError as error:
                raise InputError(str(error).replace(str(folder), "the update")) from error
            return _moved(base, folder)

    def copy_of_adapter(self, name: str, source: Path, spec: ModelSpec) -> Adapter:
        """Check a PEFT folder against the model, and return it as an adapter with a new `load_id`."""
        files = safetensors_in(source, adapters.WEIGHT_FILES)
        adapter = adapters.read_adapter(name, source, spec)
        with self.new_folder() as folder:
            for file in (source / adapters.CONFIG, *files):
                shutil.copyfile(file, folder / file.name)
            return replace(adapter, path=folder, load_id=int(folder.name), origin=source)

    def _gather(self, files: list[Path], folder: Path) -> None:
        """Make a model's folder of these files. Where two have a tensor, the loader takes the later one's."""
        names = [f"{number:06}.safetensors" for number in range(len(files))]
        weight_map = {it: name for file, name in zip(files, names, strict=True) for it in _names_in(file)}
        needed = set(weight_map.values())
        for file, name in zip(files, names, strict=True):
            if name not in needed:
                continue
            if file.parent.parent == self._root:  # Ours never change.
                (folder / name).hardlink_to(file)
            else:
                shutil.copyfile(file, folder / name)
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def safetensors_in(folder: Path, candidates: Sequence[str]) -> list[Path]:
    """Return a folder's weight files, and refuse any that would have to be unpickled."""
    try:
        files = published.weight_files(folder, candidates)
    except OSError as error:
        raise InputError(f"{folder!s:.200} cannot be read: {error.strerror}.") from error
    if not files or any(file.suffix != ".safetensors" for file in files):
        raise InputError(
            f"{folder!s:.200} is not a folder with {candidates[0]} or its shards. "
            "A running engine reads only safetensors files."
        )
    return files


def _names_in(file: Path) -> list[str]:
    return list(safe_open(file, "numpy").keys())


def _moved(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Point a model at new weight files. It keeps its tokenizer and its generation settings."""
    return replace(
        spec,
        kind="published",
        path=folder,
        tokenizer_path=spec.tokenizer_path or spec.path,
        tp_size=1,
        conversion_id=None,
        random_weights=False,
    )
