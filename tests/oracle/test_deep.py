"""Where the derived bound alone says too little: deep graphs, complex numbers and factorisations."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import faults, randn, run_one, scaled

import harness


class Mlp(torch.nn.Module):
    def __init__(self, activation=F.gelu):
        super().__init__()
        self.norm, self.up, self.down = torch.nn.LayerNorm(64), torch.nn.Linear(64, 256), torch.nn.Linear(256, 64)
        self.activation = activation

    def forward(self, x):
        return x + self.down(self.activation(self.up(self.norm(x))))


class Attention(torch.nn.Module):
    def __init__(self, activation=lambda x: x):
        super().__init__()
        self.norm, self.out = torch.nn.LayerNorm(64), torch.nn.Linear(64, 64)
        self.qkv, self.activation = torch.nn.Linear(64, 192, bias=False), activation

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 16)).permute(1, 2, 0, 3)[:, None]
        mixed = F.scaled_dot_product_attention(self.activation(q), k, v, is_causal=True)
        return x + self.out(mixed[0].transpose(0, 1).flatten(1))


def block(kind, dtype="fp32", change=lambda y: y, **keys):
    def faulty():
        module = kind()
        inner = module.activation
        module.activation = lambda x: change(inner(x))
        return module

    return run_one(dtype, module=faulty, reference=kind, inputs={"x": [16, 64]}, layouts="contiguous", **keys)


@pytest.mark.parametrize("kind", [Mlp, Attention])
def test_a_whole_block_is_conclusive_and_a_fault_of_one_percent_fails(kind):
    result = block(kind, values="normal")
    assert (result.status, max(output.unverified for output in result.outputs)) == ("passed", 0)
    assert "the reference has many steps, so emulated kernels set its tolerance" in result.notes
    assert ("out", "accuracy") in faults(block(kind, change=lambda y: y * 1.01))
    only_backward = faults(block(kind, change=lambda y: y * 1.01 - y.detach() * 0.01))
    assert ("grad.x", "accuracy") in only_backward
    assert ("out", "accuracy") not in only_backward


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("kind", [Mlp, Attention])
def test_a_block_in_16_bits_raises_no_alarm(kind, dtype):
    result = block(kind, dtype, intermediates="low")
    assert result.status == "passed", result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_kinks_in_a_deep_graph_raise_no_alarm(dtype):
    def layers(x, *weights):
        for weight in weights:
            x = (x @ weight).relu()
        return x

    tensors = [(randn(64, 64, seed=seed) / (6 if seed else 1)).to(dtype) for seed in range(6)]
    result = harness.check(layers, *tensors, intermediates="low")
    assert result.status == "passed", result
    assert len(result.outputs) == 1 + len(tensors)


@pytest.mark.parametrize(
    "op",
    [
        torch.fft.rfft,
        lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x.flip(-1)), x.shape[-1]),
        lambda x: torch.fft.fft2(x).abs(),
        lambda x: torch.view_as_real(torch.complex(x, x.flip(0)) * torch.polar(torch.ones_like(x), x.tanh())),
    ],
)
def test_complex_ops_are_judged_forward_and_backward(op):
    keys = {"reference": op, "inputs": {"x": [3, "N"]}, "sweep": {"N": [7, 130]}, "layouts": "contiguous"}
    result = run_one(op=op, depth="standard", **keys)
    assert (result.status, [output.name for output in result.outputs]) == ("passed", ["out", "grad.x"]), result
    assert faults(run_one(op=lambda x: op(x) * 1.001, values="normal", **keys)) == {
        ("out", "accuracy"),
        ("grad.x", "accuracy"),
    }


def positive_definite(a):
    return a @ a.mT + torch.eye(a.shape[-1], dtype=a.dtype) * (1 + a.detach().square().sum() / 10)


@pytest.mark.parametrize(
    "op",
    [
        lambda a: torch.linalg.solve(a, a.flip(0)[:, :2] + 1),
        torch.linalg.inv,
        lambda a: torch.linalg.cholesky(positive_definite(a)),
        lambda a: torch.linalg.solve_triangular(positive_definite(a).triu(), a, upper=True),
        lambda a: torch.linalg.qr(a).R.abs(),
        torch.linalg.svdvals,
        lambda a: torch.linalg.eigvalsh(a + a.mT),
        lambda a: torch.linalg.slogdet(a).logabsdet,
    ],
)
def test_factorisations_pass_and_a_small_factor_does_not(op):
    keys = {"reference": op, "inputs": {"a": ["N", "N"]}, "sweep": {"N": [7, 33]}, "layouts": "contiguous"}
    result = run_one(op=op, values=["normal", "positive", "offset", "tiny", "large", "wide"], **keys)
    assert result.status == "passed", result
    assert ("out", "accuracy") in faults(run_one(op=lambda a: op(a) * 1.003, values="normal", **keys))


def test_the_textbook_bound_admits_the_worst_order_and_no_more():
    """Each small term is just under half an ulp of the first, so that adding them in order loses them all."""
    x = torch.cat([torch.ones(1), torch.full((65536,), 2.0**-24 * 0.99)])

    def status(op, **keys):
        return harness.check(op, x, reference=torch.sum, backward=False, **keys).status

    def in_order(x):
        return torch.tensor(x.numpy().cumsum(dtype="float32")[-1])

    assert (status(in_order), status(in_order, summation="textbook")) == ("failed", "passed")
    assert status(lambda x: x.sum() * 0.99, summation="textbook") == "failed"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_is_mostly_zero_is_judged_by_the_rest(dtype):
    """A few tokens reach few of an embedding's rows."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(200, 64), Attention(), Mlp()).to(dtype)
    tokens = torch.arange(16) * 7
    result = harness.check(model, tokens, intermediates="low")
    assert result.status == "passed", result

    faulty = copy.deepcopy(model)
    faulty[0].register_forward_hook(lambda module, args, rows: scaled(1.05)(rows))
    result = harness.check(faulty, tokens, reference=model, intermediates="low")
    assert faults(result) == {("grad.0.weight", "accuracy")}


@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.2, "failed")])
def test_the_divergence_of_nearly_equal_distributions_gets_a_verdict(factor, status):
    def reference(student, teacher):
        return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")

    def op(student, teacher):
        ours, theirs = student.log_softmax(-1), teacher.log_softmax(-1)
        return (theirs.exp() * (theirs - ours)).sum() / len(student) * factor

    teacher = 3 * randn(6, 400)
    student = teacher + 0.05 * randn(6, 400, seed=1)
    assert harness.check(op, student, teacher, reference=reference, backward=False).status == status
