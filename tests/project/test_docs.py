"""The snippets that need no model run as they are written."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page,count,shape",
    [
        ("README.md", 1, (300, 1024)),
        ("docs/api.md", None, (40, 256)),
        ("docs/4bit.md", None, (40, 256)),
    ],
)
def test_snippets(page, count, shape):
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[:count]:
        exec(snippet, names)
    assert names["y"].shape == shape and names["y"].isfinite().all()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
