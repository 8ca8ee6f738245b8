"""Write a synthetic dataset, with the flags of TensorRT-LLM's prepare_dataset.py."""

import argparse
import logging
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tp_engine.benchmarks.bench import datasets
from tp_engine.checkpoints.overrides import Overrides
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import check_number
from tp_engine.entrypoints.cli.options import add_model, given_model
from tp_engine.entrypoints.cli.parser import add_flag
from tp_engine.errors import InputError
from tp_engine.frontend.models import make_options
from tp_engine.frontend.text import load_tokenizer
from tp_engine.user_files.replacing import Output, check_outputs

log = logging.getLogger("tp_engine")
# The two numbers that each distribution takes, for the inputs and again for the outputs.
DISTRIBUTIONS = {"token-norm-dist": ("mean", "stdev"), "token-unif-dist": ("min", "max")}
SIDES = ("input", "output")
MAX_REQUESTS = 5_000_000
MAX_TOKENS = 200_000_000  # At 8 bytes for each id, the file stays within the size that `bench` reads.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, ["tokenizer", "model"], "the model whose token ids to draw")
    parser.add_argument("distribution", choices=DISTRIBUTIONS, help="of the lengths; token ids are uniform")
    add_flag(parser, ["revision"], str, "the model's branch, tag or commit on the hub")
    destination = parser.add_mutually_exclusive_group()
    add_flag(destination, ["output"], Path, "(default: %(default)s)", default="preprocessed_dataset.json")
    destination.add_argument("--stdout", action="store_true", help="print JSON Lines instead of a file")
    add_flag(parser, ["overwrite"], bool, "replace an --output that is not an earlier dataset")
    add_flag(parser, ["random_seed"], int, "(default: 420)", default=420)
    add_flag(parser, ["num_requests"], int, "samples to write", required=True)
    add_flag(parser, ["prefix_len"], int, "common tokens to put before each input", default=0)
    for distribution, numbers in DISTRIBUTIONS.items():
        group = parser.add_argument_group(distribution)
        for side in SIDES:
            for number in numbers:
                add_flag(group, [f"{side}_{number}"], int, f"of the {side} lengths")


def run(args: argparse.Namespace) -> int:
    model = given_model(args)
    if model is None:
        raise InputError("Give the model whose token ids to draw, as MODEL or --tokenizer.")
    settings = _settings(args)
    rng = np.random.default_rng(args.random_seed)
    input_lengths = _lengths(args, "input", rng)
    output_lengths = _lengths(args, "output", rng)
    total = input_lengths.sum() + args.prefix_len * args.num_requests
    if total > MAX_TOKENS:
        raise InputError(f"That is {total:,} input tokens, and the limit is {MAX_TOKENS:,}. Ask for fewer.")

    # With random weights, only the config and the tokenizer's files are needed.
    options = make_options({"model": model, "revision": args.revision, "random_weights": True})
    spec = resolve_model(model, random_weights=True, overrides=Overrides.of(options))
    output = Output("--output", args.output, datasets.DATASET, overwrite=bool(args.overwrite))
    if not args.stdout:
        check_outputs([output], reads=[model, spec.path, args.config])
    vocab_size = spec.arch.vocab_size
    special_ids = set(spec.eos_ids)
    if tokenizer := load_tokenizer(spec):
        vocab_size = min(vocab_size, tokenizer.vocab_size)
        special_ids |= tokenizer.special_ids

    lengths = zip(input_lengths, output_lengths, strict=True)
    samples = datasets.synthesize(rng, vocab_size, lengths, prefix_len=args.prefix_len, avoid=special_ids)
    if args.stdout:
        print(datasets.to_json_lines(samples), end="")
        return 0
    metadata = {"workload_type": args.distribution, "tokenizer_vocabsize": vocab_size, **settings}
    output.write(datasets.to_json(samples, metadata))
    log.info("wrote %d samples to %s", len(samples), args.output)
    return 0


def _settings(args: argparse.Namespace) -> dict[str, int]:
    """Check and return the dataset's settings. A distribution needs all its own flags, and no others."""
    check_number("num_requests", args.num_requests, 1, MAX_REQUESTS, whole=True)
    check_number("prefix_len", args.prefix_len, 0, MAX_TOKENS, whole=True)
    check_number("random_seed", args.random_seed, 0, whole=True)
    settings = {name: getattr(args, name) for name in ("num_requests", "prefix_len", "random_seed")}
    for distribution, numbers in DISTRIBUTIONS.items():
        for side, number in product(SIDES, numbers):
            name = f"{side}_{number}"
            value = getattr(args, name)
            if distribution != args.distribution:
                if value is not None:
                    raise InputError(f"{args.distribution} does not take --{name}.")
            elif value is None:
                raise InputError(f"{args.distribution} needs --{name}.")
            else:
                check_number(name, value, 0 if number == "stdev" else 1, MAX_TOKENS, whole=True)
                settings[name] = value
    return settings


def _lengths(args: argparse.Namespace, side: str, rng: np.random.Generator) -> NDArray[np.int64]:
    first, second = (int(getattr(args, f"{side}_{number}")) for number in DISTRIBUTIONS[args.distribution])
    count = int(args.num_requests)
    if args.distribution == "token-norm-dist":
        return np.rint(rng.normal(first, second, count)).clip(1).astype(np.int64)
    if first > second:
        raise InputError(f"--{side}_min is {first}, which is above --{side}_max, {second}. Swap them.")
    return rng.integers(first, second, count, endpoint=True)
