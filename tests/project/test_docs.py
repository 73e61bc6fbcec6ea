"""The manual's examples run, and what it says of the code holds. `make docs` checks its links."""

import re
import shutil
import sys
import tomllib

import pytest
import torch
import typer
from manual import Reader, assert_quotes, blocks, make_the_tutorials_project, options_of
from support import ROOT, set_aside

import harness
from harness.cli import app
from harness.spec.case import Case
from harness.spec.parts import Input, Known, Output
from harness.spec.vocabulary import KNOWN_KINDS

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
# Their examples have tests of their own.
TESTED_ELSEWHERE = ("findings.md",)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty folder to work in, from which Python imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with torch.random.fork_rng(devices=[]), set_aside("kernels"):
        torch.manual_seed(0)
        yield tmp_path
        for file in tmp_path.glob("*.py"):
            sys.modules.pop(file.stem, None)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.name not in TESTED_ELSEWHERE], ids=lambda page: page.name
)
def test_a_reader_can_follow_the_page(page, project):
    is_tutorial = page.name == "tutorial.md"
    if not is_tutorial:
        make_the_tutorials_project()
        shutil.copy(ROOT / "cases/quantised.py", project)
    Reader(quick=not is_tutorial).follow(page)


@pytest.mark.parametrize(
    "quote", ["out is off by 4.59 times its bound", "out is off by 9 times its tolerance in 5 of 6"]
)
def test_a_stale_quote_is_noticed(quote):
    printed = "FAILED: out is off by 4.59 times its tolerance in 2 of 2 samples"
    assert_quotes("FAILED: out is off by 4.6\n...\nin 2 of 2 samples", printed)
    with pytest.raises(AssertionError, match="The real output is"):
        assert_quotes(quote, printed)


def test_the_worked_example_has_the_numbers_of_the_code():
    page = DOCS / "error-model.md"
    variables = {}
    exec(blocks(page)[0].text, variables)
    x, w = variables["x"], variables["w"]
    (failure,) = harness.check(variables["dot"], x, w, reference=lambda x, w: (x * w).sum(), backward=False).failures

    table = re.search(r"\| Step \|.*?\n\n", page.read_text(), re.DOTALL)[0]
    total, sizes, of_products, of_sum, bound, half_ulp, tolerance = map(
        float, re.findall(r"\| ([\d.]+)\b.* \|\n", table)
    )
    products, n = x.double() * w.double(), len(x)
    assert (total, sizes) == (failure.want, products.abs().sum())
    assert (of_products, of_sum) == (3 * sizes, sizes * (1 + n**0.5 / 8) + total * (n**0.5 / 2 + n / 32))
    assert (of_products + of_sum) * 2**-20 == pytest.approx(failure.allowed - half_ulp, rel=1e-6)
    assert (bound, tolerance) == (round(failure.allowed - half_ulp, 5), round(failure.allowed, 5))
    assert (failure.got, failure.ratio) == (254, pytest.approx(7 / bound, rel=1e-2))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_only_options_that_exist(page):
    text = page.read_text()
    for name, rest in re.findall(r"`harness ([a-z]+)\b([^`#>\n]*)", text):
        assert set(re.findall(r"(?<= )--?[a-z][a-z-]*", rest)) <= options_of(name), (name, rest)
    targets = re.findall(r"(?:^|`)make ([a-z][a-z-]+)", text, re.MULTILINE)
    assert [target for target in targets if f"\n{target}:" not in (ROOT / "Makefile").read_text()] == []


def test_the_reference_names_every_command_option_and_kind_of_failure():
    commands = [f"harness {name}" for name in typer.main.get_command(app).commands]
    options = [option for option in options_of("run") if option.startswith("-")]
    manual = (DOCS / "running.md").read_text()
    assert [name for name in (*commands, *options, *KNOWN_KINDS) if f"`{name}" not in manual] == []


def test_the_reference_names_every_key():
    keys = {key for model in (Case, Input, Output, Known) for key in model.model_fields} - {"name"}
    manual = (DOCS / "cases.md").read_text() + (DOCS / "optimizers.md").read_text()
    assert keys - set(re.findall(r"`(\w+)[`:]", manual)) == set()


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (DOCS / "architecture.md").read_text())
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / "harness" / path).exists() and not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_readmes_scores_are_the_measured_ones():
    rows = re.findall(r"\| (\d+) \| (\d+) \| (\d+) \| (\d+) \|", (ROOT / "README.md").read_text())
    scores = [f"{caught} / {alarms}" for row in rows for caught, alarms in (row[:2], row[2:])]
    assert len(scores) == 6
    assert [score for score in scores if score not in (DOCS / "measurements.md").read_text()] == []


def test_the_reasons_for_inconclusive_are_those_of_the_code():
    code = "".join(file.read_text() for file in (ROOT / "harness").rglob("*.py"))
    rows = "".join(re.findall(r"^\|.*", (DOCS / "inconclusive.md").read_text(), re.MULTILINE))
    phrases = [quoted for quoted in re.findall(r"`([^`]*)`", rows) if quoted.count(" ") >= 2]
    assert len(phrases) > 8
    assert [phrase for phrase in phrases if phrase not in code] == []


def test_the_glossary_is_short():
    terms = re.findall(r"^\| [a-z]", (DOCS / "glossary.md").read_text(), re.MULTILINE)
    assert 0 < len(terms) <= 20


def test_the_changelog_starts_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_each_slow_test_is_still_there():
    for line in (ROOT / "tests/slow.txt").read_text().splitlines():
        file, name = re.match(r"--deselect=(.*?)::(\w+)", line).groups()
        assert f"def {name}(" in (ROOT / file).read_text()
