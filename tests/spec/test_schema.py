"""The JSON Schema for editors agrees with the reader."""

import json

import jsonschema
import pytest
from ruamel.yaml import YAML
from support import ROOT, invoke

from harness.spec import parts
from harness.spec.case import Case
from harness.spec.schema import case_file_schema

SCHEMA = case_file_schema()
VALIDATOR = jsonschema.Draft7Validator(SCHEMA)
MODELS = {"case": Case, "input": parts.Input, "output": parts.Output, "variant": parts.Variant}
MODELS |= {"example": parts.Example, "known": parts.Known, "tolerance": parts.Tolerance}
FILES = sorted(file for folder in ("cases", "tests", "benchmarks") for file in (ROOT / folder).rglob("*.yaml"))


def complaints(text):
    return [error.message for error in VALIDATOR.iter_errors(YAML(typ="safe", pure=True).load(text))]


def test_the_command_and_the_manual_have_the_same_valid_schema():
    jsonschema.Draft7Validator.check_schema(SCHEMA)
    assert json.loads(invoke("schema").output) == json.loads((ROOT / "docs/case.schema.json").read_text()) == SCHEMA


@pytest.mark.parametrize("name", MODELS)
def test_it_has_every_key(name):
    definition = SCHEMA["definitions"][name.title()]
    assert definition.get("then", definition)["properties"].keys() == MODELS[name].model_fields.keys() - {"name"}


def test_it_accepts_every_case_file_of_the_project():
    assert len(FILES) > 40
    assert {file.name: found for file in FILES if (found := complaints(file.read_text()))} == {}


@pytest.mark.parametrize(
    "keys",
    [
        "dtypes: [torch.bfloat16, FP16, half], backward: no, tolerance: {fp16: {ulp: 2**3}, float32: exact}",
        "inputs: {x: N, y: [], z: {shape: 3, dtype: long, integers: [0, N]}}, variants: {a: , b: {fused: true}}",
        "known: {reason: why, torch: 2.13}, outputs: {out: }, intermediates: {forward: low}",
    ],
)
def test_it_accepts_shorthands(keys):
    assert complaints(f"c: {{op: torch.abs, {keys}}}") == []


@pytest.mark.parametrize(
    "keys",
    [
        "input: {x: [3]}",
        "dtypes: fp17",
        "inputs: {x: {shapes: [3]}}",
        "inputs: {a-b: [3]}",
        "known: [{dtype: fp16}]",
        "tolerance: {fp16: {rtoll: 1}}",
        "tolerance: 0.1",
        "values: [normal, huge]",
    ],
)
def test_it_marks_mistakes(keys):
    assert complaints(f"c: {{op: torch.abs, {keys}}}")
