"""Writes a model for OpenVINO: `SOURCE TARGET fp16` from Hugging Face's files, `int8` or `int4` from that.

It runs as a script, under OpenVINO's own Python.
"""

import shutil
import sys
from importlib import import_module
from pathlib import Path

GRAPH = "openvino_model.xml"
INT4_GROUP = 64  # Larger groups are faster, and the default of 128 does not divide every model's width.


def export(source: Path, target: Path) -> None:
    optimum = import_module("optimum.intel")
    model = optimum.OVModelForCausalLM.from_pretrained(source, export=True, load_in_8bit=False, compile=False)
    model.config.save_pretrained(target)
    import_module("openvino").save_model(model.model, target / GRAPH, compress_to_fp16=True)


def quantize(source: Path, target: Path, file_type: str) -> None:
    nncf = import_module("nncf")
    openvino = import_module("openvino")
    model = openvino.Core().read_model(source / GRAPH)
    if file_type == "int8":
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_SYM)
    else:
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT4_SYM, group_size=INT4_GROUP)
    target.mkdir()
    shutil.copy(source / "config.json", target)
    openvino.save_model(model, target / GRAPH, compress_to_fp16=False)


def main(source: str, target: str, file_type: str) -> None:
    if file_type == "fp16":
        export(Path(source), Path(target))
    else:
        quantize(Path(source), Path(target), file_type)


if __name__ == "__main__":
    main(*sys.argv[1:])
