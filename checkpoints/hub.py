"""Finds a model on disk, downloading from the Hugging Face hub only the files that are needed.

A cached snapshot is used without asking the hub once its cached listing shows that nothing is missing.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tp_engine.checkpoints.gguf import files as gguf_files
from tp_engine.checkpoints.hf import sentence_transformers
from tp_engine.checkpoints.hf.published import INDEX_SUFFIX, listed_files, weight_files
from tp_engine.checkpoints.quantized.settings import SETTINGS_FILES
from tp_engine.checkpoints.tokenizers.files import PUBLISHED, has_tokenizer, needed_among
from tp_engine.checkpoints.tokenizers.processor_files import PROCESSOR_FILES
from tp_engine.errors import InputError

log = logging.getLogger(__name__)
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
GGUF_BY_TYPE = re.compile(r"(?P<place>.+):(?P<type>\w[\w-]*)", re.DOTALL)
GGUF_BY_NAME = re.compile(rf"(?P<place>{HUB_ID.pattern})[/:](?P<name>(\w[\w .+-]*/)*\w[\w .+-]*\.gguf)")
CONFIGS = ("config.json", "generation_config.json", *SETTINGS_FILES)
REACH_TIMEOUT = 10.0  # Seconds to wait for the hub to confirm a cached snapshot that looks complete.
HEADER_BYTES = 2**16  # The start of a GGUF file that is searched for its architecture.


def locate(
    model: str,
    *,
    weights: tuple[str, ...] = (),
    tokenizer: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    token: str | None = None,
    check_config: Callable[[Path], None] | None = None,
) -> Path:
    """Return the local path that `model` names, or else its hub snapshot, downloading what is missing.

    `weights` lists weight files in order of preference, and the first that the hub has is fetched. Before
    that, `check_config` is given the snapshot with its configs, so that it can refuse a model for free.
    """
    path = Path(model).expanduser()
    if model and path.exists():
        # The hub's cache links a GGUF file to a blob, and only the link's name leads to the other files.
        return path.parent.resolve() / path.name if gguf_files.is_gguf(path) else path.resolve()
    if not HUB_ID.fullmatch(model):
        raise InputError(
            f"The model {model!r} does not exist. Give a folder, or a hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    with _explained(model, revision):
        cache_dir = _cache_dir(download_dir)
        return _HubModel(model, revision, cache_dir, token, weights, tokenizer, check_config).snapshot()


def locate_files(name: str, files: list[str], download_dir: str | None, token: str | None) -> Path:
    """Return `name` if it is a folder, or else a hub snapshot with whichever of `files` exist there."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if not HUB_ID.fullmatch(name):
        raise InputError(f"{name!r} is neither a folder nor a hub id.")
    from huggingface_hub import snapshot_download

    with _explained(name, revision=None):
        return Path(
            snapshot_download(name, allow_patterns=files, cache_dir=_cache_dir(download_dir), token=token)
        )


def locate_gguf(
    model: str, *, download: bool, revision: str | None, download_dir: str | None, token: str | None
) -> Path | None:
    """Return the GGUF file named by FOLDER:TYPE, OWNER/NAME:TYPE or OWNER/NAME/FILE.gguf, or else None."""
    by_type = GGUF_BY_TYPE.fullmatch(model)
    by_name = GGUF_BY_NAME.fullmatch(model)
    if Path(model).expanduser().exists():
        return None
    if by_type and (folder := Path(by_type["place"]).expanduser()).is_dir():
        return gguf_files.model_in(folder.resolve(), by_type["type"])
    match = by_name or by_type
    if match is None or not HUB_ID.fullmatch(match["place"]):
        return None
    if Path(match["place"]).is_dir():  # A mistyped path, and not a repository.
        return None
    repository = _HubModel(match["place"], revision, _cache_dir(download_dir), token)
    with _explained(repository.name, revision):
        name = match["name"] if by_name else repository.choose_gguf(match["type"])
        return repository.gguf_model(name, download)


