"""With no promise, a recurrence's kernel may round its terms, and must carry its state and its gates in fp32."""

import pytest
import torch
from support import faults, randn, run_one

import harness
from harness.oracle.expectation import Expectation

STEPS, WIDTH = 96, 16


def scan(x, log_gate, store=lambda state: state, gate_as=None):
    gates = log_gate.exp() if gate_as is None else log_gate.exp().to(gate_as).to(x.dtype)
    state, rows = torch.zeros_like(x[0]), []
    for gate, term in zip(gates, x, strict=True):
        state = store(gate * state + term)
        rows.append(state)
    return torch.stack(rows)


def scan_in_fp32(x, log_gate, **keys):
    return scan(x.float(), log_gate.float(), **keys).to(x.dtype)


def scan_by_matmuls(x, log_gate):
    """Each chunk multiplies its terms by a 16-bit matrix of decays, and is stored before the carry is added."""
    carry, rows = 0, []
    for terms, logs in zip(x.float().split(16), log_gate.float().split(16), strict=True):
        summed = logs.cumsum(0)
        decays = (summed.T[:, :, None] - summed.T[:, None]).exp().tril().to(x.dtype).float()
        local = (decays @ terms.T[:, :, None])[:, :, 0].T
        rows.append(local.to(x.dtype).float() + summed.exp() * carry)
        carry = local[-1] + summed[-1].exp() * carry
    return torch.cat(rows).to(x.dtype)


def inputs(dtype):
    return randn(STEPS, WIDTH, dtype=dtype), (-0.01 * randn(STEPS, WIDTH, seed=1).abs()).to(dtype)


def with_narrow_state(x, log_gate):
    return scan_in_fp32(x, log_gate, store=lambda state: state.to(x.dtype).float())


def with_narrow_gates(x, log_gate):
    return scan_in_fp32(x, log_gate, gate_as=x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reference", [scan, scan_in_fp32])
def test_a_chunked_scan_passes_and_a_16_bit_state_fails(reference, dtype):
    assert harness.check(scan_by_matmuls, *inputs(dtype), reference=reference).status == "passed"
    assert ("out", "accuracy") in faults(harness.check(with_narrow_state, *inputs(dtype), reference=reference))


def test_16_bit_gates_fail_unless_the_reference_has_them_too():
    x, log_gate = inputs(torch.bfloat16)
    assert ("out", "accuracy") in faults(harness.check(with_narrow_gates, x, log_gate, reference=scan_in_fp32))

    def with_logs_of_narrow_gates(x, log_gate):
        gates = log_gate.float().exp().to(x.dtype).float()
        return scan_in_fp32(x, gates.log())

    assert harness.check(with_logs_of_narrow_gates, x, log_gate, reference=with_narrow_gates).status == "passed"


def test_a_kernel_with_the_bits_of_a_16_bit_reference_passes():
    assert harness.check(lambda *args: scan(*args), *inputs(torch.bfloat16), reference=scan).status == "passed"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_kernel_may_round_its_terms_though_another_output_has_the_references_bits(dtype):
    def with_a_gate(op):
        return lambda x, log_gate: (op(x, log_gate), x.sigmoid())

    result = harness.check(with_a_gate(scan_by_matmuls), *inputs(dtype), reference=with_a_gate(scan_in_fp32))
    assert result.status == "passed"
    assert any("in the terms of a recurrence" in note for note in result.notes)


def test_a_stated_promise_keeps_its_meaning():
    def status(op, promise):
        return harness.check(op, *inputs(torch.bfloat16), reference=scan_in_fp32, intermediates=promise).status

    assert status(with_narrow_state, "low") == "passed"
    assert status(scan_by_matmuls, "fp32") == "failed"


@pytest.mark.parametrize(("is_narrow", "status"), [(False, "passed"), (True, "failed")])
def test_linear_attention_must_carry_its_state_in_fp32(is_narrow, status):
    def attention(q, k, v, store=lambda state: state):
        state, rows = 0, []
        for query, key, value in zip(q.float(), k.float(), v.float(), strict=True):
            state = store(state + key[:, None] * value)
            rows.append(query @ state)
        return torch.stack(rows).to(q.dtype)

    def kernel(q, k, v):
        if is_narrow:
            return attention(q, k, v, lambda state: state.to(q.dtype).float())
        return (q @ k.T).tril() @ v

    tensors = [randn(256, 8, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    assert harness.check(kernel, *tensors, reference=attention, backward=False).status == status


def stacked(update):
    def program(x, gate):
        state, rows = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            state = update(state, x[t], gate[t])
            rows.append(state * 2)
        return torch.stack(rows)

    return program


def in_a_buffer(x, gate):
    states = x.new_zeros(len(x) + 1, x.shape[1])
    for t in range(len(x)):
        states[t + 1] = gate[t] * states[t] + x[t]
    return states[1:] * x


def horner(x, gate):
    total = x
    for coefficient in range(12):
        total = total * gate + coefficient
    return total


@pytest.mark.parametrize(
    ("program", "is_found"),
    [
        (scan, True),
        (stacked(lambda state, x, gate: x + state * gate), True),
        (stacked(lambda state, x, gate: 0.9 * state + x), True),
        (stacked(lambda state, x, gate: state.mul_(gate).add_(x)), True),
        (stacked(lambda state, x, gate: torch.addcmul(x, gate, state)), True),
        (stacked(lambda state, x, gate: torch.lerp(state, x, gate)), True),
        (stacked(lambda state, x, gate: (state.clone() * gate + x).float()), True),
        (in_a_buffer, True),
        (stacked(lambda state, x, gate: state + x), False),
        (stacked(lambda state, x, gate: 0.9 * state + (state * gate + x).tanh()), False),
        (stacked(lambda state, x, gate: (state * gate).sigmoid() * state + x), False),
        (horner, False),
    ],
)
def test_only_a_linear_recurrence_has_such_a_state(program, is_found):
    x, gate = (tensor[:24] for tensor in inputs(torch.bfloat16))
    expected = Expectation(lambda wide: {"out": program(wide["x"], wide["gate"])}, {"x": x, "gate": gate}, x.dtype)
    assert expected.has_recurrence is is_found


def test_a_closed_gate_may_be_taken_as_one_less_an_open_one():
    def average(x, logit, is_stable=True):
        state, rows = 0, []
        for value, step in zip(x.float(), logit.float(), strict=True):
            kept = (-step).sigmoid() if is_stable else 1 - step.sigmoid()
            state = kept * state + step.sigmoid() * value
            rows.append(state)
        return torch.stack(rows).to(x.dtype)

    keys = {"inputs": {"x": [40, 300], "logit": [40, 300]}, "layouts": "contiguous", "values": ["normal", "wide"]}
    result = run_one("fp16", op=lambda x, logit: average(x, logit, False), reference=average, backward=False, **keys)
    assert result.status == "passed"


def test_the_second_upstream_gradient_gets_the_verdict_that_a_new_forward_would_give(monkeypatch):
    def figures():
        result = harness.check(scan_by_matmuls, *inputs(torch.bfloat16), reference=scan_in_fp32)
        return result.status, result.notes, [(output.ratio, output.resolution) for output in result.outputs]

    handed_on = figures()
    monkeypatch.setattr(Expectation, "hand_on", lambda self: None)
    assert handed_on == figures()
    assert handed_on[0] == "passed"
