"""Refuses a file that lacks a tensor of the model that its config says was trained."""

from collections.abc import Iterator, Mapping

from torch import nn

from segment_gemm.lora.model.targets import Target, media_paths

from .config import Config
from .entries import ModuleTensors
from .keys import unwrapped


def check(
    config: Config,
    model: nn.Module,
    entries: Mapping[nn.Module, ModuleTensors],
    targets: Mapping[nn.Module, Target],
) -> None:
    """The base model's untrained values would otherwise stand in for it."""
    if not config.saved and config.bias == "none":
        return
    present = {
        (module, key.attribute)
        for module, entry in entries.items()
        for name, key in entry.copies
        if ".original_module." not in name  # PEFT's frozen copy of a module to save
    }
    shared = {id(getattr(module, attribute)) for module, attribute in present}
    for path, module in _saved_modules(config, model):
        for name, value in module.named_parameters(recurse=False):
            if (module, name) not in present and not (config.keeps_ties and id(value) in shared):
                raise ValueError(
                    f"the config saves {path} (by modules_to_save or task_type), but the file has "
                    f"no {path}.{name}; save the adapter again, or if that module was not "
                    "trained, take it out of the config"
                )
    for path, module in _with_trained_biases(config, model, entries):
        if module in targets and targets[module].bias_varies:
            continue  # all ranks must decide alike
        if (bias := module._parameters.get("bias")) is not None and id(bias) not in shared:
            raise ValueError(
                f"the config sets bias to {config.bias!r}, but the file has no {path}.bias; save "
                'the adapter again, or set bias to "none" to serve it with the base model\'s biases'
            )


def _saved_modules(config: Config, model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """PEFT matches a name with the last whole parts of a path, and allows one that matches none."""
    names = set(config.saved)
    for path, module in model.named_modules():
        parts = unwrapped(path).split(".")
        if any(".".join(parts[start:]) in names for start in range(len(parts))):
            yield from module.named_modules(prefix=path)


def _with_trained_biases(
    config: Config, model: nn.Module, entries: Mapping[nn.Module, ModuleTensors]
) -> list[tuple[str, nn.Module]]:
    if config.bias == "lora_only":
        return [(entry.path, module) for module, entry in entries.items() if entry.pieces]
    if config.bias == "none":
        return []
    modules, towers = dict(model.named_modules()), media_paths(model)
    is_for_text = not any(modules[path] in entries for path in towers)
    return [(path, each) for path, each in modules.items() if not (is_for_text and path in towers)]
