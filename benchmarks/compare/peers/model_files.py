"""One model in the peers' own formats."""

import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from tp_engine.benchmarks.compare.peers.process import BATCH_TIMEOUT, last_error
from tp_engine.checkpoints.identity import digest, weights_digest
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import EngineError
from tp_engine.quantization.formats import FORMATS

NEAREST_TO_8_BITS = 6.5  # Bits for each weight, with its share of a scale.


def nominal_bits(spec: ModelSpec) -> int:
    """16, 8 or 4: the width of the peers' formats that is nearest to the engine's."""
    quantization = spec.precision.quantization
    if not quantization:
        return 16
    columns = 4096
    bits = 8 * FORMATS[quantization].size(1, columns) / columns
    return 8 if bits > NEAREST_TO_8_BITS else 4


class ModelFiles:
    """Each is written on first use, and appears whole or not at all. They stay in `folder`, if given."""

    def __init__(self, spec: ModelSpec, folder: Path | None = None) -> None:
        self.spec = spec
        self.bits = nominal_bits(spec)
        if folder:
            folder = folder.absolute()
            folder.mkdir(parents=True, exist_ok=True)
        self._scratch = TemporaryDirectory(prefix="tp-engine-peers-", dir=folder)
        self._folder = folder or Path(self._scratch.name)

    def path(self, name: str, write: Callable[[Path], object]) -> Path:
        """Of a file or a folder, which `write` makes at the path that it is given."""
        path = self._folder / self._model_digest / name
        if path.exists():
            return path
        partial = Path(self._scratch.name, f"{name}.partial")
        write(partial)
        path.parent.mkdir(exist_ok=True)
        return partial.rename(path)

    def close(self) -> None:
        self._scratch.cleanup()

    @cached_property
    def _model_digest(self) -> str:
        """Of the files alone, so that it is the same in every version of the engine."""
        return digest([weights_digest(self.spec), (self.spec.path / "config.json").read_text("utf-8")])


def run_program(
    program: Path, arguments: Sequence[object], environment: Mapping[str, str] | None = None
) -> str:
    """What it printed. Every path must be absolute."""
    with TemporaryDirectory() as elsewhere:  # ik_llama.cpp leaves a log wherever it runs.
        done = subprocess.run(
            [program, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=elsewhere,
            env=environment,
            text=True,
            errors="replace",
            timeout=BATCH_TIMEOUT,
        )
    if done.returncode:
        raise EngineError(f"{program.name} exited with {done.returncode}: {last_error(done.stdout)}")
    return done.stdout
