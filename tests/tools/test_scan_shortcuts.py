"""Each shortcut to a layer's impact gives the figure of a whole forward."""

import pytest
import torch
from support import randn, truncated
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import harness
from harness.tools.scan.metrics import relative_error


class Language(nn.Module):
    """`finish` gets the hidden values and the last layer, whose weight is tied."""

    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.up, self.head = nn.Embedding(300, 136), nn.Linear(136, 136), nn.Linear(136, 300)
        self.head.weight = self.embed.weight
        self.finish = finish

    def forward(self, ids):
        hidden = self.embed(ids)
        return self.finish(hidden + self.up(hidden).tanh(), self.head)


class Counting(TorchFunctionMode):
    """The dtype of each product with a weight of this shape that is really computed."""

    def __init__(self, *shape):
        super().__init__()
        self.shape, self.dtypes = shape, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and args[1].shape == self.shape:
            self.dtypes.append(args[1].dtype)
        return func(*args, **(kwargs or {}))


IDS = torch.arange(64).view(2, 32)


def impacts(model, *inputs, **options):
    scan = harness.scan(model, *inputs, **options)
    return {layer.name: layer.impact for layer in scan.layers}


def by_whole_outputs(output, reference):
    """The built-in metric, as one of the user's own."""
    return relative_error(output, reference)


def scaled_where_it_moved(hidden, head):
    """The first run ends in the head, and the others go on."""
    is_rounded = torch.equal(hidden, hidden.bfloat16().to(hidden.dtype))
    logits = head(hidden)
    return logits.mul_(2) if is_rounded else logits


ENDINGS = {
    "module": lambda hidden, head: {"logits": head(hidden)},
    "function": lambda hidden, head: F.linear(hidden, weight=head.weight),
    "capped": lambda hidden, head: head(hidden).tanh_(),
    "two outputs": lambda hidden, head: (hidden, head(hidden)),
    "twice": lambda hidden, head: head(head(hidden)[..., :136]),
    "branch": scaled_where_it_moved,
}


@pytest.mark.parametrize(("ending", "dtype"), [("module", "fp32"), *((ending, "bf16") for ending in ENDINGS)])
def test_leaving_out_the_last_layer_changes_no_impact(ending, dtype):
    model = Language(ENDINGS[ending])
    slow = impacts(model, IDS, dtype=dtype, metric=by_whole_outputs)
    assert impacts(model, IDS, dtype=dtype) == pytest.approx(slow, rel=1e-3, abs=0)


def test_the_last_layer_is_not_run_for_every_other_one():
    with Counting(300, 136) as quick:
        found = impacts(Language(ENDINGS["module"]), IDS)
    with Counting(300, 136) as slow:
        impacts(Language(ENDINGS["module"]), IDS, metric=by_whole_outputs)
    assert len(slow.dtypes) - len(quick.dtypes) == len(found) - 1


def test_a_move_that_the_last_layer_cancels_is_measured_on_its_output():
    model = nn.Sequential(nn.Tanh(), nn.Linear(2, 8, bias=False))
    with torch.no_grad():
        model[1].weight.copy_(randn(8, 1) * torch.tensor([1.0, -1.0001]))
    x = randn(32, 1).repeat(1, 2)
    assert impacts(model, x) == pytest.approx(impacts(model, x, metric=by_whole_outputs), rel=1e-3)


def test_an_overflow_before_the_last_layer_has_an_infinite_impact():
    model = Language(lambda hidden, head: head(hidden * 1e5))
    assert impacts(model, IDS, dtype="fp16")["mul"] == float("inf")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_product_in_fp32_stands_in_for_a_sound_one_in_16_bits(dtype, monkeypatch):
    model = Language(ENDINGS["module"])
    with Counting(136, 136) as counted:
        quick = impacts(model, IDS, dtype=dtype)
    assert [dtype.itemsize for dtype in counted.dtypes].count(2) == 1
    monkeypatch.setattr("harness.tools.scan.products._COSTLY", ())
    assert quick == pytest.approx(impacts(model, IDS, dtype=dtype), rel=5e-3)


def test_a_product_that_is_worse_than_fp32_shows_in_its_impact():
    class Truncating(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.linear and args[0].dtype == torch.bfloat16:
                return truncated(F.linear(*(operand.float() for operand in args)), torch.bfloat16)
            return func(*args, **(kwargs or {}))

    model = Language(ENDINGS["module"])
    with Truncating():
        faulty = impacts(model, IDS)
    assert faulty["head"] > 1.2 * impacts(model, IDS)["head"]


def test_reading_back_the_products_before_a_layer_changes_no_impact(monkeypatch):
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.shared = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(6, 6)

        def forward(self, x):
            x = self.shared(self.conv(x.contiguous(memory_format=torch.channels_last)).relu_())
            return self.shared(x @ x.mT)

    torch.manual_seed(0)
    model, x = Twice(), torch.randn(2, 3, 8, 8)
    quick = [layer.impact for layer in harness.scan(model, x).layers]
    monkeypatch.setattr("harness.tools.scan.products._COSTLY", ())
    assert quick == [layer.impact for layer in harness.scan(model, x).layers]
    assert len(set(quick)) == 4


class Wide(nn.Module):
    """Large enough for oneDNN. `between` gets the hidden values and the second layer."""

    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.between = nn.Linear(256, 288), nn.Linear(288, 256), between
        self.weight, self.bias = nn.Parameter(randn(256, 272) / 16), nn.Parameter(randn(272))

    def forward(self, x):
        hidden = self.between(self.first(x).tanh(), self.second)
        return torch.addmm(self.bias, hidden.flatten(0, 1), self.weight).tanh()


def with_a_weight_that_grows(hidden, second):
    second.weight.mul_(1.01)
    return F.linear(hidden, second.weight)


def in_an_order_that_roundings_decide(hidden, second):
    is_rounded = torch.equal(hidden, hidden.float().to(hidden.dtype))
    return second(hidden.flip(1)).flip(1) if is_rounded else second(hidden)


BETWEEN = {
    "once": lambda hidden, second: second(hidden),
    "twice": lambda hidden, second: second(hidden) + second(hidden * 2),
    "another bias": lambda hidden, second: F.linear(hidden, second.weight, hidden[0, 0, :256]),
    "a weight that changes": with_a_weight_that_grows,
    "rows in another order": in_an_order_that_roundings_decide,
}


@pytest.mark.parametrize(("between", "dtype"), [("once", "bf16"), *((between, "fp32") for between in BETWEEN)])
def test_quicker_linear_layers_change_no_impact(between, dtype, monkeypatch):
    model, x = Wide(BETWEEN[between]), randn(2, 32, 256)
    quick = impacts(model, x, dtype=dtype)
    monkeypatch.setattr("harness.tools.scan.products.as_linear", lambda *call: None)
    assert quick == pytest.approx(impacts(model, x, dtype=dtype), rel=1e-5 if dtype == "fp32" else 5e-3, abs=0)


def test_a_later_linear_layer_runs_in_float64_only_once_for_all_impacts(monkeypatch):
    model, x = Wide(BETWEEN["once"]), randn(2, 32, 256)
    with Counting(256, 288) as quick:
        impacts(model, x, dtype="fp32")
    monkeypatch.setattr("harness.tools.scan.products.as_linear", lambda *call: None)
    with Counting(256, 288) as slow:
        impacts(model, x, dtype="fp32")
    # Two layers come before it.
    assert slow.dtypes.count(torch.float64) - quick.dtypes.count(torch.float64) == 2
