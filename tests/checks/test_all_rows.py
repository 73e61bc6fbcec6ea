"""The gradients that sum over all rows of a large sample are compared at full size too, with a coarse tolerance."""

import re

import pytest
import torch
from support import cli, faults, randn, with_accuracy, with_gradient, write
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import harness
from harness.checks.op.group_runs import GroupRuns

BF16 = torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)


def notes(result):
    return " ".join(result.notes)


def linear_loss(x, w, labels):
    return F.cross_entropy(x.flatten(0, -2).float() @ w.float().T, labels.flatten())


def head_inputs(tokens=(2048,), dtype=BF16):
    labels = torch.randint(500, tokens, generator=torch.Generator().manual_seed(0))
    labels.view(-1)[:300] = -100
    return randn(*tokens, 32, dtype=dtype), randn(500, 32, dtype=dtype, seed=1) / 5, labels


@each_dtype
@pytest.mark.parametrize(
    ("chunks", "wanted"), [(range(4), set()), ([3], {("grad.w", "accuracy")})], ids=["all", "last"]
)
def test_a_chunked_loss_must_add_up_its_weights_gradient(chunks, wanted, dtype):
    def op(x, w, labels):
        total, wide, parts = 0, w.float(), list(zip(x.split(512), labels.split(512), strict=True))
        for at, (rows, own) in enumerate(parts):
            weight = wide if at in chunks or len(parts) == 1 else wide.detach()
            total = total + F.cross_entropy(rows.float() @ weight.T, own, reduction="sum")
        return total / (labels != -100).sum()

    result = harness.check(op, *head_inputs(dtype=dtype), reference=linear_loss, max_memory="32MiB")
    assert "grad.w came from a smaller call" in notes(result)
    assert not any(failure.pattern for failure in result.failures)
    assert (result.status, faults(result)) == ("failed" if wanted else "passed", wanted), result


def with_own_maximum(x, w, labels):
    logits = x @ w.T
    shifted = logits - logits.max(-1, keepdim=True).values
    return F.nll_loss(shifted - shifted.exp().sum(-1, keepdim=True).log(), labels)


def with_guarded_norm(x, w, labels):
    return F.cross_entropy(F.normalize(x, dim=-1) @ w.T * 8, labels)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("reference", [with_own_maximum, with_guarded_norm, with_accuracy])
@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.06, "failed")])
def test_a_decision_that_no_gradient_depends_on_excuses_no_error_in_one(gain, status, reference, dtype):
    def op(x, w, labels):
        wide = with_gradient(w.float(), lambda grad: grad * (gain if len(x) == 2048 else 1))
        return reference(x.float(), wide, labels)

    result = harness.check(op, *head_inputs(dtype=dtype), reference=reference, max_memory="32MiB")
    assert (result.status, faults(result)) == (status, {("grad.w", "accuracy")} if gain > 1 else set()), result


@pytest.mark.parametrize("tokens", [(2, 1024), (8, 256)], ids=str)
def test_the_smaller_call_cuts_the_tokens_of_a_short_batch(tokens):
    result = harness.check(linear_loss, *head_inputs(tokens), max_memory="32MiB")
    assert (result.status, f"with x of shape [{tokens[0]}, " in notes(result)) == ("passed", True), result


@pytest.mark.parametrize(("accumulator", "status"), [(torch.float32, "passed"), (BF16, "failed")], ids=str)
def test_an_accumulator_in_16_bits_shows_over_all_rows(accumulator, status):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            total = torch.zeros_like(w, dtype=accumulator)
            for terms in grad.float() * x.float():
                total += terms
            return grad * w, total.to(w.dtype)

    inputs = randn(8192, 128, dtype=BF16), randn(128, dtype=BF16, seed=1)
    keys = {"reference": torch.mul, "max_memory": "23MiB", "intermediates": "low"}
    result = harness.check(lambda x, w: Scale.apply(x, w), *inputs, **keys)
    assert (result.status, faults(result)) == (status, {("grad.w", "accuracy")} if status == "failed" else set()), (
        result
    )


class Mlp(nn.Module):
    def __init__(self, change=torch.clone):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.change = nn.Linear(256, 512), nn.Linear(512, 256), change

    def forward(self, x):
        hidden = F.silu(F.linear(x.float(), with_gradient(self.up.weight, self.change).float(), self.up.bias.float()))
        return F.linear(hidden, self.down.weight.float(), self.down.bias.float()).to(x.dtype)


