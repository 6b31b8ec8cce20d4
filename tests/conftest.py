import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported


@pytest.fixture(autouse=True, scope="session")
def boolean_masks():
    """The interpreter splats a scalar comparison in its operands' type, which 3.9 then rejects."""
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        return
    from triton.runtime.interpreter import InterpreterBuilder

    splat = InterpreterBuilder.create_splat

    def create_splat(self, shape, scalar):
        result = splat(self, shape, scalar)
        if scalar.data.dtype == bool:
            result.data = result.data.astype(bool)
        return result

    InterpreterBuilder.create_splat = create_splat


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the tensors are tiny, and other workers want the cores
    yield
    torch.cuda.empty_cache()
