"""A repair that Triton's interpreter needs, in each process that runs it."""


def fix_boolean_masks():
    """The interpreter splats a scalar comparison in its operands' type, which 3.9 then rejects."""
    from triton.runtime.interpreter import InterpreterBuilder

    splat = InterpreterBuilder.create_splat

    def create_splat(self, shape, scalar):
        result = splat(self, shape, scalar)
        if scalar.data.dtype == bool:
            result.data = result.data.astype(bool)
        return result

    InterpreterBuilder.create_splat = create_splat
