import importlib.util
import os

import pytest


def pytest_runtest_setup(item):
    if not importlib.util.find_spec("vllm"):
        absent = pytest.fail if os.environ.get("REQUIRE_VLLM") else pytest.skip
        absent("needs vLLM; `make test-vllm` installs it and runs these")


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """`vllm_ranks`, as the only rank."""
    import vllm_ranks

    with vllm_ranks.joined(tmp_path_factory.mktemp("vllm") / "store", 0, 1):
        yield vllm_ranks
