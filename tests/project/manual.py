"""Follows a page of the manual as a reader would, one code block after another.

- A block whose first line is a comment with a file's name is saved as that file. If it is a diff, it edits the file.
- Any other Python block runs, and so does each line of a shell block. Any other YAML block holds cases that must pass.
- A text block quotes what the block before it printed, with `...` for lines that are left out.
  A block may fail only if such a quote follows it.
"""

import contextlib
import io
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import typer
from ruamel.yaml import YAML
from support import ROOT, invoke, pytest_in, write

import harness
from harness.cli import app

NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?")


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        named = re.match(r"# ([\w./-]+\.(?:py|yaml|yml|toml))\n", self.text)
        return named and named[1]


def blocks(page):
    return [Block(*found) for found in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)]


def options_of(command):
    return {option for parameter in typer.main.get_command(app).commands[command].params for option in parameter.opts}


def save(block):
    if block.language != "diff":
        write(Path.cwd(), {block.file: block.text})
        return
    old, new = ("".join(re.findall(rf"^\{sign}(.*\n)", block.text, re.MULTILINE)) for sign in "-+")
    text = Path(block.file).read_text()
    assert text.count(old) == 1
    Path(block.file).write_text(text.replace(old, new))


def make_the_tutorials_project():
    """Other pages go on from its mended kernel and its case."""
    for block in blocks(ROOT / "docs/tutorial.md"):
        if block.file:
            save(block)


class Reader:
    def __init__(self, quick):
        """A `quick` one runs fewer samples and dtypes than the page's commands ask for."""
        self._quick = quick
        self._variables = {}

    def follow(self, page):
        found = blocks(page)
        for block, following in zip(found, [*found[1:], Block("", "")], strict=True):
            if block.language == "text":
                continue
            has_succeeded, printed = self.run(block)
            if following.language == "text":
                assert_quotes(following.text, printed)
            else:
                assert has_succeeded, f"{block.text}\n{printed}"

    def run(self, block):
        """Whether it succeeded, and what it printed."""
        if block.file:
            save(block)
            return self._run_workflow(block.text) if block.file.startswith(".github") else (True, "")
        if block.language == "python":
            return self._run_python(block.text)
        if block.language == "yaml":
            return _run_cases(block.text)
        assert block.language == "sh", f"nothing runs this block:\n{block.text}"
        return self._run_lines(block.text.splitlines())

    def _run_python(self, code):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                exec(code, self._variables)
            except AssertionError as error:
                return False, f"{printed.getvalue()}AssertionError: {error}"
        return True, printed.getvalue()

    def _run_workflow(self, text):
        jobs = YAML(typ="safe").load(text)["jobs"].values()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
            return self._run_lines([step["run"] for job in jobs for step in job["steps"] if "run" in step])

    def _run_lines(self, lines):
        outcomes = [self._run_line(line) for line in lines]
        return all(code == 0 for code, _ in outcomes), "".join(printed for _, printed in outcomes)

    def _run_line(self, line):
        program, *words = shlex.split(line.replace("cuda", "cpu"), comments=True)
        # Installing has its own test, and make would start these tests again.
        if program in ("pip", "make"):
            return 0, ""
        if program == "harness":
            return self._run_harness(words)
        if program == "pytest":
            done = pytest_in(Path.cwd(), *words)
        else:
            done = subprocess.run(line, shell=True, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    def _run_harness(self, words):
        target = None
        if ">" in words:
            *words, _, target = words
        # The libraries' examples take minutes, and have tests of their own.
        if examples := [str(ROOT / word) for word in words if word.startswith("examples/")]:
            words = ["list", *examples]
        extras = [["--no-isolate"], ["--device", "cpu"]]
        if self._quick and words[0] in ("run", "record", "mutate"):
            # Each shard needs a check.
            extras += [["--depth", "quick"], ["--dtype", "bf16,fp32" if "--shard" in words else "bf16"]]
        for extra in extras:
            if extra[0] in options_of(words[0]) and extra[0] not in words:
                words += extra
        done = invoke(*words)
        if target is None:
            return done.exit_code, done.output
        Path(target).write_text(done.stdout)
        return done.exit_code, done.stderr


def _run_cases(text):
    write(Path.cwd(), {"example.yaml": text})
    results = harness.run("example.yaml", device="cpu", dtype="bf16", depth="quick", isolate=False)
    return bool(results) and all(results), "\n".join(map(str, results))


def assert_quotes(quote, printed):
    """The words must be the same. So must most numbers, but which element is the worst can depend on the CPU."""
    shown = f"The manual quotes:\n{quote}\nThe real output is:\n{printed}"
    parts = []
    for passage in re.split(r"^ *\.\.\.\n", quote, flags=re.MULTILINE):
        words = [re.escape(piece) for piece in NUMBER.split(_plain(passage))]
        parts.append(f"({NUMBER.pattern})".join(words))
    found = re.search(".*?".join(parts), _plain(printed))
    assert found, shown
    same = [quoted == real for quoted, real in zip(NUMBER.findall(_plain(quote)), found.groups(), strict=True)]
    assert sum(same) >= len(same) / 2, shown


def _plain(text):
    """Without the line breaks, and without the widths of a table's columns."""
    return " ".join(re.sub(r"-{3,}", "---", text).split())
