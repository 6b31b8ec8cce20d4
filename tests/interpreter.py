"""Repairs that Triton's interpreter needs, in each process that runs it."""

from dataclasses import replace


def repair_interpreter():
    from triton.runtime import interpreter

    _fix_boolean_masks(interpreter.InterpreterBuilder)
    _patch_once_for_each_launch(interpreter)
    # It repeats each integer operation in 64 bits, for an assertion that only `debug` looks at.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _fix_boolean_masks(builder):
    """The interpreter splats a scalar comparison in its operands' type, which 3.9 then rejects."""
    splat = builder.create_splat

    def create_splat(self, shape, scalar):
        result = splat(self, shape, scalar)
        if scalar.data.dtype == bool:
            result.data = result.data.astype(bool)
        return result

    builder.create_splat = create_splat


def _patch_once_for_each_launch(interpreter):
    """It patches all of `triton.language` again at each call of a jit function from another, which
    takes a third of a kernel's time. Only a launch's first patch has a result that is used."""
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            return patch(function)

    def launch_afresh(self, *args, **kwargs):
        modules.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
