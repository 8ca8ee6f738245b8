"""OpenVINO GenAI's continuous batching pipeline, on a model that its own tools have exported."""

import os
from functools import partial
from pathlib import Path

from tp_engine.benchmarks.compare.peers.model_files import ModelFiles, run_program
from tp_engine.benchmarks.compare.peers.process import Process
from tp_engine.benchmarks.compare.workloads import Prompts, Workload

FILE_TYPES = {16: "fp16", 8: "int8", 4: "int4"}  # By bits.
NO_USAGE_REPORTS = {"CI": "true", "NNCF_CI": "1"}
EXPORT = Path(__file__).with_name("openvino_export.py")


class OpenVino(Process):
    """The model is exported before the first turn, so that a failure to export is that turn's result."""

    def __init__(self, python: Path, files: ModelFiles, threads: int) -> None:
        self._files = files
        self._file_type = FILE_TYPES[files.bits]
        label = f"OpenVINO {self._file_type}"
        super().__init__(label, "openvino", {"threads": threads}, str(python), NO_USAGE_REPORTS)

    def seconds(self, workload: Workload, prompts: Prompts, decoys: Prompts) -> float:
        self.settings["model"] = str(self.model_folder(self._file_type))
        return super().seconds(workload, prompts, decoys)

    def model_folder(self, file_type: str) -> Path:
        return self._files.path(f"openvino-{file_type}", partial(self._export, file_type))

    def _export(self, file_type: str, target: Path) -> None:
        source = self._files.spec.path.absolute() if file_type == "fp16" else self.model_folder("fp16")
        arguments = ["-P", EXPORT, source, target, file_type]
        run_program(Path(self.python), arguments, os.environ | self.environment)
