"""Lists what a program may rely on. `released.json` is this script's output at the last release."""

import importlib
import inspect
import json

import torch

from segment_gemm import cli

PACKAGES = ["", ".gemm", ".lora", ".moe", ".parallel", ".integrations"]


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in found
    ]


def callables():
    """Each exported function, class and public method, under every path that it has."""
    for package in PACKAGES:
        module = importlib.import_module(f"segment_gemm{package}")
        for name in module.__all__:
            if inspect.ismodule(value := getattr(module, name)):
                continue
            yield f"{module.__name__}:{name}", value
            yield f"{value.__module__}:{name}", value
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith("_") and callable(method := getattr(value, member)):
                    yield f"{module.__name__}:{name}.{member}", method


def schemas():
    return sorted(
        str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("segment_gemm::")
    )


def flags():
    commands = cli._parser()._subparsers._group_actions[0].choices
    return sorted(
        f"{name} {flag} {choice}".strip()
        for name, parser in commands.items()
        for action in parser._actions
        for flag in action.option_strings
        for choice in action.choices or [""]
    )


if __name__ == "__main__":
    # Only `attach` makes a pool, so its constructor's arguments are not public.
    found = {
        path: None if path.endswith(":Pool") else parameters(value) for path, value in callables()
    }
    surface = {"callables": found, "schemas": schemas(), "flags": flags()}
    print(json.dumps(surface, indent=1))
