"""References and inputs as people write them for a GPU. `@simulated` also fails a test in which the device asserts."""

import accelerator
import pytest
import torch
from accelerator import DEVICE, simulated
from support import faults, randn
from torch.nn import functional as F

import harness


def bf16(*shape, scale=1.0):
    return (randn(*shape, seed=sum(shape)) * scale).bfloat16().to(DEVICE)


def labels(rows, classes):
    return (torch.arange(rows) * 7 % classes).to(DEVICE)


def notes_on_the_cpu(result):
    return [note for note in result.notes if "CPU" in note]


def assert_told_apart(reference, inputs, op=None, **keys):
    """A kernel passes with its reference on the device, and fails if it is a tenth too large."""
    op = op or (lambda *inputs: reference(*inputs))
    right = harness.check(op, *inputs, reference=reference, **keys)
    wrong = harness.check(lambda *inputs: op(*inputs) * 1.1, *inputs, reference=reference, **keys)
    assert (right.status, notes_on_the_cpu(right)) == ("passed", []), right
    assert (wrong.status, notes_on_the_cpu(wrong)) == ("failed", []), wrong


def with_mask():
    mask = torch.ones(32, 32, dtype=torch.bool, device=DEVICE).tril()
    return lambda x: x.masked_fill(~mask, -torch.inf).softmax(-1)


def with_table():
    table = bf16(32)
    return lambda x: x * table


def with_targets():
    targets = labels(32, 32)
    return lambda x: F.cross_entropy(x.float(), targets)


CONSTANTS = {
    "a mask": with_mask,
    "a table": with_table,
    "targets": with_targets,
    "a factory": lambda: lambda x: x * torch.arange(32, device=DEVICE),
    "a buffer": lambda: lambda x: torch.zeros(32, 32, dtype=x.dtype, device=DEVICE).add_(x.exp()),
    "a move": lambda: lambda x: x.to(DEVICE).exp(),
}


@pytest.mark.parametrize("reference_device", ["auto", "cpu"])
@pytest.mark.parametrize("name", CONSTANTS)
@simulated
def test_a_reference_may_name_the_device_or_bring_tensors_from_it(name, reference_device):
    assert_told_apart(CONSTANTS[name](), [bf16(32, 32)], reference_device=reference_device)


@simulated
def test_such_a_reference_is_still_held_to_the_cpu():
    table = randn(32).to(DEVICE)
    with accelerator.wrong("tanh", 1.0001):
        result = harness.check(lambda x: (x * table).tanh(), randn(32, 32).to(DEVICE))
    assert ("out", "accuracy") in faults(result), result


@simulated
def test_on_the_cpu_such_a_reference_keeps_the_casts_that_it_spells():
    table = bf16(130)

    def reference(x):
        return (x.float() * table).to(x.dtype).softmax(-1)

    assert_told_apart(reference, [bf16(30, 130)], reference_device="cpu")


@simulated
def test_a_reference_for_fp32_alone_stays_on_the_device():
    def reference(x, w):
        return (x.float() @ w).tanh() @ w

    def op(x, w):
        return (reference(x, w.float()) * 1.0).bfloat16()

    assert_told_apart(reference, [bf16(20, 16), bf16(16, 16, scale=0.25)], op)


@simulated
def test_a_reference_that_refuses_the_cpu_is_used_and_noted():
    def reference(x):
        assert not x.is_cpu
        return x.tanh()

    right, own = harness.check(torch.tanh, bf16(9), reference=reference), harness.check(reference, bf16(9))
    assert (right.status, own.status) == ("passed", "error")
    assert "does not run on the CPU, so nothing shows" in notes_on_the_cpu(right)[0]


@simulated
def test_lengths_and_a_scale_stay_on_the_cpu():
    def reference(x, experts, counts, scale):
        groups = zip(x.split(counts.tolist()), experts, strict=True)
        return torch.cat([rows.float() @ expert.float() * scale for rows, expert in groups]).to(x.dtype)

    def op(x, experts, counts, scale):
        assert (x.is_cpu, counts.is_cpu, scale.is_cpu) == (False, True, True)
        return reference(x, experts, counts, scale)

    assert_told_apart(reference, [bf16(20, 16), bf16(3, 16, 16), torch.tensor([5, 0, 15]), torch.tensor(0.5)], op)


def linear_cross_entropy(x, weight, targets):
    return F.cross_entropy((x.float() @ weight.float().T), targets)


def mixture(x, router, experts):
    weights, chosen = (x.float() @ router.float().T).softmax(-1).topk(2)
    return (torch.einsum("th,tkhf->tkf", x.float(), experts[chosen].float()) * weights[..., None]).sum(1).to(x.dtype)


