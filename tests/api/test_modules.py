"""Reference modules with other names, and results that are objects."""

import pytest
import torch
from support import faults, randn, run_all, run_one, scaled
from torch import nn

import harness


class Gated(nn.Module):
    """Its layers have the given names, and are made in alphabetical order."""

    def __init__(self, gate="gate", up="up", factor=1):
        super().__init__()
        self.names, self.factor = (gate, up), factor
        for name in sorted(self.names):
            self.add_module(name, nn.Linear(8, 8, bias=False))

    def forward(self, x):
        gate, up = (getattr(self, name).weight for name in self.names)
        return (x @ gate.t()).tanh() * (x @ scaled(self.factor)(up).t())


def test_parameters_with_other_names_are_paired_in_order():
    def check(factor):
        return harness.check(Gated(factor=factor), randn(4, 8), reference=Gated("w1", "w2"))

    assert check(1).status == "passed"
    assert "the reference got the subject's gate.weight as w1.weight, up.weight as w2.weight" in check(1).notes
    assert faults(check(1.01)) == {("grad.up.weight", "accuracy")}


def test_equal_values_outweigh_the_order():
    subject, reference = Gated(), Gated("w2", "w1")
    assert harness.check(subject, randn(4, 8), reference=reference).status == "failed"
    reference.load_state_dict({"w2.weight": subject.gate.weight, "w1.weight": subject.up.weight})
    assert harness.check(subject.bfloat16(), randn(4, 8).bfloat16(), reference=reference).status == "passed"


def test_buffers_go_with_parameters_that_have_other_names():
    norm = nn.BatchNorm1d(8).eval()
    norm.running_mean += 1
    assert harness.check(norm, randn(4, 8), reference=nn.Sequential(nn.BatchNorm1d(8)).eval()).status == "passed"


def test_a_case_may_name_a_reference_with_other_names():
    class Renamed(Gated):
        def __init__(self, factor):
            super().__init__("w1", "w2")

    def check(factor):
        return run_one(module=Gated, reference=Renamed, init={"factor": factor}, inputs={"x": [4, 8]})

    assert (check(1).status, faults(check(1.01))) == ("passed", {("grad.up.weight", "accuracy")})


def test_a_parameter_with_no_counterpart_is_an_error():
    found = harness.check(nn.Linear(8, 8, bias=False), randn(4, 8), reference=Gated())
    assert (found.status, "no parameter left for its up.weight" in found.reason) == ("error", True)


def test_a_module_keeps_its_parameters_beside_a_function():
    layer = nn.Linear(8, 8).requires_grad_(False)

    def check(op):
        return harness.check(op, randn(4, 8), reference=layer).status

    assert [check(lambda x: x @ layer.weight.t() + layer.bias), check(lambda x: x @ layer.weight)] == [
        "passed",
        "failed",
    ]


class Cache:
    def __init__(self, keys):
        self.layers, self.dtype, self.length, self.owner = [{"keys": keys}], keys.dtype, len(keys), self


def test_the_tensors_in_a_returned_object_are_judged():
    def step(x, gain=1):
        return {"logits": x.exp(), "cache": Cache(x.sin() * gain)}

    right = harness.check(step, randn(33))
    assert (right.status, [out.name for out in right.outputs]) == (
        "passed",
        ["logits", "cache.layers.0.keys", "grad.x"],
    )
    wrong = harness.check(lambda x: step(x, 1.001), randn(33), reference=step, backward=False)
    assert faults(wrong) == {("cache.layers.0.keys", "accuracy")}


@pytest.mark.parametrize("masked", [-torch.inf, torch.finfo(torch.float32).min])
def test_torchs_attention_module_is_conclusive_with_a_padding_mask(masked):
    attention, x = nn.MultiheadAttention(16, 2, batch_first=True), randn(2, 9, 16)
    mask = torch.zeros(2, 9).masked_fill(torch.arange(9) >= torch.tensor([[9], [5]]), masked)

    def check(subject):
        return harness.check(subject, x, x, x, mask, reference=attention, grad=["query", "in_proj_weight"])

    class Wrong(nn.MultiheadAttention):
        def forward(self, query, key, value, mask):
            return super().forward(query * 1.001, key, value, mask)

    assert [check(attention).status, check(Wrong(16, 2, batch_first=True)).status] == ["passed", "failed"]


class Waves(nn.Module):
    def __init__(self, base=1e4, persistent=False):
        super().__init__()
        frequencies = base ** -torch.linspace(0, 1, 8)
        self.register_buffer("table", torch.outer(torch.arange(0, 400, 100), frequencies).cos(), persistent)

    def forward(self, x):
        return x * self.table


def test_a_table_that_differs_from_the_references_is_no_pass():
    def check(subject, dtype=torch.float32, **keys):
        return harness.check(subject.to(dtype), randn(4, 8).to(dtype), reference=Waves(**keys))

    for dtype in (torch.float32, torch.bfloat16):
        assert (check(Waves(), dtype).status, check(Waves(), dtype).notes) == ("passed", [])
        assert check(Waves(5e5), dtype).status == "inconclusive"
    assert "the subject's buffer table differs" in check(Waves(10001)).reason
    stored = check(Waves(5e5, persistent=True), persistent=True)
    assert stored.status == "passed"
    assert stored.notes == ["the reference got the subject's values of table, which differ from its own"]


def test_each_variant_of_a_case_has_its_table_compared():
    variants = {name: {"module": lambda base=base: Waves(base)} for name, base in (("a", 5e5), ("b", 5e5), ("c", 1e4))}
    results = run_all(module=Waves, variants=variants, inputs={"x": [4, 8]})
    assert [result.status for result in results] == ["inconclusive", "inconclusive", "passed"]


def test_a_note_says_that_the_reference_kept_its_parameters():
    result = harness.check(nn.LayerNorm(8, elementwise_affine=False), randn(4, 8), reference=nn.LayerNorm(8))
    assert result.status == "passed"
    assert result.notes == ["the subject has no parameters, so the reference kept its own weight, bias"]
