"""Every example runs: each page's blocks in order in one folder, and those in the docstrings."""

import doctest
import importlib
import os
import pkgutil
import re
import shlex
import textwrap
from pathlib import Path

import pytest

import napari_congeal
from napari_congeal.cli import main

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^ *```(python|sh)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def examples(page):
    """(language, code) of each Python block and each align or apply command, with true line numbers."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        code = textwrap.dedent(block[2])
        if block[1] == "python":
            yield "python", "\n" * text.count("\n", 0, block.start(2)) + code
        else:
            for command in re.findall(
                r"^napari-congeal ((?:align|apply) .*)", code.replace("\\\n", ""), re.M
            ):
                yield "sh", command


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if any(examples(page))]
MODULES = [module.name for module in pkgutil.walk_packages(napari_congeal.__path__, "napari_congeal.")]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, request, monkeypatch):
    if any("napari.Viewer(" in code for _, code in examples(page)):
        if os.environ.get("QT_QPA_PLATFORM") == "offscreen":
            pytest.skip("needs a display")
        import napari

        request.getfixturevalue("qapp")
        request.addfinalizer(napari.Viewer.close_all)
        monkeypatch.setattr(napari, "run", lambda: None)
    namespace = {"__name__": "__main__"}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page, "exec"), namespace)
        else:
            assert main(shlex.split(code, comments=True)) == 0, code


def test_docstrings(tmp_path_factory, monkeypatch):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name in MODULES:
        for example in doctest.DocTestFinder().find(importlib.import_module(name)):
            if example.examples:
                monkeypatch.chdir(tmp_path_factory.mktemp("docstring"))
                runner.run(example)
    assert runner.tries and not runner.failures


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: napari_congeal\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert set(napari_congeal.__all__) <= set(listed)
