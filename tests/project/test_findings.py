"""docs/findings.md: each fault shows in plain torch, and is found unaided wherever this torch still has it."""

import re

import pytest
import torch
from support import ROOT, faults, run_one

import harness
from harness.spec.load import load, shipped_registry
from harness.spec.options import Options

SECTIONS = dict(part.split("\n", 1) for part in (ROOT / "docs/findings.md").read_text().split("\n### ")[1:])


def optimizer(name, dtype, **args):
    subject = getattr(torch.optim, name)
    return lambda: harness.check_optimizer(
        subject, reference=name.lower(), dtype=dtype, args=args, intermediates="low", steps=2
    )


def weight_norm(op, dtype, **keys):
    def reference(v, g):
        return g / v.square().sum(1, keepdim=True).sqrt() * v

    return lambda: run_one(dtype, depth="standard", op=op, reference=reference, **keys)


def optimi():
    subject = pytest.importorskip("optimi").AdamW
    rule = f"{ROOT}/cases/third_party.py:debiased_adamw"
    return harness.check_optimizer(subject, reference=rule, args={"lr": 1e-3}, steps=2)


STRIDES = {("param", "overwrite"), ("param", "accuracy")}
FINDINGS = [
    *(("Fused SGD skips", optimizer("SGD", dtype, fused=True), {("param", "accuracy")}) for dtype in ("fp16", "bf16")),
    *(
        ("Fused optimizers", optimizer(name, "fp32", fused=True), STRIDES)
        for name in ("Adam", "AdamW", "SGD", "Adagrad")
    ),
    ("Fused SGD raises", optimizer("SGD", "fp32", fused=True), {(None, "exception")}),
    ("Adaptive optimizers", optimizer("Adam", "fp16", foreach=False), {("param", "nonfinite")}),
    ("Foreach SGD", optimizer("SGD", "fp32", momentum=0.9, nesterov=True, foreach=True), {("grad", "mutation")}),
    ("Loading NAdam", optimizer("NAdam", "bf16"), {("state.mu_product", "resume")}),
    (
        "The fused weight norm",
        weight_norm(
            lambda v, g: torch._weight_norm_interface(v, g, 0)[0],
            "fp32",
            inputs={"v": [7, 16], "g": [7, 1]},
            layouts=["contiguous", "transposed"],
        ),
        {("out", "accuracy")},
    ),
    (
        "Unfused weight norm",
        weight_norm(lambda v, g: v * (g / v.norm(dim=1, keepdim=True)), "fp16", inputs={"v": [67, "K"], "g": [67, 1]}),
        {("grad.v", "nonfinite")},
    ),
    ("One step count", optimi, {("param", "accuracy")}),
]


def shows(text, capsys):
    """What the snippets of a section say."""
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet, {})
    return set(capsys.readouterr().out.split())


def test_every_known_entry_that_points_here_is_listed_by_its_case():
    cases = load([shipped_registry()], Options.max_memory)
    pointing = {case.name for case in cases for entry in case.known if "docs/findings.md" in entry.reason}
    assert pointing - set(re.findall(r"`(\w+)`", "".join(SECTIONS.values()))) == set()


@pytest.mark.parametrize("text", SECTIONS.values(), ids=SECTIONS)
def test_each_finding_says_in_plain_torch_whether_the_fault_is_there(text, capsys):
    """The answer itself depends on the processor and on torch's version."""
    if '"cuda"' in text and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if "import optimi" in text:
        pytest.importorskip("optimi")
    if "liger_kernel" in text:
        pytest.importorskip("liger_kernel")
    assert shows(text, capsys) in ({"True"}, {"False"}, {"True", "False"})


@pytest.mark.parametrize(("start", "run", "expected"), FINDINGS, ids=[start for start, *_ in FINDINGS])
def test_the_harness_finds_what_plain_torch_shows(start, run, expected, capsys):
    result = run()
    (text,) = (text for title, text in SECTIONS.items() if title.startswith(start))
    if "False" in shows(text, capsys):
        pytest.skip("this torch does not have the fault on this CPU")
    assert faults(result) >= expected
