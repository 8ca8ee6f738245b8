"""One model in the peers' own formats."""

import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from tp_engine.benchmarks.compare.peers.process import BATCH_TIMEOUT, last_error
from tp_engine.checkpoints.gguf.files import is_gguf
from tp_engine.checkpoints.identity import digest, weights_digest
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Role
from tp_engine.errors import EngineError

BITS_WITH_SCALES = {4: 4.5, 8: 8.5, 16: 16}  # What a weight takes in each of the peers' formats.


def nominal_bits(spec: ModelSpec) -> int:
    """16, 8 or 4: the width of the peers' formats that is nearest to the engine's."""
    if not (spec.precision.quantization or is_gguf(spec.path)):
        return 16
    matrices = [it for it in Shard(spec.arch, spec.precision).weights if it.role is Role.MATRIX]
    sizes = [(it.format, it.count * it.rows, len(it.stored_columns)) for it in matrices]
    total_bytes = sum(format.size(rows, columns) for format, rows, columns in sizes)
    bits = 8 * total_bytes / sum(rows * columns for _, rows, columns in sizes)
    return min(BITS_WITH_SCALES, key=lambda nominal: abs(BITS_WITH_SCALES[nominal] - bits))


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
