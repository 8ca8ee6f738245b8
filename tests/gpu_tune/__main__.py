"""`tp-engine tune`, but writing the card's shipped tile file, and not the user's cache."""

import argparse
import sys
from pathlib import Path

from tp_engine.entrypoints.cli import tune
from tp_engine.errors import TpEngineError

SHIPPED = Path(__file__).parents[2] / "kernels/runtime/gpu/tile_sizes"
TINY_OUTPUT = Path("out/gpu-tune")  # The interpreter's times must never reach a shipped file.


def main():
    parser = argparse.ArgumentParser(prog="make gpu-tune", description=__doc__)
    tune.add_arguments(parser)
    parser.add_argument("--output", type=Path, help="another file to write")
    args = parser.parse_args()
    folder = TINY_OUTPUT if args.tiny else SHIPPED
    try:
        return tune.run(args, output_for=lambda card: args.output or folder / f"sm_{card.capability}.json")
    except TpEngineError as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
