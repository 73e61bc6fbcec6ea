"""`harness.scan`, on small models that have what real ones have."""

import copy
import json
import math
from dataclasses import dataclass

import pytest
import torch
from support import DTYPES, cli, invoke, randn, truncated, write
from torch import nn

import harness


@dataclass
class Output:
    logits: torch.Tensor
    extra: dict


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.act, self.drop = nn.ReLU(inplace=True), nn.Dropout(0.5)

    def forward(self, x):
        hidden = self.down(self.act(self.up(self.norm(x))))
        hidden += x
        return self.drop(hidden)


class Model(nn.Module):
    """Tied weights, a block that runs twice, a buffer that counts, a cache, keyword inputs and a dataclass."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(50, 16), nn.ModuleList([Block(), Block()])
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(16, 50, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros(()))
        self.log = []

    def forward(self, ids, *, scale=1.0, mask=None):
        self.calls += 1
        self.log.append(1)
        x = self.cache = self.embed(ids) * scale
        for block in (*self.blocks, self.blocks[1]):
            x = block(x)
        scores = (x.float() @ x.float().mT / 16).to(x.dtype)
        x = (scores if mask is None else scores + mask).softmax(-1) @ x
        return Output(self.head(x), {"ids": ids, "none": None})


IDS = torch.arange(24).view(2, 12)
MASK = torch.full((12, 12), torch.finfo(torch.float32).min).triu(1)


def layers(scan):
    return {layer.name: layer for layer in scan.layers}


def fingerprint(model):
    tensors = [
        (name, id(t), t.data_ptr(), t.tolist(), t._version) for name, t in model.state_dict(keep_vars=True).items()
    ]
    modules = [(sorted(vars(m)), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
    return tensors, modules, list(model.log), [p.grad for p in model.parameters()], torch.get_rng_state().tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_correct_model_raises_no_alarm_and_is_left_as_it_was(dtype):
    model = Model()
    before = fingerprint(model)
    scan = harness.scan(model, IDS, scale=0.5, mask=MASK, dtype=dtype, loss=lambda out: out.logits.mean(), target=0)
    assert fingerprint(model) == before
    found = layers(scan)
    assert [name for name in found if name.startswith("blocks.0")] == [
        f"blocks.0.{name}" for name in ("norm", "up", "act", "down", "add", "drop")
    ]
    assert {"embed", "mul", "matmul", "softmax", "matmul#2", "head"} < found.keys()
    assert (found["blocks.1.up"].calls, found["blocks.1.drop"].impact) == (2, 0)
    eps = torch.finfo(DTYPES[dtype]).eps
    assert all(x.own_error <= 1 and x.inherited_error < 8 * eps and x.impact < 8 * eps for x in scan.layers)
    assert found["blocks.0.up"].impact > 0 < scan.error
    assert (scan.first_nonfinite, list(scan.unjudged)) == (None, ["unused"])


def test_the_model_is_left_as_it_was_after_an_exception():
    def fail(module, args):
        if args[0].dtype == torch.float64:
            raise KeyboardInterrupt

    model = Model()
    model.blocks[1].up.register_forward_pre_hook(fail)
    before = fingerprint(model)
    with pytest.raises(KeyboardInterrupt):
        harness.scan(model, IDS)
    assert fingerprint(model) == before


def test_the_figures_are_those_of_runs_by_hand():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), randn(5, 8)
    low, high = copy.deepcopy(model).bfloat16(), copy.deepcopy(model).double()

    def apart(got, want):
        return pytest.approx(((got.double() - want).norm() / want.norm()).item(), rel=1e-3)

    scan = harness.scan(model, x)
    assert scan.error == apart(low(x.bfloat16()), high(x.double()))
    assert scan.layers[1].inherited_error == apart(low[:2](x.bfloat16()), high[:2](x.double()))
    assert scan.layers[1].impact == apart(high[2](high[0](x.double()).bfloat16().tanh().double()), high(x.double()))
    assert scan.layers[0].range.headroom == pytest.approx(
        torch.finfo(torch.bfloat16).max / high[0](x.double()).abs().max().item()
    )
    got, want = low(x.bfloat16()).double().log_softmax(-1), high(x.double()).log_softmax(-1)
    kl = nn.functional.kl_div(got, want, log_target=True, reduction="batchmean").item()
    assert harness.scan(model, x, metric="kl").error == pytest.approx(kl)
    assert harness.scan(model, x, metric=lambda a, b: (a - b).abs().max()).error > 0


FAULTS = {
    "a narrow input": lambda layer, x: nn.functional.linear(
        x.to(torch.float8_e5m2).to(x.dtype) if x.itemsize < 8 else x, layer.weight, layer.bias
    ),
    "a lost term": lambda layer, x: nn.functional.linear(
        x * (torch.arange(16) < 15 + (x.itemsize == 8)), layer.weight, layer.bias
    ),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_ranks_first_by_own_error(fault, dtype):
    model = Model()
    layer = model.blocks[1].up
    layer.forward = lambda x: fault(layer, x)
    worst = max(harness.scan(model, IDS, dtype=dtype).layers, key=lambda layer: layer.own_error)
    assert (worst.name, worst.grade) == ("blocks.1.up", "outside")


def test_a_truncating_cast_is_outside_though_it_meets_the_low_bound():
    class Truncating(nn.Module):
        def forward(self, x):
            return x.tanh() if x.itemsize > 2 else truncated(x.float().tanh(), x.dtype)

    assert [x.grade for x in harness.scan(nn.Sequential(nn.Tanh(), Truncating()), randn(999)).layers] == [
        "exact",
        "outside",
    ]


def test_large_weights_are_judged_in_slices_with_the_same_verdict(monkeypatch):
    whole = harness.scan(Model(), IDS, dtype="fp32")
    monkeypatch.setattr("harness.tools.scan.own._SLICE", 100)
    sliced = harness.scan(Model(), IDS, dtype="fp32")
    assert [x.own_error for x in sliced.layers] == pytest.approx([x.own_error for x in whole.layers], rel=1e-3)


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def test_overflow_and_underflow_are_placed():
    scan = harness.scan(nn.Sequential(Scale(1e-6), Scale(1e4), Scale(1e8), Scale(1e-6)), torch.ones(9), dtype="fp16")
    assert (scan.first_nonfinite, scan.error) == ("2", math.inf)
    assert [x.range.underflow for x in scan.layers] == [1, 0, 0, 0]
    assert scan.layers[2].range.headroom == pytest.approx(0.065504)
    assert "not finite comes from 2" in str(scan)


def test_the_loss_scales_that_work():
    model = nn.Sequential(Scale(1.0), Scale(2**-10), Scale(2**-10))
    scan = harness.scan(model, torch.ones(4), dtype="fp16", loss=torch.sum)
    assert scan.loss_scales == (2**6, 2**15)
    assert [x.gradient_range.underflow for x in scan.layers] == [1, 0, 0]
    scan = harness.scan(nn.Sequential(Scale(1e-3), Scale(1e3), Scale(1e3)), torch.ones(4), dtype="fp16", loss=torch.sum)
    assert (scan.first_nonfinite_gradient, scan.loss_scales[1]) == ("0", 2**-4)


def test_the_modules_to_keep_are_few_and_the_docs_recipe_gives_their_figure():
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 9)),
        randn(20, 16),
    )
    model[4].bias.data += 100
    keep = harness.scan(model, x, metric="kl", target=1e-5).keep
    assert (keep.modules, keep.reached) == (["4"], True)
    low = copy.deepcopy(model).bfloat16()
    low[4] = copy.deepcopy(model[4])
    low[4].register_forward_pre_hook(lambda _, args: tuple(arg.float() for arg in args))
    got, want = low(x.bfloat16()).double().log_softmax(-1), copy.deepcopy(model).double()(x.double()).log_softmax(-1)
    assert keep.error == pytest.approx(nn.functional.kl_div(got, want, log_target=True, reduction="batchmean").item())
    assert harness.scan(model, x, target=1).keep.modules == []
    assert not harness.scan(model, x, target=1e-12).keep.reached


def test_what_cannot_be_judged_is_listed():
    class Odd(nn.Module):
        def forward(self, x):
            return x.view(torch.int16 if x.itemsize == 2 else torch.int32)[:9].to(x.dtype) * 0 + x

    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    scan = harness.scan(nn.Sequential(Odd(), Noisy()), randn(9))
    assert [x.own_error for x in scan.layers] == [None, None]
    assert ("bits of a float" in scan.unjudged["0"], "random" in scan.unjudged["1"]) == (True, True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), randn(2, 5, 16)),
        lambda: (nn.LSTM(4, 8), randn(3, 2, 4)),
        lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(9, 4)), randn(3, 9)),
        lambda: (nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)), randn(2, 3, 9, 9)),
    ],
)
def test_torchs_own_modules(build):
    scan = harness.scan(*build(), dtype="fp32")
    assert scan.layers
    assert all(x.own_error < 1 and x.impact < 1e-5 for x in scan.layers)


@pytest.mark.parametrize("tensors", [False, True])
def test_emitted_cases_run(tmp_path, tensors):
    harness.scan(Model(), IDS, mask=MASK, dtype="fp32", emit_cases=tmp_path, emit_tensors=tensors)
    results = harness.run(tmp_path, device="cpu", isolate=False)
    assert {result.status for result in results} == {"passed"}
    assert [result.case for result in results if "linear" in result.case] == [f"scanned_linear_{n}" for n in (1, 2, 3)]
    assert any(tmp_path.glob("scanned_linear_1.*")) == tensors
    with pytest.raises(harness.CaseError, match="exists"):
        harness.scan(Model(), IDS, emit_cases=tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dtype": "fp64"}, "give one of"),
        ({"metric": "KLD"}, "metric"),
        ({"target": -1}, "at least 0"),
        ({"device": "xpu"}, "xpu"),
    ],
)
def test_bad_options_are_refused(keys, message):
    with pytest.raises(harness.CaseError, match=message):
        harness.scan(nn.Tanh(), randn(3), **keys)


def test_the_command(tmp_path, monkeypatch):
    source = """
        import torch
        def build(): return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), torch.ones(2, 4)
        def loss(out): return out.sum()
        def only_model(): return torch.nn.GELU()
        def raising(): return torch.nn.Linear(3, 3), torch.ones(4)
    """
    monkeypatch.chdir(write(tmp_path, {"m.py": source}))
    done = cli(tmp_path, "scan", "m.py:build", "--dtype", "fp16", "--loss", "m.py:loss", "--emit-cases", "cases")
    assert (done.returncode, "Errors by depth" in done.stdout, "Loss scales" in done.stdout) == (0, True, True)
    stored = json.loads((tmp_path / "reports/scan/scan.json").read_text())
    assert (stored["format"], [layer["op"] for layer in stored["layers"]]) == (1, ["Linear", "GELU"])
    assert invoke("lint", "cases").exit_code == 0
    for name, code, message in [
        ("only_model", 2, "the model and its inputs"),
        ("biuld", 2, "build"),
        ("raising", 1, "shapes"),
    ]:
        done = invoke("scan", f"m.py:{name}")
        assert (done.exit_code, message in done.output) == (code, True)
