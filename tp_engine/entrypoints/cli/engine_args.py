"""The engine's options as an object, and as flags for a script's own command line, as vLLM has them."""

import argparse
import sys
from collections.abc import Iterable
from dataclasses import dataclass, make_dataclass
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from tp_engine.config.compat.vllm_names import OWN_NAMES, VLLM_OPTIONS, own_options
from tp_engine.config.keywords import with_vllm_keywords
from tp_engine.entrypoints.cli.options import add_engine_flags
from tp_engine.entrypoints.cli.parser import Parser, add_flag
from tp_engine.frontend.models import make_options, world_size
from tp_engine.planner.fit import STEP_SIZES

OPTION_NAMES = (*OWN_NAMES, *VLLM_OPTIONS)  # The model is first.
AllOptions: Any = make_dataclass("AllOptions", [(name, Any, None) for name in OPTION_NAMES])


class FlexibleArgumentParser(Parser):
    """Takes the engine's flags in each of their spellings, and is otherwise argparse's own."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else list(args)
        return super().parse_known_args(list(self._respelled(words)), namespace)

    def error(self, message: str) -> NoReturn:
        argparse.ArgumentParser.error(self, message)


@with_vllm_keywords(accepted=(), unsupported={})
@dataclass(repr=False)
class EngineArgs(AllOptions):  # type: ignore[misc]
    """The keywords of `LLM` as a dataclass, under our names and vLLM's. One that is not given is None."""

    def __repr__(self) -> str:
        given = {
            name: value for name, value in vars(self).items() if value is not None and name != "hf_token"
        }
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in given.items())})"

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The engine's flags among a script's parsed arguments."""
        return cls(**{name: value for name, value in vars(args).items() if name in OPTION_NAMES})

    def create_engine_config(self) -> SimpleNamespace:
        """Check the options, and return the few sizes from vLLM's config by which callers size their queues.

        A batch size that is not given is the largest that the planner may choose.
        """
        options = make_options(own_options(vars(self)))
        stages = options.pp_size or 1
        largest_batch = max(sequences for sizes in STEP_SIZES.values() for _, sequences in sizes)
        return SimpleNamespace(
            scheduler_config=SimpleNamespace(max_num_seqs=options.max_batch_size or largest_batch),
            parallel_config=SimpleNamespace(
                tensor_parallel_size=world_size(options) // stages,
                pipeline_parallel_size=stages,
                data_parallel_size=options.dp_size,
            ),
        )

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add flags whose parsed values are the keywords of `LLM`."""
        add_flag(parser, ["model"], str, "hub id, Hugging Face folder, checkpoint or built engine")
        add_engine_flags(parser)
        return parser


class AsyncEngineArgs(EngineArgs):
    """The same options, under the name that goes with `AsyncLLMEngine`."""
