"""libyaml reads the ordinary files, and must read them just as ruamel.yaml does."""

import gc
import random

import pytest

from harness.errors import CaseError
from harness.spec import document, load
from harness.spec.text import read_text

ORDINARY = [
    "a: {b: [c, 1], d: (1, 2), e:1, f: g.py:h}\n",
    "a:\n  b: c != 1\n  d:\n  - 1\n  -\n  - e: f  # g\n",
    "a: &x {b: 1}\nc: *x\nd: {<<: *x, e: 'f'}\n",
    'a: "b c"\nd: |\n  e\n  f\ng: >-\n  h\n\n  i\n',
]
SLIPS = [*":,?-[]{}#&*!|>'\"%@`\\ \n\t\x85\u2028\ufeff", "", "", ": ", "- ", "\n  ", "---", "..."]


def outcome(read, text):
    try:
        return repr(read(text))
    except CaseError as error:
        return str(error)


def assert_alike(text):
    assert outcome(document.parse, text) == outcome(document._read_with_ruamel, text), text


def test_libyaml_reads_ordinary_files():
    for text in [*ORDINARY, read_text(min(load.shipped_registry().rglob("*.yaml")))]:
        assert document._read_with_libyaml(text) is not None
        assert_alike(text)


@pytest.mark.parametrize(
    "text",
    [
        "a:\n- \u2028-\n- c\n",
        "a: b\tc\n",
        "&a: b\n",
        "a: >#\n  b\n",
        "a: |\n \n  b\n",
        "a: [!, 1]\n",
        "a: {\n? \n  : b}\n",
        "a: 1\n...\n...",
        "---",
    ],
)
def test_where_the_parsers_differ_ruamel_decides(text):
    assert_alike(text)


def test_a_slip_of_the_keyboard_has_the_same_effect_with_either_parser():
    rng = random.Random(0)
    for _ in range(300):
        text = rng.choice(ORDINARY)
        at = rng.randrange(len(text))
        assert_alike(text[:at] + rng.choice(SLIPS) + text[at + rng.randrange(2) :])


def test_files_are_read_where_pyyaml_was_built_without_libyaml(monkeypatch):
    monkeypatch.setattr("yaml.__with_libyaml__", False)
    monkeypatch.delattr("yaml.CBaseLoader")
    assert document.parse("a: 1\n")[0].value == {"a": 1}


def test_the_garbage_collector_runs_again_after_a_file_is_read(tmp_path):
    (tmp_path / "broken.yaml").write_text("a: [")
    assert load.read([tmp_path], 2**30)[1]
    assert gc.isenabled()
