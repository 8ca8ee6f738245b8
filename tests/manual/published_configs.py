"""Counts how many published configs get a memory plan at their whole length, and says why the others do not.

    python -m tests.manual.published_configs FOLDER

FOLDER holds a folder for each model, with its config.json and any quantization settings. No weights are
needed. The exit status is 1 if a config ends in a traceback, and not in a plan or a clear refusal.
"""

import argparse
import contextlib
import io
import json
import traceback
from collections import Counter
from pathlib import Path

from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.entrypoints.cli.main import main as tp_engine
from tp_engine.errors import InputError

WHOLE, SHORT, REFUSED, CRASHED = "planned at their whole length", "planned shorter", "refused", "crashed"
# One imaginary card that holds any model, so that only the model decides whether there is a plan.
CARD = ["--device_memory", "16000GiB"]


def declared_length(folder):
    config = json.loads((folder / "config.json").read_bytes())
    return (config.get("text_config") or config).get("max_position_embeddings", 0)


def judge(folder):
    """Return the verdict on one model, and its explanation."""
    try:
        length = resolve_model(str(folder), config_only=True).arch.max_positions
    except InputError as error:
        return REFUSED, str(error).removeprefix(f"{folder / 'config.json'}: ").partition(" These are: ")[0]
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = tp_engine(["plan", str(folder), "--json", "--max_model_len", str(length), *CARD])
    if status:
        return CRASHED if "Traceback" in errors.getvalue() else REFUSED, errors.getvalue().strip()
    if not json.loads(output.getvalue())["fits"]:
        return REFUSED, "Its plan does not fit."
    if length < declared_length(folder):
        return SHORT, f"{length:,} of {declared_length(folder):,} tokens"
    return WHOLE, f"{length:,} tokens"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", action="store_true", help="also list the models that get a whole plan")
    args = parser.parse_args()
    counts = Counter()
    for config in sorted(args.folder.glob("*/config.json")):
        try:
            verdict, explanation = judge(config.parent.resolve())
        except Exception:
            verdict, explanation = CRASHED, traceback.format_exc()
        counts[verdict] += 1
        if args.all or verdict != WHOLE:
            print(f"{config.parent.name}: {verdict}: {explanation}", flush=True)
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in (WHOLE, SHORT, REFUSED, CRASHED))
    print(f"Of {counts.total()} configs: {summary}.")
    return 1 if counts[CRASHED] else 0


if __name__ == "__main__":
    raise SystemExit(main())
