import importlib.util
import os

import pytest
import torch
from interpreter import repair_interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported


@pytest.fixture(autouse=True, scope="session")
def repaired_interpreter():
    if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
        repair_interpreter()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture
def poisoned_allocations(monkeypatch):
    """New floating-point tensors start as NaN, in place of whatever their memory held."""

    def poisoning(allocate):
        def poisoned(*args, **options):
            new = allocate(*args, **options)
            return new.fill_(torch.nan) if new.is_floating_point() else new

        return poisoned

    monkeypatch.setattr(torch, "empty", poisoning(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))


@pytest.fixture
def unchecked_ids(monkeypatch):
    """Ids and slots on the CPU go unread, as those on a GPU do."""
    monkeypatch.setattr("segment_gemm.runtime.checks.ids", lambda *args: None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the tensors are tiny, and other workers want the cores
    yield
    torch.cuda.empty_cache()