def with_last_row_negated(grad):
    return torch.cat([grad[:-1], -grad[-1:]])


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (torch.clone, "passed"),
        (lambda grad: grad * 1.1, "failed"),
        (with_last_row_negated, "failed"),
        (lambda grad: grad * 2, "failed"),
        (lambda grad: grad / 0, "failed"),
    ],
    ids=["right", "a_little_off", "one_row", "doubled", "infinite"],
)
def test_a_modules_large_weights_get_the_coarse_verdict_alone(change, status):
    x = randn(2, 256, 256, dtype=BF16)
    result = harness.check(Mlp(change).bfloat16(), x, reference=Mlp(), max_memory="48MiB")
    assert result.status == status, result
    assert "grad.up.bias, grad.down.bias came from a smaller call" in notes(result)
    assert f"so only the rms error of {'grad.up.weight, ' * (status == 'passed')}grad.down.weight was" in notes(result)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (nn.Linear(256, 256) for _ in range(3))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (4, 64)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return (q @ k.mT / 8).softmax(-1) @ v


@pytest.mark.parametrize(("spread", "offset", "status"), [(1, 0, "passed"), (0.1, 3, "inconclusive")])
def test_a_gradient_whose_terms_cancel_is_not_failed_for_its_noise(spread, offset, status):
    x = (spread * randn(16, 32, 256) + offset).bfloat16()
    result = harness.check(Attention().bfloat16(), x, max_memory="20MiB")
    assert (result.status, "grad.v.weight" in notes(result).partition("too large for a tolerance")[2]) == (status, True)


def test_class_weights_get_no_gradient_in_a_large_loss_either():
    def loss(logits, labels, weight):
        return F.cross_entropy(logits.float(), labels, weight.float())

    inputs = randn(2048, 200, dtype=BF16), torch.arange(2048) % 200, 1 + randn(200, dtype=BF16).abs()
    result = harness.check(loss, *inputs, max_memory="16MiB")
    assert (result.status, "does not differentiate by weight" in notes(result)) == ("passed", True), result


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.1, "failed")])
def test_an_upstream_gradient_may_be_zero_in_all_the_judged_rows(gain, status):
    def op(x):
        return with_gradient(x, lambda grad: grad * gain).tanh()

    upstream = torch.zeros(3000, 130, dtype=BF16)
    upstream[1501] = 1
    result = harness.check(
        op, randn(3000, 130, dtype=BF16), reference=torch.tanh, upstream=upstream, max_memory="16MiB"
    )
    assert result.status == status, result


class TwoHeads(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.gain = nn.Linear(256, 512), nn.Linear(256, 512, bias=False), gain

    def forward(self, x):
        return self.first(x), F.linear(x, with_gradient(self.second.weight, lambda grad: grad * self.gain))


@pytest.mark.parametrize("keys", [{}, {"grad": ["first", "second"]}], ids=["all", "only_weights"])
@pytest.mark.parametrize(("gain", "wanted"), [(1.0, set()), (2.0, {("grad.second.weight", "accuracy")})])
def test_an_output_that_no_small_weight_reaches_gets_an_upstream_gradient(gain, wanted, keys):
    result = harness.check(TwoHeads(gain), randn(256, 256), reference=TwoHeads(), max_memory="40MiB", **keys)
    assert "too large for a tolerance of each element" in notes(result)
    assert (result.status, faults(result)) == ("failed" if wanted else "passed", wanted), result


def scaled_rows(x, w):
    return x * w


def test_an_input_that_a_kernel_overwrites_behind_autograds_back_gets_no_upstream_gradient():
    def op(x, w):
        out = x.clone() * w
        x.data.copy_(out)
        return out

    inputs = randn(3000, 64), randn(64, seed=1)
    result = harness.check(op, *inputs, reference=scaled_rows, mutates="x", max_memory="24MiB")
    assert (result.status, "over all rows, only the rms error of grad.w" in notes(result)) == ("passed", True), result


def test_a_stated_tolerance_holds_over_all_rows_too():
    def op(x, w):
        return x.bfloat16().float() * w

    inputs, tolerance = (randn(3000, 64), randn(64, seed=1)), {"rtol": 0.01, "atol": 0.5}
    result = harness.check(op, *inputs, reference=scaled_rows, tolerance=tolerance, max_memory="16MiB")
    assert (result.status, "over all rows, only the rms error of grad.w" in notes(result)) == ("passed", True), result


@pytest.mark.parametrize("rows", [slice(None), slice(1501, 1502)], ids=["dense", "sparse"])
def test_an_output_that_the_callers_upstream_leaves_out_gets_none_in_any_row(rows):
    def reference(x, w):
        return x * w, (x * w).sum(1)

    def op(x, w):
        out, total = reference(x, w)
        return out, with_gradient(total, torch.zeros_like)

    upstream = torch.zeros(3000, 64)
    upstream[rows] = randn(3000, 64, seed=2)[rows]
    inputs = randn(3000, 64), randn(64, seed=1)
    result = harness.check(op, *inputs, reference=reference, upstream=upstream, max_memory="16MiB")
    assert (result.status, "over all rows, only the rms error of grad.w" in notes(result)) == ("passed", True), result


@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (0.5, "inconclusive"), (torch.nan, "failed")])
def test_a_sum_that_is_far_off_is_no_pass_where_no_kernel_can_be_emulated(factor, status):
    def reference(x, w):
        return F.interpolate(x, scale_factor=2, mode="linear") * w

    def op(x, w):
        out = reference(x, w.detach())
        is_dense = []

        def noticed(grad):
            is_dense.append(len(grad) == 1000 and bool(grad.flatten(1).any(1).all()))
            return grad

        wrong = with_gradient(w, lambda grad: grad * (factor if is_dense[-1] else 1))
        by_weight = with_gradient(reference(x.detach(), wrong), noticed)
        return out + (by_weight - by_weight.detach())

    result = harness.check(op, randn(1000, 4, 16), randn(4, 1, seed=1), reference=reference, max_memory="12MiB")
    assert result.status == status, result


