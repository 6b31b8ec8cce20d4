"""Imports run one way, as docs/architecture.md says. Those inside functions count too."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "segment_gemm"
# Within a package, a child may import only itself and those in earlier groups.
ORDER = {
    "": "scheduler < runtime < kernels reference < weights < gemm < moe < lora"
    " < parallel check < integrations < __init__ < bench < tune < cli < __main__",
    "kernels": "common < hopper < gemm < lora < moe < __init__",
    "lora/pool": "slots < selection < layers residency < loading < attachment < continuous < pool"
    " < __init__",
    "lora": "planning < delta < fused_linear < precompile < model < peft < pool < __init__",
}
MODULES = {p.relative_to(PACKAGE).with_suffix("").parts: p for p in PACKAGE.rglob("*.py")}


def imports_of(module):
    """The files that it imports, each as a tuple of names."""
    package = ".".join(("segment_gemm", *module[:-1]))
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        for first, *path in (name.split(".") for name in names):
            if first == "segment_gemm":
                files = path, [*path, "__init__"], path[:-1], [*path[:-1], "__init__"]
                yield next(tuple(file) for file in files if tuple(file) in MODULES)


@pytest.mark.parametrize("package", ORDER)
def test_imports_point_to_lower_layers(package):
    prefix = tuple(package.split("/")) if package else ()
    groups = [group.split() for group in ORDER[package].split("<")]
    level = {name: nth for nth, group in enumerate(groups) for name in group}
    inside = {module: module[len(prefix)] for module in MODULES if module[: len(prefix)] == prefix}
    assert set(inside.values()) == level.keys()
    upward = [
        (module, other)
        for module, child in inside.items()
        for other in imports_of(module)
        if other in inside and inside[other] != child and level[inside[other]] >= level[child]
    ]
    assert upward == []


def test_no_plug_in_uses_the_pool():
    plug_ins = [module for module in MODULES if module[0] == "integrations"]
    used = {other for module in plug_ins for other in imports_of(module)}
    assert ("moe", "experts") in used
    assert [other for other in used if other[:2] == ("lora", "pool")] == []


def test_no_import_cycles():
    order = graphlib.TopologicalSorter({module: set(imports_of(module)) for module in MODULES})
    assert set(order.static_order()) == MODULES.keys()
