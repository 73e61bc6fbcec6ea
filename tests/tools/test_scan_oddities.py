"""Models that could make a scan cry wolf, keep silent, or leave something changed."""

import math

import pytest
import torch
from support import DTYPES, invoke, randn, write
from torch import nn

import harness


class Made(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def grades(scan):
    return {layer.name: layer.grade for layer in scan.layers}


X = randn(4, 16)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_constant_that_follows_the_dtype_is_no_fault(dtype):
    scan = harness.scan(nn.RMSNorm(16), X * 1e-3, dtype=dtype)
    assert scan.layers[0].own_error <= 1 and scan.error < 4 * torch.finfo(DTYPES[dtype]).eps
    masks = Made(lambda _, x: x.masked_fill(x < 0, torch.finfo(x.dtype).min))
    floors = Made(lambda _, x: x.abs().clamp(min=torch.finfo(x.dtype).eps))
    for model, x in ((nn.Sequential(masks, nn.Softmax(-1)), X), (floors, X * 1e-9)):
        assert set(grades(harness.scan(model, x, dtype=dtype)).values()) <= {"exact", "fp32"}
    assert isinstance(torch.finfo, type)


def test_a_counter_is_read_as_it_was_before_the_call():
    def counts(module, x):
        module.count = getattr(module, "count", 0) + 1
        return x * module.count

    assert grades(harness.scan(model := Made(counts), X)) == {"Made": "exact"}
    assert not hasattr(model, "count")


def test_values_that_are_not_finite_always_have_a_place():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model[0].weight.data[0, 0] = math.nan
    scan = harness.scan(model, X)
    assert (scan.first_nonfinite, "precision is not the cause" in str(scan)) == ("0", True)
    casts = Made(lambda module, x: (module.a(x).float() * 1e6).to(x.dtype), a=nn.Linear(16, 16))
    assert harness.scan(casts, X, dtype="fp16").first_nonfinite == "a cast of the output"


def test_all_runs_of_a_transformer_take_one_path():
    model, padded = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1), randn(2, 8) > 9
    padded[1, 5:] = True
    scan = harness.scan(model, randn(2, 8, 16), src_key_padding_mask=padded, dtype="fp16", target=1e-2)
    assert (scan.keep.modules, scan.keep.error) == ([], scan.error)


def test_emitted_cases_allow_what_the_scan_does(tmp_path):
    def attends(module, x):
        x = nn.functional.scaled_dot_product_attention(*[module.a(x)] * 3)
        return x.softmax(-1, dtype=torch.float32)

    harness.scan(Made(attends, a=nn.Linear(16, 16)), randn(1, 2, 8, 16), emit_cases=tmp_path)
    assert [result.status for result in harness.run(tmp_path, device="cpu", isolate=False)] == ["passed"] * 3


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("accumulator", [None, torch.float32])
def test_a_subclass_is_held_to_the_stock_formula(dtype, accumulator):
    class Loop(nn.Linear):
        def forward(self, x):
            wide = x if x.dtype == torch.float64 else x.to(accumulator or x.dtype)
            return sum((wide[..., at, None] * self.weight[:, at] for at in range(256)), self.bias).to(x.dtype)

    scan = harness.scan(nn.Sequential(nn.Linear(16, 256), nn.GELU(), Loop(256, 16)), X, dtype=dtype)
    assert (grades(scan)["2"] == "outside", scan.unjudged) == (accumulator is None, {})


def test_a_custom_function_is_a_layer_and_a_stray_cast_is_listed():
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(x.numpy() * (2 if x.dtype == torch.float64 else 2.1))

    kernel = Kernel.apply if torch.__version__ < "2.14" else lambda x: Kernel.apply(x)
    model = Made(lambda module, x: kernel(module.a(x)).bfloat16().to(x.dtype), a=nn.Linear(16, 16))
    scan = harness.scan(model, X, dtype="fp32")
    assert (grades(scan)["Kernel"], list(scan.unjudged)) == ("outside", ["bfloat16"])


def test_a_cache_and_a_list_of_tensors_are_left_as_they_were():
    class Cache:
        def __init__(self):
            self.layers = [{"keys": X}]

    def decodes(module, x, cache):
        keys = cache.layers[0]["keys"] = torch.cat([cache.layers[0]["keys"], module.a(x)])
        module.queue["a"][0].add_(1)
        module.queue["a"].append(1)
        return x @ keys.T

    cache, model = Cache(), Made(decodes, a=nn.Linear(16, 16), queue={"a": [torch.zeros(())]})
    assert harness.scan(model, X, cache, dtype="fp32").error < 1e-6
    assert cache.layers[0]["keys"] is X and model.queue == {"a": [0]}


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda module, x: module.a(x) + torch.randn_like(x), "draws random numbers"),
        (lambda module, x: (y := module.a(x))[y > 0.3], "another shape"),
        (lambda module, x: (module.a(x).float().view(torch.int32) & -256).view(torch.float32) + x, "its own casts"),
    ],
)
def test_what_spoils_the_comparison_is_said(function, note):
    scan = harness.scan(Made(function, a=nn.Linear(16, 16)).eval(), randn(4000, 16))
    assert [note in text for text in scan.notes] == [True]
    assert scan.layers[0].inherited_error < 0.01


def test_a_frozen_model_has_gradients_too():
    model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 4)).requires_grad_(False)
    assert harness.scan(model, torch.arange(8), loss=torch.sum).layers[0].gradient_range is not None
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["m.py"], "as in m.py:build"),
        (["m.py:build", "--emit-tensors"], "needs --emit-cases"),
        (["m.py:build", "--emit-cases", "m.py"], "--emit-cases: cannot write"),
        (["m.py:build", "--loss", "torch.abs"], "--loss: it must return one number"),
    ],
)
def test_bad_usage_is_named(args, message, tmp_path, monkeypatch):
    source = "import torch\ndef build(): return torch.nn.Linear(2, 2), torch.ones(2)"
    monkeypatch.chdir(write(tmp_path, {"m.py": source}))
    done = invoke("scan", *args)
    assert (done.exit_code, message in done.output) == (2, True), done.output


def _summed(x, accumulator, gain):
    total = torch.zeros_like(x[:, 0], dtype=torch.promote_types(x.dtype, accumulator))
    for position in range(x.shape[1]):
        total = total + x[:, position]
    return (total * (gain if x.itemsize == 2 else 1.0)).to(x.dtype)


@pytest.mark.parametrize(
    "accumulator, gain, is_sound",
    [(torch.float32, 1.0, True), (torch.float32, 1.1, False), (torch.bfloat16, 1.0, False)],
)
def test_a_layer_that_sums_in_a_python_loop_is_judged(accumulator, gain, is_sound):
    model = nn.Sequential(Made(lambda _, x: _summed(x, accumulator, gain)))
    (layer,) = harness.scan(model, randn(4, 600, 16).abs(), dtype="bf16").layers
    assert layer.grade in (("exact", "fp32") if is_sound else ("outside",))
