"""A chunked linear attention passes against its recurrence, however that is spelled, and its faults do not."""

import pytest
import torch
import torch.nn.functional as F
from support import faults, randn, run_one, with_gradient

import harness
from harness.oracle.overlap import Overlap

CHUNK = 8


def by_products(q, k, v, gate):
    state, out = 0 * k[0, :, None] * v[0], torch.zeros_like(v)
    for t in range(len(q)):
        state = state * gate[t].exp()[:, None] + k[t, :, None] * v[t]
        out[t] = (q[t, :, None] * state).sum(0)
    return out


def by_einsum(q, k, v, gate):
    state, rows, decay = q.new_zeros(k.shape[1], v.shape[1]), [], gate.float().exp().to(q.dtype)
    for t in range(len(q)):
        state = decay[t].unsqueeze(1) * state + torch.einsum("k,v->kv", k[t], v[t])
        rows.append(torch.einsum("k,kv->v", q[t], state))
    return torch.stack(rows)


def by_matmuls(q, k, v, gate):
    state, rows = q.new_zeros(k.shape[1], v.shape[1]), []
    for query, key, value, decay in zip(q, k, v, gate.exp(), strict=True):
        state = state * decay[:, None] + key[:, None] @ value[None]
        rows.append(query @ state)
    return torch.stack(rows)


def chunked(q, k, v, gate, *, carries=True):
    """Autograd takes the gate's gradient from the running sum, as kernels do."""

    def operand(tensor):
        return tensor.to(q.dtype).float()

    state, rows = torch.zeros(k.shape[1], v.shape[1]), []
    for query, key, value, log in zip(*(one.float().split(CHUNK) for one in (q, k, v, gate)), strict=True):
        summed = log.cumsum(0)
        query = operand(query * summed.exp())
        scores = operand((query @ operand(key * (-summed).exp()).T).tril())
        rows.append(query @ operand(state) + scores @ value)
        state = state * summed[-1, :, None].exp() * carries + operand(key * (summed[-1] - summed).exp()).T @ value
    return torch.cat(rows).to(q.dtype)


def inputs(dtype, decay=1.0):
    generator = torch.Generator().manual_seed(0)
    q, k, v, gate = torch.randn(4, 27, 16, generator=generator)
    # Some gates are all but closed, so that their gradients are tiny.
    gate[::5, ::3] = -6
    return [tensor.to(dtype) for tensor in (q, k, v, F.logsigmoid(gate) * decay)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("reference", [by_products, by_einsum, by_matmuls])
def test_it_passes_with_no_promise(reference, dtype):
    assert harness.check(chunked, *inputs(dtype), reference=reference).status == "passed"


def test_the_note_names_the_allowance_and_a_promise_forbids_it():
    result = harness.check(chunked, *inputs(torch.bfloat16), reference=by_products, backward=False)
    assert any("but in the gates and the carried state" in note for note in result.notes)
    promised = harness.check(
        chunked, *inputs(torch.bfloat16), reference=by_products, backward=False, intermediates="fp32"
    )
    assert faults(promised) == {("out", "accuracy")}


def test_a_gain_in_the_gates_gradient_fails():
    def steep(q, k, v, gate):
        return chunked(q, k, v, gate + 0.03 * (gate.float() - gate.float().detach()))

    assert faults(harness.check(steep, *inputs(torch.bfloat16), reference=by_products)) == {("grad.gate", "accuracy")}


def test_a_lost_state_fails():
    def forgets(q, k, v, gate):
        return chunked(q, k, v, gate, carries=False)

    result = harness.check(forgets, *inputs(torch.bfloat16, 0.1), reference=by_products, backward=False)
    assert faults(result) == {("out", "accuracy")}


def test_a_length_or_a_width_of_one_keeps_the_allowance():
    shapes = {"q": ["T", "K"], "k": ["T", "K"], "v": ["T", 8], "gate": {"shape": ["T", "K"], "range": [-2, 0]}}
    keys = {
        "inputs": shapes,
        "values": "normal",
        "layouts": "contiguous",
        "sweep": {"T": {"max": 16}, "K": {"max": 16}},
    }
    assert run_one("bf16", op=chunked, reference=by_products, depth="standard", **keys).status == "passed"


def test_a_weighted_sum_is_no_recurrence():
    def pooled(weights, x):
        return (weights[:, None] * x).sum(0)

    def rounds_products(weights, x):
        return (weights[:, None] * x).float().sum(0).to(x.dtype)

    _, _, x, gate = inputs(torch.bfloat16)
    result = harness.check(rounds_products, gate[:, 0], x, reference=lambda w, x: pooled(w.float(), x.float()))
    assert faults(result) == {("out", "accuracy")}


def delta_rule(q, k, v, rate):
    q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    state, rows = q.new_zeros(k.shape[1], v.shape[1]), []
    for t in range(len(q)):
        state = state + k[t, :, None] * (v[t] - k[t] @ state) * rate[t]
        rows.append(q[t] @ state)
    return torch.stack(rows)


def in_one_chunk(gain):
    def operand(tensor):
        return tensor.bfloat16().float()

    def op(q, k, v, rate):
        q, k = (operand(F.normalize(one.float(), dim=-1)) for one in (q, k))
        mixed = operand(k * rate[:, None]) @ k.T
        inverse = torch.linalg.inv(torch.eye(len(q)) + mixed.tril(-1))
        terms = operand(inverse) @ operand(v.float() * rate[:, None] * gain)
        return (operand((q @ k.T).tril()) @ operand(terms)).to(v.dtype)

    return op


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.05, "failed")])
def test_a_chunked_delta_rule_is_not_failed_for_keys_that_all_point_one_way(gain, status):
    inputs = {"q": [96, 64], "k": [96, 64], "v": [96, 64], "rate": {"shape": [96], "range": [0, 1]}}
    result = run_one("bf16", op=in_one_chunk(gain), reference=delta_rule, inputs=inputs, layouts="contiguous")
    assert result.status == status, result


