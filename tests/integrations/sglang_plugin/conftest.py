import importlib.util
import os

import pytest


def pytest_runtest_setup(item):
    if not importlib.util.find_spec("sglang"):
        absent = pytest.fail if os.environ.get("REQUIRE_SGLANG") else pytest.skip
        absent("needs SGLang; `make test-sglang` installs it and runs these")


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """`sglang_ranks`, as the only rank."""
    import sglang_ranks

    with sglang_ranks.joined(tmp_path_factory.mktemp("sglang"), 0, 1):
        yield sglang_ranks
