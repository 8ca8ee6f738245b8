"""Reads a --config file: YAML, with a line of `option: value` for each flag."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from tp_engine.errors import InputError

if TYPE_CHECKING:
    from yaml import Node

MAX_BYTES = 2**20


def read_config(path: Path) -> dict[str, str | list[str]]:
    """Read each option's value as the text that would be typed on the command line.

    The values stay strings, because YAML would turn 0123 and 1.10 into other numbers.
    """
    import yaml

    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is over the limit of 1 MiB for a --config file.")
        yaml.safe_load(data)  # It refuses the tags that stand for Python objects.
        root = yaml.compose(data, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} must hold lines of the form `option: value`.")
        return _options(path, root.value if root else [])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def _options(path: Path, pairs: list[tuple["Node", "Node"]]) -> dict[str, str | list[str]]:
    options: dict[str, str | list[str]] = {}
    seen = set()
    for key, value in pairs:
        name = str(key.value)
        if name.replace("-", "_") in seen:
            raise InputError(f"{path} gives {name} twice. Keep one.")
        seen.add(name.replace("-", "_"))
        if value.tag.endswith(":seq"):
            options[name] = [_as_typed(item) for item in value.value]
        elif not value.tag.endswith(":null"):
            options[name] = _as_typed(value)
        elif value.value == "":  # A key that a template failed to fill in must not mean no key.
            raise InputError(f"{path}: {name} has no value. Give one, or remove the line.")
    return options


def _as_typed(node: "Node") -> str:
    if isinstance(node.value, str):
        return node.value
    import yaml

    return json.dumps(yaml.safe_load(yaml.serialize(node)), default=str)