@pytest.mark.parametrize("offset", [1.2, 2, 5])
@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.05, "failed")])
def test_nor_is_it_for_such_keys_of_the_callers_own(offset, gain, status):
    q, k, v = randn(3, 64, 64) + offset
    inputs = [tensor.bfloat16() for tensor in (q, k, v, randn(64, seed=1).sigmoid())]
    result = harness.check(in_one_chunk(gain), *inputs, reference=delta_rule)
    assert result.status == status, result


@pytest.mark.parametrize(("offset", "wanted"), [(0, 1.0), (1, 3.0), (100, 6.0)])
@pytest.mark.parametrize("in_a_step", [1, 2, 3])
def test_the_allowance_for_a_chunk_follows_the_mean_cosine_of_the_keys(offset, wanted, in_a_step):
    overlap = Overlap()
    for key, value in zip(randn(30, 8, 64, 1) + offset, randn(30, 8, 1, 64, seed=1), strict=True):
        for _ in range(in_a_step):
            overlap.add((key, [-2]), (value, [-1]))
    assert overlap.excess() == pytest.approx(wanted, rel=0.05)


SOLVERS = {
    "solve_triangular": lambda matrix, terms: torch.linalg.solve_triangular(matrix, terms, upper=False),
    "inv": lambda matrix, terms: torch.linalg.inv(matrix) @ terms,
}


@pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)
@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.05, "failed")])
def test_a_reference_that_solves_a_triangular_system_gives_a_firm_verdict(solve, gain, status):
    def reference(q, k, v, rate):
        q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        mixed = (k * rate[:, None]) @ k.T
        return (q @ k.T).tril() @ solve(torch.eye(len(q)) + mixed.tril(-1), v * rate[:, None])

    inputs = [tensor.bfloat16() for tensor in (*randn(3, 64, 64), randn(64, seed=1).sigmoid())]
    result = harness.check(in_one_chunk(gain), *inputs, reference=reference)
    assert result.status == status, result


def in_chunks_of_64(gain):
    """Its backward rounds the operands of each matmul too."""

    def kernel(q, k, v, rate):
        def times(left, right):
            product = left.to(v.dtype).float() @ right.to(v.dtype).float()
            return with_gradient(product, lambda grad: grad.to(v.dtype))

        state, rows = torch.zeros(k.shape[1], v.shape[1]), []
        wide = F.normalize(q.float(), dim=-1), F.normalize(k.float(), dim=-1), v.float(), rate.float()[:, None]
        for query, key, value, beta in zip(*(one.split(64) for one in wide), strict=True):
            eye = torch.eye(len(key))
            inverse = torch.linalg.solve_triangular(eye + (times(key, key.T) * beta).tril(-1), eye, upper=False)
            new = times(inverse, value * beta) - times(times(inverse, key * beta), state)
            rows.append(times(query, state) + times(times(query, key.T).tril(), new))
            state = state + times(key.T, new)
        return (torch.cat(rows) * gain).to(v.dtype)

    return kernel


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.03, "failed")])
@pytest.mark.parametrize("change", [torch.add, torch.mul])
def test_keys_with_one_large_channel_and_a_rate_near_one(change, gain, status, dtype):
    q, k, v = randn(3, 130, 32)
    k[:, 3] = change(k[:, 3], 100)
    inputs = [one.to(dtype) for one in (q, k, v, (randn(130, seed=1) + 3).sigmoid())]
    result = harness.check(in_chunks_of_64(gain), *inputs, reference=delta_rule)
    assert result.status == status, result


def test_values_with_one_large_channel_get_no_allowance_of_keys():
    def reference(q, k, v, rate):
        state, rows = k.new_zeros(k.shape[1], v.shape[1]), []
        for t in range(len(q)):
            state = state + k[t, :, None] * (rate[t] * (v[t] - k[t] @ state))
            rows.append(q[t] @ state)
        return torch.stack(rows)

    q, k, v = randn(3, 64, 32)
    v[:, 3] *= 30
    inputs = [one.bfloat16() for one in (F.normalize(q), F.normalize(k), v, randn(64, seed=1).sigmoid())]
    statuses = [
        harness.check(in_chunks_of_64(gain), *inputs, reference=reference, backward=False).status
        for gain in (1.0, 1.03)
    ]
    assert statuses == ["passed", "failed"]
