import importlib.util
import os

import pytest
import torch
from interpreter import fix_boolean_masks

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported


@pytest.fixture(autouse=True, scope="session")
def boolean_masks():
    if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
        fix_boolean_masks()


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
