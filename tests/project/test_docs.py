"""The manual's examples run, and its links lead somewhere."""

import re
import textwrap

import pytest
import torch
import typer
from support import ROOT, write

import harness
from harness.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "name",
    [
        "python.md",
        "fused-kernels.md",
        "large-samples.md",
        "optimizers.md",
        "hunting.md",
        "scanning.md",
        "training.md",
        "reports.md",
    ],
)
def test_python_examples_run(name):
    """Those of findings.md have a test of their own."""
    examples = blocks(ROOT / "docs" / name, "python")
    assert examples
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for example in examples:
            exec(example, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_only_options_that_exist(page):
    commands = typer.main.get_command(app).commands
    text = page.read_text()
    for name, rest in re.findall(r"(?:^|`)harness ([a-z]+)\b([^`#>\n]*)", text, re.MULTILINE):
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"(?<= )--?[a-z][a-z-]*", rest)) <= options, (name, rest)
    targets = re.findall(r"(?:^|`)make ([a-z][a-z-]+)", text, re.MULTILINE)
    assert [target for target in targets if f"\n{target}:" not in (ROOT / "Makefile").read_text()] == []


def test_the_manual_names_every_command():
    manual = (ROOT / "docs/running.md").read_text()
    assert [name for name in typer.main.get_command(app).commands if f"`harness {name}" not in manual] == []


KERNELS = """
import torch
def rms_norm_ref(x, w, eps): return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w
def rms_norm(x, w, eps): return rms_norm_ref(x.double(), w.double(), eps).to(x.dtype)
"""


@pytest.mark.parametrize(("page", "index"), [("cases.md", 0), ("cases.md", -1), ("optimizers.md", 0)])
def test_whole_cases_pass(page, index, tmp_path):
    write(tmp_path, {"c.yaml": blocks(ROOT / "docs" / page, "yaml")[index], "kernels.py": KERNELS})
    results = harness.run(tmp_path, device="cpu", dtype="bf16", depth="quick", isolate=False)
    assert results[0].status == "passed", str(results[0])


def test_the_examples_of_known_answers_pass(tmp_path):
    (keys,) = (block for block in blocks(ROOT / "docs/cases.md", "yaml") if block.startswith("examples"))
    kernel = "def op(x, dim=0):\n    x.size(dim)\n    return x.exp()"
    write(tmp_path, {"c.yaml": "c:\n" + textwrap.indent(f"op: k.py:op\n{keys}", "  "), "k.py": kernel})
    assert {result.status for result in harness.run(tmp_path, device="cpu", isolate=False)} == {"passed"}


def test_the_readmes_case_passes(tmp_path):
    write(tmp_path, {"c.yaml": blocks(PAGES[0], "yaml")[0]})
    results = harness.run(tmp_path, device="cpu", depth="quick", isolate=False)
    assert {result.status for result in results} == {"passed"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, _, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(#([^)]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor
