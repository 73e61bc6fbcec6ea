"""The manual's examples run, and its links lead somewhere."""

import re

import pytest
from support import ROOT, write

import harness

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("name", ["python.md", "optimizers.md", "hunting.md"])
def test_python_examples_run(name):
    examples = blocks(ROOT / "docs" / name, "python")
    assert examples
    for example in examples:
        exec(example, {})


def test_the_readmes_case_passes(tmp_path):
    write(tmp_path, {"c.yaml": blocks(PAGES[0], "yaml")[0]})
    results = harness.run(tmp_path, device="cpu", depth="quick", isolate=False)
    assert {result.status for result in results} == {"passed"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
