"""The folder that `tp-engine build` writes, which holds engine options and the path of a checkpoint."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tp_engine.checkpoints.json_files import read_json, write_json
from tp_engine.checkpoints.native.manifest import FORMAT_VERSION, check_format, is_checkpoint, read_manifest
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import InputError
from tp_engine.user_files.replacing import FileKind, Output

ENGINE_FORMAT = "tp-engine build"
ENGINE = "engine.json"
ENGINE_FILE = FileKind("an engine of tp-engine's", f'.*"{ENGINE_FORMAT}"'.encode())


def is_built_engine(path: Path) -> bool:
    return (path / ENGINE).is_file() and not (path / "config.json").exists() and not is_checkpoint(path)


@dataclass(frozen=True)
class BuiltEngine:
    """What `build` records: where the weights are, and how to run them."""

    # A relative and an absolute path, so that the engine can be moved with or without its checkpoint.
    model_paths: list[str]
    conversion_id: str | None
    tp_size: int
    dtype: str
    quantization: str | None
    random_weights: bool
    medusa: str | None
    options: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "BuiltEngine":
        saved = read_json(folder / ENGINE)
        check_format(folder / ENGINE, saved, ENGINE_FORMAT)
        try:
            return cls(**saved)
        except TypeError as error:
            raise InputError(f"{folder / ENGINE} is damaged ({error}). Run tp-engine build again.") from error

    def all_options(self) -> dict[str, Any]:
        """Return the recorded options, keyed by the names of EngineOptions' fields."""
        precision = {"dtype": self.dtype, "quantization": self.quantization}
        return {**precision, "random_weights": self.random_weights, **self.options}

    def find_model(self, folder: Path) -> Path:
        """Return the model's path, after checking that it is still the conversion that was built from."""
        found = [(folder / path).resolve() for path in self.model_paths if (folder / path).exists()]
        for path in found:
            if (read_manifest(path).conversion_id if is_checkpoint(path) else None) == self.conversion_id:
                return path
        raise InputError(
            f"The engine {folder} was built from {self.model_paths[-1]}, which has "
            f"{'been converted again or replaced' if found else 'been moved or deleted'}. "
            f"Run tp-engine build --checkpoint_dir CHECKPOINT --output_dir {folder} again."
        )


def engine_output(output_dir: Path) -> Output:
    if is_checkpoint(output_dir) or (output_dir / "config.json").exists():
        raise InputError(f"{output_dir} holds a model. Choose another --output_dir for the engine.")
    return Output("--output_dir", output_dir / ENGINE, ENGINE_FILE, makes_folder=True)


def write_engine(checkpoint: ModelSpec, output_dir: Path, options: dict[str, Any]) -> None:
    """Write a folder that points to `checkpoint`, and records `options` for it."""
    engine_output(output_dir).check_replaceable()
    engine = BuiltEngine(
        model_paths=[os.path.relpath(checkpoint.path, output_dir.resolve()), str(checkpoint.path)],
        conversion_id=checkpoint.conversion_id,
        tp_size=checkpoint.tp_size,
        dtype=checkpoint.precision.dtype,
        quantization=checkpoint.precision.quantization,
        random_weights=checkpoint.kind == "random",
        medusa=str(checkpoint.medusa_path) if checkpoint.medusa_path else None,
        options=options,
    )
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        write_json(
            output_dir / ENGINE, {"format": ENGINE_FORMAT, "format_version": FORMAT_VERSION, **asdict(engine)}
        )
    except OSError as error:
        raise InputError(
            f"Cannot write {output_dir}: {error.strerror}. Choose another --output_dir."
        ) from error
