"""Any case file is read, or is refused with a place and a cause. None gives a traceback."""

import copy
import json
import random

import pytest
from ruamel.yaml import YAML

from harness.plan.planning import plan_all
from harness.spec import load
from harness.spec.options import Options
from harness.spec.schema import case_file_schema
from harness.spec.sources import digest

SOUND = [
    """
    op: torch.softmax
    reference: k.py:op
    inputs: {x: {shape: [B, D // 2], range: [0, 1]}, w: [D], i: {shape: [B], integers: [0, D]}, c: {data: [1, 2]}}
    args: {dim: $dim}
    call: [x, w, i, c]
    sweep: {dim: [0, -1], D: {min: 2, multiple_of: 2}}
    where: B <= D
    outputs: {out: {tolerance: {bf16: {ulp: 2}}}, at: {indexes: x, dim: $dim}}
    variants: {fast: {op: k.py:op, intermediates: low, block: 4, requires: json}}
    known: [{reason: why, variant: fast, where: D > 4, torch: '>=2.13'}]
    """,
    """
    module: torch.nn.Linear
    init: {in_features: $D, out_features: 3}
    inputs: {x: {shape: [B, D], count: 2, layouts: strided}, y: {file: x.npy}}
    sweep: [{D: 3}, {D: 4, B: 1}]
    examples: [{inputs: {x: [[1, 2]]}, expect: {out: [1]}}, {inputs: {x: [[]]}, raises: IndexError}]
    """,
    """
    optimizer: torch.optim.SGD
    reference: {rule: adam, decay: l2}
    params: [{params: [[3, N]], lr: 0.1}, {params: [[2]]}]
    wraps: {optimizer: torch.optim.SGD, args: {lr: 0.1}}
    rename: {lr: rate}
    dtypes: [bf16]
    devices: [cpu, 'cuda:1']
    examples: [{inputs: {param: [1], grad: [1]}, steps: 2, expect: [0.5]}]
    """,
]
VALUES = [
    *(None, True, 0, -1, 3, 0.5, 10**30, 1e308, "", " ", "x", "D", "$D", "$", "$nothing", "D // 0", "D ** D ** D"),
    *("inf", "nan", "(", "a b", "é", "\0", "k.py:", "k.py:none", ":", "../k.py:op", "x" * 300, "torch.", "bf16"),
    *([], [[]], [None], [1, [2]], ["D", "D"], [0, 0], [{}], {}, {"x": None}, {"": 1}, {"min": 5, "max": 1}),
]
FRAGMENTS = [
    *("\t", "\n", "\n  ", "\r", " ", ": ", "- ", "? ", ",", "[", "]", "{", "}", "'", '"', "#", "|", ">", "\\", "\0"),
    *("&a ", "*a", "<<: *a", "!!set ", "!!binary ", "!!int ", "!x ", "\n---\n", "%YAML 9.9\n", "\ufeff", "\u2028"),
    *("0x", "0o9", "1e999", ".inf", ".nan", "~", "2020-13-45", "1:2", "9" * 5000, "[" * 500, '"\\ud800"'),
]


def keys_in(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", {})
        for part in schema.values():
            yield from keys_in(part)


def places(value):
    """Each container inside it, with one of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def with_other_data(rng, cases, keys):
    case = copy.deepcopy(rng.choice(cases))
    for _ in range(rng.randint(1, 3)):
        container, key = rng.choice(list(places(case)))
        source, source_key = rng.choice(list(places(rng.choice(cases))))
        value = copy.deepcopy(rng.choice(VALUES) if rng.random() < 0.7 else source[source_key])
        action = rng.random()
        if action < 0.1:
            del container[key]
        elif action < 0.4 and isinstance(container, dict):
            container[rng.choice(keys)] = value
        else:
            container[key] = value
    return json.dumps({"c": case}, indent=1)


def with_other_text(rng):
    text = "c:" + rng.choice(SOUND)
    for _ in range(rng.randint(1, 3)):
        at = rng.choice([at for at, letter in enumerate(text) if not letter.isalnum()]) + rng.randint(0, 1)
        text = text[:at] + rng.choice(FRAGMENTS) + text[at + rng.choice([0, 0, 1, 5]) :]
    return text


def generated(seed, count):
    rng, keys = random.Random(seed), sorted(set(keys_in(case_file_schema())))
    cases = [YAML(typ="safe", pure=True).load(text) for text in SOUND]
    for _ in range(count):
        yield with_other_data(rng, cases, keys) if rng.random() < 0.6 else with_other_text(rng)


def is_read(text, file):
    file.write_text(text, encoding="utf-8", newline="")
    cases, problems = load.read([file], Options.max_memory)
    for problem in problems:
        assert problem.file.endswith(file.name)
        assert 1 <= (problem.line or 0) <= len(text.splitlines()) + 1, problem
        assert 5 < len(problem.message) < 1000, problem
    if not problems:
        assert cases
        plan_all(cases, Options())
        digest(cases[0])
    return not problems


@pytest.fixture
def file(tmp_path):
    (tmp_path / "k.py").write_text("def op(x): return x")
    (tmp_path / "x.npy").touch()
    return tmp_path / "c.yaml"


def test_the_files_that_are_varied_are_sound(file):
    assert all(is_read(f"c:{text}", file) for text in SOUND)


def test_a_name_that_is_too_long_for_a_file_is_left_to_the_import(file):
    assert is_read(f"c: {{op: {'x' * 300}.op, inputs: {{x: [3]}}}}", file)


def test_each_file_is_read_or_refused_with_a_place_and_a_cause(file):
    outcomes = []
    for text in generated(seed=0, count=200):
        try:
            outcomes.append(is_read(text, file))
        except Exception as error:
            error.add_note(text)
            raise
    assert 0.05 < sum(outcomes) / len(outcomes) < 0.5
