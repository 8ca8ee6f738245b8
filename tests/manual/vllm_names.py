"""Finds the names that a release of vLLM adds: python -m tests.manual.vllm_names FOLDER [--write]

FOLDER holds an unpacked wheel of vLLM, which is parsed and never imported. `--write` makes its names the ones
that tests/cli/test_vllm_names.py holds the engine to, and that test then shows which still need a decision.
"""

import argparse
import ast
import json
import re
from pathlib import Path

RECORD = Path(__file__).parents[1] / "cli" / "vllm_names.json"
REQUEST_CLASSES = {
    "/v1/completions": ["CompletionRequest"],
    "/v1/chat/completions": ["ChatCompletionRequest"],
    "/v1/responses": ["ResponsesRequest"],
    "/v1/messages": ["AnthropicMessagesRequest"],
    "/v1/messages/count_tokens": ["AnthropicCountTokensRequest"],
    "/tokenize": ["TokenizeCompletionRequest", "TokenizeChatRequest"],
    "/detokenize": ["DetokenizeRequest"],
}
SOURCES = (
    *("*.py", "engine/*.py", "entrypoints/**/*.py", "lora/request.py"),
    *("v1/engine/async_llm.py", "v1/engine/llm_engine.py"),
)


class Source:
    """The classes of vLLM's public modules, by name."""

    def __init__(self, package):
        self.modules = {
            path.relative_to(package).as_posix(): ast.parse(path.read_text())
            for pattern in SOURCES
            for path in sorted(package.glob(pattern))
        }
        self.classes = {
            node.name: node
            for module in self.modules.values()
            for node in module.body
            if isinstance(node, ast.ClassDef)
        }

    def members(self, name):
        """The statements of a class and of its bases."""
        node = self.classes[name]
        bases = [base for base in map(ast.unparse, node.bases) if base in self.classes]
        return [member for base in bases for member in self.members(base)] + node.body

    def fields(self, name):
        """Each public field's annotation."""
        annotated = [member for member in self.members(name) if isinstance(member, ast.AnnAssign)]
        types = {member.target.id: ast.unparse(member.annotation) for member in annotated}
        return {name: type for name, type in types.items() if name[0] != "_" and "ClassVar" not in type}

    def functions(self, name):
        kinds = ast.FunctionDef | ast.AsyncFunctionDef
        return {member.name: member for member in self.members(name) if isinstance(member, kinds)}

    def methods(self, name):
        return [method for method in self.functions(name) if method[0] != "_"]

    def keywords(self, name):
        return [argument.arg for argument in self.functions(name)["__init__"].args.kwonlyargs]

    def exports(self):
        table = next(node for node in ast.walk(self.modules["__init__.py"]) if isinstance(node, ast.Dict))
        return [key.value for key in table.keys]

    def flags(self, module, classes):
        """The flags that a module adds one by one, and those that it makes from the fields of `classes`."""
        types = {name: type for each in classes for name, type in self.fields(each).items()}
        flags = set()
        for call in ast.walk(self.modules[module]):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "add_argument":
                names = [it.value for it in call.args if isinstance(it, ast.Constant) and it.value[0] == "-"]
                type = "bool" if "store_true" in ast.unparse(call) else ""
                type = next((types[key] for key in map(_keyword, names) if key in types), type)
                flags |= {name + _operands(type) for name in names}
        if "EngineArgs" not in classes[0]:
            flags |= {f"--{name.replace('_', '-')}{_operands(type)}" for name, type in types.items()}
        return flags


def _keyword(flag):
    return flag.lstrip("-").replace("-", "_")


def _operands(type):
    """What follows a flag, as its usage shows it."""
    if type in ("bool", "bool | None"):
        return ""
    return " X X" if re.search(r"(^|\| )(list|set)\[", type) else " X"


def names_in(folder):
    (release,) = folder.glob("vllm-*.dist-info")
    source = Source(folder / "vllm")
    lists = {
        "engine flags": source.flags("engine/arg_utils.py", ["AsyncEngineArgs"]),
        "serve flags": source.flags("entrypoints/common/cli_args.py", ["FrontendArgs"]),
        "run-batch flags": source.flags("entrypoints/launchers/run_batch.py", ["BatchFrontendArgs"]),
        "engine keywords": [*source.fields("AsyncEngineArgs"), *source.keywords("LLM")],
        "package": source.exports(),
        "LLM": source.methods("LLM"),
        "AsyncLLMEngine": source.methods("AsyncLLM"),
        "LLMEngine": source.methods("LLMEngine"),
        **{
            name: source.fields(name) for name in ("SamplingParams", "StructuredOutputsParams", "LoRARequest")
        },
        **{
            route: [field for name in names for field in source.fields(name)]
            for route, names in REQUEST_CLASSES.items()
        },
    }
    return {"release": [release.stem], **{kind: sorted(set(names)) for kind, names in lists.items()}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    recorded = json.loads(RECORD.read_text())
    found = names_in(args.folder)
    for kind, names in found.items():
        for change, changed in (
            ("adds", set(names) - set(recorded.get(kind, ()))),
            ("drops", set(recorded.get(kind, ())) - set(names)),
        ):
            if changed:
                print(f"{kind} {change}: {', '.join(sorted(changed))}")
    if args.write:
        RECORD.write_text(json.dumps(found, indent=1) + "\n")
