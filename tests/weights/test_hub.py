"""Folders, Hub ids, JSON files and regexes, as the readers of checkpoints and adapters get them."""

import fnmatch
import json

import pytest

from segment_gemm.weights import hub
from segment_gemm.weights.regexes import Regexes


def test_a_hub_id_fetches_each_file_once_and_from_one_commit(tmp_path, monkeypatch):
    cache, revisions = tmp_path / "c0ffee", []

    def download(repo, revision, allow_patterns, **_):
        revisions.append(revision)
        for name in fnmatch.filter(["v[1]/b.json", "v[1]/c.json", "v1/a.json"], *allow_patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            (cache / name).write_text('{"r": 8}')
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    folder = hub.Folder("some/adapter", "adapter", "main", "./v[1]/")
    assert folder.find("a.json", "b.json", "c.json") == cache / "v[1]" / "b.json"
    assert (folder.settings("a.json"), folder.settings("b.json")) == ({}, {"r": 8})
    assert revisions == ["main", "c0ffee"]


@pytest.mark.parametrize("source", ["", "absent", "absent/config.json", "~nobody-at-all/a/b"])
def test_a_missing_folder_is_named(source):
    with pytest.raises(ValueError, match=f"no folder {source}$"):
        hub.Folder(source, "model")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_editors_save_it(encoding, tmp_path):
    text = json.dumps({"é": [{"a": 1}]}, ensure_ascii=False, indent=1)
    (tmp_path / "a.json").write_text(text, encoding=encoding, newline="\r\n")
    assert hub.read_json(tmp_path / "a.json") == {"é": [{"a": 1}]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "should hold an object"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        pytest.param('{"a":' * 33 + "1" + "}" * 33, "at most 32 levels", id="nested"),
        pytest.param("[" * 10**5, "not valid JSON", id="deep"),
        pytest.param(" " * (10**5 + 1), "at most 100000", id="large"),
    ],
)
def test_bad_json_names_its_cause(text, cause, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        hub.read_json(tmp_path / "a.json", 10**5)


@pytest.mark.parametrize(
    "key",
    [
        "((a{1000}){1000}){1000}",
        "(" * 24 + "a" + ")+" * 24,
        "(" * 13 + "a" + "){2}" * 13,
        "(?x:(a{ 1000}){ 9000})",
        f"({'a.' * 200}){{9000}}",
    ],
    ids=["counts", "plus", "small counts", "verbose", "long"],
)
def test_a_regex_that_unrolls_past_the_limit_is_not_compiled(key):
    with pytest.raises(ValueError, match="dynamic has the key"):
        Regexes("dynamic").compile(key)


def test_many_short_repeats_are_within_the_limit():
    key = "|".join(rf"layers\.\d{{2}}\.\w+\.{expert}\." for expert in range(100))
    assert Regexes("dynamic").matches(key, "layers.10.experts.99.w2")