def log_likelihood(x, targets):
    return x.float().log_softmax(-1).gather(1, targets[:, None])


INDEXED = {
    "classes": lambda: (linear_cross_entropy, [bf16(300, 128), bf16(600, 128, scale=0.1), labels(300, 600)], {}),
    "classes, by rows": lambda: (
        linear_cross_entropy,
        [bf16(300, 32), bf16(600, 32, scale=0.2), labels(300, 600)],
        {"max_memory": "20MiB"},
    ),
    "experts": lambda: (mixture, [bf16(16, 64), bf16(32, 64, scale=0.1), bf16(32, 64, 64, scale=0.1)], {}),
    "a table": lambda: (lambda table, ids: F.embedding(ids, table), [bf16(600, 256), labels(80, 600)], {}),
    "a gather": lambda: (log_likelihood, [bf16(300, 600), labels(300, 600)], {}),
}


@pytest.mark.parametrize("is_own_reference", [False, True])
@pytest.mark.parametrize("name", INDEXED)
@simulated
def test_no_trial_on_fewer_rows_sends_the_device_an_index_that_is_out_of_range(name, is_own_reference):
    reference, inputs, keys = INDEXED[name]()
    op = reference if is_own_reference else lambda *inputs: reference(*inputs)
    result = harness.check(op, *inputs, reference=reference, **keys)
    assert (result.status, notes_on_the_cpu(result)) == ("passed", []), result


def block(x, up, down):
    """Neither its tokens nor its channels are independent."""
    return ((x.float() @ up.float()).tanh().cumsum(0) @ down.float()).cumsum(1).to(x.dtype)


@pytest.mark.parametrize("is_own_reference", [False, True])
@simulated
def test_the_cpu_gets_a_small_sample_even_where_no_rows_are_independent(is_own_reference):
    on_cpu = []

    def reference(x, up, down):
        if x.is_cpu:
            on_cpu.append(x.numel() + up.numel() + down.numel())
        return block(x, up, down)

    inputs = [bf16(768, 192), bf16(192, 320, scale=0.1), bf16(320, 192, scale=0.1)]
    op = reference if is_own_reference else block
    result = harness.check(op, *inputs, reference=reference)
    assert (result.status, notes_on_the_cpu(result)) == ("passed", []), result
    assert 0 < max(on_cpu) < 2**15


@pytest.mark.parametrize("op", ["tanh", "tanh_backward"])
@simulated
def test_that_small_sample_shows_a_device_that_is_wrong_in_float64(op):
    x, up = randn(768, 192).to(DEVICE), randn(192, 320).to(DEVICE) / 14
    with accelerator.wrong(op, 1.01):
        result = harness.check(lambda x, up: (x @ up).tanh(), x, up, reference=lambda x, up: (x @ up).tanh())
    assert result.status == "failed", result
    assert "in float64 disagrees with the CPU's" in notes_on_the_cpu(result)[0]


@simulated
def test_the_cpu_takes_only_a_small_part_of_a_loss_that_is_judged_by_rows():
    widths = set()

    def reference(x, w, targets):
        if x.is_cpu and x.dtype == torch.float64:
            widths.add(w.shape[1])
        return F.cross_entropy(F.linear(x, w).float(), targets)

    def op(x, w, targets):
        return F.cross_entropy(F.linear(x.float(), w.float()), targets)

    inputs = bf16(1024, 256), bf16(2000, 256, scale=1 / 16), labels(1024, 2000)
    result = harness.check(op, *inputs, reference=reference, grad="x", max_memory="100MiB")
    assert (result.status, "of its 1,024 rows" in " ".join(result.notes)) == ("passed", True), result
    assert 0 < max(widths) <= 32


@simulated
def test_a_table_is_not_cut_short_of_the_indices_that_a_subject_keeps_to_itself():
    targets = labels(96, 1000)

    def op(x, w):
        return F.cross_entropy(x.float() @ w.float().T, targets)

    def forgiving(x, w):
        logits = x.float() @ w.float().T
        is_target = targets[:, None] == torch.arange(len(w), device=x.device)
        return (logits.logsumexp(-1) - (logits * is_target).sum(-1)).mean()

    result = harness.check(op, bf16(96, 128), bf16(1000, 128, scale=0.1), reference=forgiving)
    assert result.status == "passed", result


@simulated
def test_a_subject_that_asserts_in_a_later_call_is_an_error_of_the_check():
    x, calls = bf16(32, 32), []

    def op(x):
        calls.append(x)
        if len(calls) > 3:
            lose_the_device()
        return x.softmax(-1)

    with accelerator.losable() as lose_the_device:
        result = harness.check(op, x, reference=lambda x: x.softmax(-1), backward=False)
    assert (result.status, "device-side assert" in result.reason) == ("error", True), result