def _cache_dir(download_dir: str | None) -> str | None:
    return str(Path(download_dir).expanduser().resolve()) if download_dir else None


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    """Turn the hub client's errors into InputErrors that say what to do."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        raise InputError(_explain(error, model, revision)) from error


@dataclass(frozen=True)
class _HubModel:
    """A repository on the hub, and which of its files are wanted."""

    name: str
    revision: str | None
    cache_dir: str | None
    token: str | None = field(repr=False)  # None leaves it to the hub's client.
    weights: tuple[str, ...] = ()  # In order of preference.
    tokenizer: bool = False
    check_config: Callable[[Path], None] | None = None

    def snapshot(self) -> Path:
        """Return a local snapshot that has all the wanted files, downloading any that are missing."""
        folder = self._cached_snapshot()
        if folder is None or not self._has_weights(folder):
            return self._download(self.revision)
        commit = folder.name  # Missing files must come from the commit that the weights are of.
        listing = self._cached_listing(commit)
        if listing is not None:
            missing = {name for name in self._wanted(listing) if not (folder / name).is_file()}
            missing.update(self._missing_shards(folder, listing))
            # A model that lacks only its processor's files can still serve text.
            is_whole = not missing or (missing <= set(PROCESSOR_FILES) and not self._hub_answers(commit))
            return folder if is_whole else self._download(commit)
        looks_whole = not self.tokenizer or has_tokenizer(folder)
        if looks_whole and not self._hub_answers(commit):
            return folder
        return self._download(commit)

    def choose_gguf(self, file_type: str) -> str:
        from huggingface_hub import HfApi

        with suppress(InputError):  # It may have been published since.
            return gguf_files.choose_model(self._cached_listing(self.revision) or (), file_type, self.name)
        listing = HfApi(token=self.token).list_repo_files(self.name, revision=self.revision)
        return gguf_files.choose_model(listing, file_type, self.name)

    def gguf_model(self, name: str, download: bool) -> Path:
        """Return the first file of a GGUF model, downloading all its files if needed and allowed."""
        from huggingface_hub import snapshot_download, try_to_load_from_cache

        names = gguf_files.split_names(name)
        where: dict[str, Any] = {"cache_dir": self.cache_dir, "revision": self.revision}
        cached = [try_to_load_from_cache(self.name, each, **where) for each in names]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0]))
        if not download:
            raise InputError(
                f"A GGUF model has no config apart from its weights, and {name} is not downloaded. "
                f"Run `hf download {self.name} {' '.join(names)}`, or give the original model."
            )
        self._check_architecture(names[0])
        path = Path(snapshot_download(self.name, allow_patterns=names, token=self.token, **where)) / names[0]
        if not path.is_file():
            raise InputError(f"{self.name} has no {names[0]} on the hub. Check the spelling.")
        return path

    def _check_architecture(self, name: str) -> None:
        """Refuse a GGUF file of an unknown architecture from its first bytes, before it is downloaded."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        from tp_engine.checkpoints.gguf.config import architecture_in, check_architecture

        url = hf_hub_url(self.name, name, revision=self.revision)
        headers = build_hf_headers(token=self.token) | {"Range": f"bytes=0-{HEADER_BYTES - 1}"}
        with get_session().stream("GET", url, headers=headers, timeout=REACH_TIMEOUT) as response:
            if not response.is_success:
                return  # The download meets the same refusal, and explains it.
            start = next(response.iter_bytes(HEADER_BYTES), b"")
        if architecture := architecture_in(start):
            try:
                check_architecture(architecture)
            except InputError as error:
                raise InputError(f"{self.name}/{name}: {error}") from error

    def _cached_snapshot(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        for name in ("config.json", *self.weights, *PUBLISHED):
            path = try_to_load_from_cache(self.name, name, cache_dir=self.cache_dir, revision=self.revision)
            if isinstance(path, str):
                return Path(path.removesuffix(name))
        return None

    def _has_weights(self, folder: Path) -> bool:
        if not self.weights:
            return True
        files = weight_files(folder, self.weights)
        return bool(files) and all(file.is_file() for file in files)

    def _cached_listing(self, revision: str | None) -> list[str] | None:
        """Return the repository's cached list of files.

        It is None if the snapshot was copied, or fetched file by file as transformers does.
        """
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            tree = get_cached_repo_tree(self.name, revision=revision, cache_dir=self.cache_dir)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return [file.path for file in tree]

    def _wanted(self, listing: list[str]) -> list[str]:
        """Return the wanted small files that the repository has: configs, the tokenizer and any index."""
        names = [*CONFIGS, *needed_among(listing), *PROCESSOR_FILES] if self.tokenizer else list(CONFIGS)
        names += [name.removesuffix(INDEX_SUFFIX) + INDEX_SUFFIX for name in self._first_weights(listing)]
        names += sentence_transformers.files_among(listing)
        return [name for name in names if name in listing]

    def _first_weights(self, listing: list[str]) -> list[str]:
        return [name for name in self.weights if name in listing][:1]

    def _missing_shards(self, folder: Path, listing: list[str]) -> list[str]:
        """Only the index says which shards belong: many models publish a second copy in another layout."""
        files = listed_files(folder, self.weights)
        names = [str(file.relative_to(folder)) for file in files if not file.exists()]
        return [name for name in names if name in listing]

    def _hub_answers(self, commit: str) -> bool:
        from huggingface_hub import HfApi

        try:
            HfApi(token=self.token).model_info(self.name, revision=commit, timeout=REACH_TIMEOUT)
        except Exception as error:
            log.warning("Using %s as it is cached: the hub cannot check it (%s).", self.name, _cause(error))
            return False
        return True

    def _download(self, revision: str | None) -> Path:
        from huggingface_hub import HfApi, snapshot_download

        listing = HfApi(token=self.token).list_repo_files(self.name, revision=revision)
        weights = self._first_weights(listing)
        if self.weights and not weights and gguf_files.models_among(listing):
            only_model = gguf_files.choose_model(listing, None, self.name)
            return self.gguf_model(only_model, download=True)
        wanted = self._wanted(listing)
        if not wanted and not weights:
            raise InputError(
                f"{self.name} has no config.json on the hub. Give a model in transformers' form."
            )

        def fetch(names: list[str], revision: str | None) -> Path:
            where: dict[str, Any] = {"revision": revision, "cache_dir": self.cache_dir, "token": self.token}
            return Path(snapshot_download(self.name, allow_patterns=names, **where))

        folder = fetch(wanted or weights, revision)
        if self.check_config and "config.json" in wanted:
            self.check_config(folder)
        if absent := [name for name in weights if not (folder / name).exists()]:
            fetch(absent, folder.name)
        if shards := self._missing_shards(folder, listing):
            fetch(shards, folder.name)
        return folder


def _explain(error: Exception, model: str, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"{model} is gated. Ask for access at https://huggingface.co/{model}, then run `hf auth login` "
            "or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{model} is neither a folder nor a model on the hub. Check the spelling; for a private model, "
            "run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError) and revision:
        return f"{model} has no revision {revision!r} on the hub. Give a branch, a tag or a commit."
    return (
        f"{model} is not a folder or whole in the hub's cache, and cannot be downloaded ({_cause(error)}). "
        "Check the spelling, the network and HF_HUB_OFFLINE, or give a folder."
    )


def _cause(error: Exception) -> str:
    """The first sentence of the client's message."""
    return re.split(r"\n|\. ", str(error).strip())[0].rstrip(".")
