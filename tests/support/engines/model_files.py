"""Reads an installed engine's model files as text. Many cannot be imported without a GPU."""

import ast
import functools
import gc
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tests.support.engines.processes import interpreter

FOLDERS = {"vllm": ("model_executor/models", "models"), "sglang": ("srt/models",)}


class ModelFile(NamedTuple):
    """Attributes:
    model: The file's name, or its folder's.
    groups: The checkpoint's names that go into one parameter.
    unquantized: The class and attribute of each linear layer that gets no `quant_config`.
    """

    path: str
    model: str
    groups: set[tuple[str, ...]]
    unquantized: set[tuple[str, str]]


@functools.cache
def package(engine):
    code = f"import importlib.util as it; print(it.find_spec('{engine}').origin)"
    return Path(
        subprocess.check_output([interpreter(engine), "-c", code], text=True).strip()
    ).parent


@functools.cache
def model_files(engine):
    gc.disable()  # or it walks all of torch again for every few thousand nodes
    try:
        return _read_all(engine)
    finally:
        gc.enable()


def _read_all(engine):
    found = []
    for folder in (package(engine) / name for name in FOLDERS[engine]):
        for path in sorted(folder.rglob("*.py")):
            parts, text = path.relative_to(folder).with_suffix("").parts, path.read_text()
            if {"amd", "xpu"}.isdisjoint(parts) and re.search("(?i)packed_m|stacked|Linear", text):
                found.append(read("/".join(parts), text))
    return found


def vllm_models():
    """The file or folder of each architecture."""
    text = (package("vllm") / "model_executor/models/registry.py").read_text()
    rows = re.findall(r'"(\w+)": \(\s*"([\w.]+)",\s*"\w+",?\s*\)', text)
    return {name: module.removeprefix("vllm.models.").partition(".")[0] for name, module in rows}


def read(path, text):
    visitor = _Visitor()
    visitor.visit(ast.parse(text))
    groups = {group for group in visitor.groups if len(group) > 1}
    return ModelFile(path, path.partition("/")[0], groups, visitor.unquantized)


class _Visitor(ast.NodeVisitor):
    def __init__(self):
        self.groups, self.unquantized, self._owner = set(), set(), ""

    def visit_ClassDef(self, node):
        outer, self._owner = self._owner, node.name
        self.generic_visit(node)
        self._owner = outer

    def visit_Assign(self, node):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        holder = target.value if isinstance(target, ast.Subscript) else target
        name = getattr(holder, "attr", None) or getattr(holder, "id", "")
        if node.value and "packed_modules" in name.lower():
            lists = (it for it in ast.walk(node.value) if isinstance(it, ast.List))
            self.groups |= {tuple(filter(None, map(_text, it.elts))) for it in lists}
        if isinstance(node.value, ast.Call) and _is_unquantized_linear(node.value):
            self.unquantized.add((self._owner, name))
        self.generic_visit(node)

    visit_AnnAssign = visit_Assign

    def visit_List(self, node):
        """`stacked_params_mapping` has rows of the parameter, the checkpoint's name and a shard."""
        rows = [it.elts for it in node.elts if isinstance(it, ast.Tuple) and len(it.elts) == 3]
        self._stack(rows)
        self.generic_visit(node)

    visit_Tuple = visit_List

    def visit_Dict(self, node):
        """A weight mapper has the parameter and the shard under the checkpoint's name."""
        pairs = zip(node.keys, node.values, strict=True)
        pairs = [(k, v.elts) for k, v in pairs if isinstance(v, ast.Tuple) and len(v.elts) == 2]
        self._stack([(parameter, key, shard) for key, (parameter, shard) in pairs])
        self.generic_visit(node)

    def _stack(self, rows):
        stacks = defaultdict(lambda: [{}])
        for parameter, name, shard in rows:
            shard = (
                getattr(shard, "value", None) if isinstance(shard, ast.Constant) else _name(shard)
            )
            is_shard = type(shard) is int or re.fullmatch(r"(index_)?[qkv]|\w*shard\w*", str(shard))
            if _text(parameter) and _text(name) and is_shard:
                spellings = stacks[_text(parameter)]
                if shard in spellings[-1]:  # another checkpoint's names for the same shards
                    spellings.append({})
                spellings[-1][shard] = _text(name)
        self.groups |= {tuple(it.values()) for spellings in stacks.values() for it in spellings}


def _text(node):
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return re.sub(r"\.(weight|bias)$", "", node.value).strip(".") if is_text else None


def _name(node):
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_unquantized_linear(call):
    if not _name(call.func).endswith("Linear"):
        return False
    keywords = {each.arg: each.value for each in call.keywords}
    if "quant_config" in keywords:
        return isinstance(keywords["quant_config"], ast.Constant)
    return None not in keywords and not any("config" in _name(each) for each in call.args)