@pytest.mark.parametrize("wrong", [torch.nan, -1.0])
def test_a_wrong_row_is_found_among_rows_that_hold_infinities(wrong):
    def reference(x):
        return x.masked_fill(torch.arange(130) < 5, -torch.inf).log_softmax(-1)

    def op(x):
        out = reference(x)
        out[1501:1502, 2] = wrong
        return out

    result = harness.check(op, randn(3000, 130), reference=reference, backward=False, max_memory="24MiB")
    assert [failure.index for failure in result.failures] == [[1501, 2]], result


@pytest.mark.parametrize("reference", [lambda x: x.argmax(-1), lambda x: torch.complex(x, x)], ids=["index", "complex"])
def test_the_other_rows_of_integers_and_complex_numbers_are_compared(reference):
    def op(x):
        out = reference(x)
        out[1501:1502] += 1
        return out

    result = harness.check(op, randn(3000, 130), reference=reference, backward=False, max_memory="24MiB")
    assert [failure.index[0] for failure in result.failures] == [1501], result


def test_a_weight_that_is_judged_in_no_way_rules_out_a_pass():
    case = harness.Case(name="case", module=Mlp, inputs={"x": [512, 256]}, values="offset", layouts="contiguous")
    (result,) = harness.run(case, dtype="bf16", device="cpu", depth="quick", max_memory="48MiB", isolate=False)
    assert (result.status, "grad.down.weight could not be judged" in result.reason) == ("inconclusive", True), result


@pytest.mark.parametrize("refuses", [False, True])
@pytest.mark.parametrize(("gain", "status"), [(1, "passed"), (2, "failed")])
def test_a_kernel_for_one_size_is_not_blamed_for_the_smaller_call(gain, status, refuses):
    x, w, labels = head_inputs()

    def op(x, w, labels):
        assert len(x) == 2048 or not refuses
        w = with_gradient(w, lambda grad: grad * gain)
        return F.cross_entropy(x.float() @ w.float().T, labels, reduction="sum") / (2048 - 300)

    result = harness.check(op, x, w, labels, reference=linear_loss, max_memory="32MiB")
    assert (result.status, "may be meant for only one size" in notes(result)) == (status, True), result


def test_a_reference_with_a_checkpoint_is_judged_by_rows():
    def op(x):
        return F.silu(x.float()).softmax(-1).to(x.dtype)

    def reference(x):
        return checkpoint(op, x, use_reentrant=False)

    result = harness.check(op, randn(3000, 130, dtype=BF16), reference=reference, max_memory="16MiB")
    assert (result.status, "3,000 rows" in notes(result)) == ("passed", True), result


