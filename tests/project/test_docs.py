"""Every Python snippet in the README and the docs runs, and every link leads somewhere."""

import ast
import gc
import inspect
import re
import textwrap
from pathlib import Path

import pytest
import stand_ins
from support import GPU

import segment_gemm as sg

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
each_page = pytest.mark.parametrize("page", PAGES)
MARKDOWN = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")]

# These define every name that they use. The snippets of the others get `stand_ins.StandIns`.
SELF_CONTAINED = {"api.md", "porting.md"}
# By a piece of a snippet's text: what it takes for granted, where the usual names will not do.
SETTINGS = {
    "# a packed batch": stand_ins.packed_batch,
    "pool.generate_batch(": stand_ins.small_cache,
    "layer.intermediate.start": stand_ins.one_rank_of_experts,
    "gate_and_up = ": stand_ins.megatron_layers,
}
# By a piece of a statement. A snippet runs up to the first statement that cannot run here.
NEEDS_A_GPU = ['to_empty(device="cuda")', "torch.cuda.graph("]
NEEDS_PROCESSES = ['"LOCAL_RANK"', "init_device_mesh(", "DistributedConfig"]
# For the comment that stands for loading adapters.
ELLIPSIS = 'for each in ("sql", "chat"): pool.load(each, f"adapters/{each}")'


def snippets(page):
    """Each one's text, with as many lines in front as put it where it is in the page."""
    text = PAGES[page].read_text()
    for found in re.finditer(r"```py(?:thon)?\n(.*?)```", text, re.DOTALL):
        yield "\n" * text.count("\n", 0, found.start(1)) + textwrap.dedent(found[1])


def run(page, snippet, names):
    cannot = NEEDS_PROCESSES + ([] if GPU else NEEDS_A_GPU)
    for statement in ast.parse(snippet).body:
        text = ast.get_source_segment(snippet, statement)
        if any(piece in text for piece in cannot):
            return
        code = ast.parse(ELLIPSIS) if text == "..." else ast.Module([statement], [])
        exec(compile(code, str(PAGES[page]), "exec"), names)


def given(snippet, base):
    usual = stand_ins.StandIns(base)
    used = {node.id for node in ast.walk(ast.parse(snippet)) if isinstance(node, ast.Name)}
    if "attach(" in snippet:  # it makes its own pool, and a model takes only one
        used.discard("pool")
    names = {name: getattr(usual, name) for name in used & set(dir(usual))}
    for piece, setting in SETTINGS.items():
        names |= setting() if piece in snippet else {}
    return names


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    return folder, stand_ins.write_files(folder)


@pytest.mark.parametrize("number", range(len(list(snippets("README.md")))))
def test_each_snippet_of_the_readme_runs_as_it_stands(number, tmp_path, monkeypatch):
    """Whole, in an empty folder, and with no name from another snippet or from here."""
    monkeypatch.chdir(tmp_path)
    exec(compile(list(snippets("README.md"))[number], "README.md", "exec"), {})


@pytest.mark.parametrize("page", [p for p in PAGES if p != "README.md" and any(snippets(p))])
def test_snippets(page, files, monkeypatch):
    folder, base = files
    monkeypatch.chdir(folder)
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # Transformers' takes longer than the snippets
    names = {}
    for snippet in snippets(page):
        if page not in SELF_CONTAINED:
            names |= given(snippet, base)
        run(page, snippet, names)
        assert "y" not in names or names["y"].isfinite().all()
        assert all(result.error is None for result in names.pop("results", {}).values())


def test_the_tables_name_only_what_the_docs_have():
    text = "".join(snippet for page in PAGES for snippet in snippets(page))
    assert [each for each in [*SETTINGS, *NEEDS_A_GPU, *NEEDS_PROCESSES] if each not in text] == []
    assert SELF_CONTAINED <= PAGES.keys()


@each_page
def test_calls_fit_their_signatures(page):
    """Also those in statements that cannot run here."""
    for snippet in snippets(page):
        for call in ast.walk(ast.parse(snippet)):
            if isinstance(call, ast.Call) and re.fullmatch(r"sg[.\w]+", ast.unparse(call.func)):
                keywords = {each.arg: None for each in call.keywords if each.arg}
                function = eval(ast.unparse(call.func), {"sg": sg})
                inspect.signature(function).bind_partial(*call.args, **keywords)


def test_explain_prints_what_its_page_shows(capsys):
    pytest.importorskip("triton")
    names, (imports, gemm, *rest) = {}, snippets("api.md")
    for snippet in (imports, gemm, *(each for each in rest if "explain(" in each)):
        run("api.md", snippet, names)
    assert f"```text\n{capsys.readouterr().out}```" in PAGES["api.md"].read_text()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", MARKDOWN, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_files_that_contributors_are_sent_to_exist(page):
    folders = ROOT, ROOT / "segment_gemm", ROOT / "segment_gemm/lora/pool"
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", prose(ROOT / page))
    assert paths
    assert [path for path in paths if not any((each / path).exists() for each in folders)] == []