def test_a_recording_that_is_judged_by_rows_verifies(tmp_path):
    kernel = "import torch\ndef rms(x, w):\n    return torch.rms_norm(x, w.shape, w, 1e-6)"
    case = "c: {op: k.py:rms, inputs: {x: [2, 2048, 256], w: [256]}, dtypes: bf16, values: normal, layouts: contiguous}"
    write(tmp_path, {"cases/k.py": kernel, "cases/c.yaml": case})
    keys = ("--device", "cpu", "--depth", "quick", "--max-memory", "64MiB", "-n", "0", "--out", "kept")
    assert cli(tmp_path, "record", *keys).returncode == 0
    done = cli(tmp_path, "verify", "kept", "-n", "0")
    assert (done.returncode, "2 passed" in done.output) == (0, True), done.output


def through_a_square(x, w):
    """Its rows are independent, though it makes a matrix of all pairs of them."""
    return (torch.eye(len(x), dtype=x.dtype)[:, :, None] * x[None, :, :128]).sum(1) @ w[:128]


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.5, "failed")])
@pytest.mark.parametrize(("reference", "is_larger"), [(torch.matmul, True), (through_a_square, False)])
def test_large_weights_are_not_passed_over_for_every_few_rows(reference, is_larger, gain, status, monkeypatch):
    def op(x, w):
        out = torch.matmul(x.float(), w.float()) if is_larger else x.float()[:, :128] @ w.float()[:128]
        return torch.cat([out[:701], out[701:702] * gain, out[702:]]).to(x.dtype)

    sizes, results = [], GroupRuns.results
    monkeypatch.setattr(GroupRuns, "results", lambda *args: sizes.append(len(args[1].indices)) or results(*args))
    inputs = randn(1024, 512, dtype=BF16), randn(512, 512, dtype=BF16, seed=1) / 16
    result = harness.check(op, *inputs, reference=reference, max_memory="80MiB")
    judged = int(re.search(r"(\d+) of its 1,024 rows", notes(result))[1])
    assert (result.status, sum(sizes), sizes[0] > judged) == (status, 1024, is_larger), (result, sizes, judged)


def test_a_position_in_the_smaller_call_is_called_so():
    def op(x, w, labels):
        wide = with_gradient(w.float(), lambda grad: grad.index_fill(0, torch.tensor([7]), 1.0))
        return linear_loss(x, wide, labels)

    result = harness.check(op, *head_inputs(), reference=linear_loss, max_memory="32MiB")
    assert (result.status, "in the smaller call, at [7, " in str(result)) == ("failed", True), result


class Maxout(nn.Module):
    def __init__(self, nudge):
        super().__init__()
        weight = randn(512, 512, seed=1) / 22
        weight[1] = weight[0]
        weight[1, 0] -= 0.125
        self.nudge, self.w = nudge, nn.Parameter(weight)

    def forward(self, x):
        pairs = (x @ self.w.T).unflatten(-1, (-1, 2))
        if not self.nudge:
            return pairs.max(-1).values
        # Another order of additions would settle the closest pairs the other way, too.
        return pairs.gather(-1, (pairs + torch.tensor([0, self.nudge])).argmax(-1, keepdim=True))[..., 0]


def test_a_decision_may_change_a_gradient_that_no_part_has():
    x = randn(2048, 512, seed=9)
    # The first pair is 4e-6 apart in these rows.
    x[700:704, 0] = 3.2e-5
    result = harness.check(Maxout(6e-6), x, reference=Maxout(0), grad=["w"], max_memory="64MiB")
    assert (result.status, "only the rms error of grad.w" in notes(result)) == ("passed", True), result


@pytest.mark.parametrize(("last", "status"), [(0, "passed"), (16, "failed")])
def test_a_last_tile_of_the_vocabulary_counts_though_none_of_it_is_a_label(last, status):
    def op(x, w, labels):
        is_written = torch.arange(len(w))[:, None] < len(w) - last
        return linear_loss(x, with_gradient(w, lambda gradient: gradient * is_written), labels)

    inputs = randn(256, 32, dtype=BF16), randn(8000, 32, dtype=BF16, seed=1) / 5, torch.arange(256) * 30
    result = harness.check(op, *inputs, reference=linear_loss, max_memory="64MiB")
    assert result.status == status, result
    assert ("off by over 50% from index 79" in result.reason) == bool(last)
