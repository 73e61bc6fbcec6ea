"""Each guard catches a planted subject that misbehaves, and leaves its correct twin alone."""

import ctypes
import itertools

import pytest
import torch
from support import DTYPES, faults, output, randn, run_one

import harness
from harness.subjects import guards, private


def double(x):
    return x * 2


def check(op, dtype="fp32", **keys):
    return run_one(dtype, **{"op": op, "reference": double, "inputs": {"x": [9]}, "backward": False, **keys})


def write_at(x, position):
    """Through the raw pointer, as a kernel does."""
    ctypes.memset(x.data_ptr() + position * x.element_size(), 0, x.element_size())


def test_a_changed_input_is_a_mutation():
    assert faults(check(lambda x: x.mul_(2).clone())) == {("x", "mutation")}
    assert check(lambda x: x.clone().mul_(2)).status == "passed"


@pytest.mark.parametrize("change", [lambda x: x.set_(x + 1), lambda x: x.unsqueeze_(0), torch.Tensor.t_])
def test_an_input_that_is_rebound_or_reshaped_is_a_mutation(change):
    assert faults(check(lambda x: (x * 2, change(x))[0], inputs={"x": [3, 3]})) == {("x", "mutation")}


def test_a_backward_that_overwrites_its_upstream_gradient_is_a_mutation():
    class InPlace(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad.mul_(2))

    assert faults(check(InPlace.apply, backward=True)) == {("upstream", "mutation")}


@pytest.mark.parametrize(
    ("layout", "position"),
    [("contiguous", 9), ("contiguous", 40), ("strided", 1), ("strided", -1), ("strided", 30), ("shifted", -8)],
)
def test_a_write_outside_the_view_hits_a_canary(layout, position):
    def scribbles(x):
        write_at(x, position)
        return x * 2

    assert faults(check(scribbles, layouts=layout)) == {("x", "overwrite")}


def test_a_write_past_the_end_of_a_parameter_hits_a_canary():
    class Scribbling(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            for param in self.param_groups[0]["params"]:
                write_at(param, param.numel())

    result = run_one(optimizer=Scribbling, reference="sgd", params=[[9]], steps=2, layouts="contiguous")
    assert faults(result) == {("param", "overwrite")}


def leaves_the_tail(x):
    """Frees a buffer with the right answer just before it takes its own."""
    right = x * 2
    del right
    out = torch.empty_like(x)
    out[:-1] = x[:-1] * 2
    return out


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_unwritten_element_never_passes_by_luck(dtype):
    result = check(leaves_the_tail, dtype, depth="standard", values=["normal", "wide", "large"], inputs={"x": [10]})
    assert {tuple(failure.index) for failure in result.failures} == {(9,)}
    assert max(failure.samples for failure in result.failures) == result.samples
    assert "never written" in str(result)


def test_an_accumulator_that_was_never_cleared_fails():
    assert check(lambda x: torch.empty_like(x).add_(x, alpha=2)).status == "failed"
    assert check(lambda x: torch.empty_like(x).copy_(x).add_(x)).status == "passed"


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        (lambda x: torch.fmax(torch.empty_like(x), x), torch.clone),
        (lambda x: torch.fmin(torch.empty_like(x), x), torch.clone),
        (lambda x: torch.empty_like(x, dtype=torch.bool), torch.isfinite),
    ],
)
def test_the_second_run_has_other_junk(op, reference):
    assert check(op, reference=reference, inputs={"x": ["N"]}).status == "failed"


@torch.library.custom_op("planted::leaves_the_tail", mutates_args=())
def custom_op(x: torch.Tensor) -> torch.Tensor:
    return leaves_the_tail(x)


class UnwrittenGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return leaves_the_tail(grad)


@pytest.fixture(params=["allocator", "dispatcher"])
def either_filling(request, monkeypatch):
    """A GPU's memory is poisoned through the dispatcher, and this takes that way on the CPU."""
    if request.param == "dispatcher":
        monkeypatch.setattr(private, "_junk_switch", lambda: None)


def test_junk_reaches_into_custom_ops_and_backwards(either_filling):
    assert faults(check(leaves_the_tail)) == faults(check(custom_op)) >= {("out", "nonfinite")}
    assert ("grad.x", "nonfinite") in faults(check(UnwrittenGradient.apply, backward=True))


def test_junk_leaves_the_kernels_as_they_are(either_filling):
    def work():
        x, w = randn(5, 8, 16).requires_grad_(), randn(16, 16, seed=1)
        out = torch.nn.functional.scaled_dot_product_attention(*[torch.nn.functional.linear(x, w, w[0])[None]] * 3)
        # torch's deterministic mode refuses `put_`.
        out = out.clone().put_(torch.tensor([0]), torch.ones(1))
        # Under a dispatch mode, prod's backward takes another formula.
        near_one = (1 + randn(130) / 8).bfloat16().requires_grad_()
        return out, *torch.autograd.grad(out.square().sum(), x), *torch.autograd.grad(near_one.prod(), near_one)

    with guards.guarded("cpu"):
        assert not torch.are_deterministic_algorithms_enabled()
        poisoned = work()
    assert all(map(torch.equal, poisoned, work()))
    assert not getattr(private._junk_switch(), "value", False)


def test_junk_does_not_turn_off_a_subjects_own_compile(either_filling):
    graphs = []
    compiled = torch.compile(lambda x: x + x, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert check(compiled, layouts="contiguous").status == "passed"
    assert len(graphs) == 1


def test_junk_reaches_the_lazy_device():
    case = harness.Case(name="c", op=leaves_the_tail, reference=double, inputs={"x": [9]}, backward=False)
    assert harness.run(case, dtype="fp32", device="lazy", depth="quick")[0].kind == "nonfinite"


def test_two_runs_that_differ_within_the_bound_are_reported_and_pass():
    orders = itertools.cycle((lambda x: x, lambda x: x.flip(0)))
    keys = {"reference": torch.sum, "inputs": {"x": ["N"]}, "depth": "standard", "values": "normal"}
    result = check(lambda x: sum(next(orders)(x)), **keys)
    assert result.status == "passed"
    assert 0 < output(result, "out").nondeterminism < 1e-2
    assert result.notes[0].startswith("the subject is nondeterministic: two runs on one input differ in out (on N=")
    steady = check(sum, **keys)
    assert (steady.notes, output(steady, "out").nondeterminism) == ([], None)


@pytest.mark.parametrize(
    ("second", "kind"), [(lambda x: x * 2.1, "accuracy"), (lambda x: x[1:] * 2, "shape"), (torch.Tensor.half, "dtype")]
)
def test_the_second_run_is_judged_too(second, kind):
    runs = itertools.cycle((double, second))
    result = check(lambda x: next(runs)(x), values="normal", layouts="contiguous", backward=True)
    assert (result.status, result.kind) == ("failed", kind)
    assert "nondeterministic" in str(result)


def test_a_nondeterministic_optimizer_is_not_blamed_on_its_resume():
    instances = itertools.count()

    class Wobbly(torch.optim.SGD):
        def __init__(self, params, lr):
            super().__init__(params, lr)
            self.factor = 1 + 2**-23 * (next(instances) % 3)

        @torch.no_grad()
        def step(self):
            super().step()
            for group in self.param_groups:
                for param in group["params"]:
                    param.mul_(1 if param.grad is None else self.factor)

    result = run_one(optimizer=Wobbly, reference="sgd", args={"lr": 0.1}, steps=2, layouts="contiguous")
    assert result.status == "passed", result
    assert "nondeterministic: two runs on one input differ in param" in result.notes[0]


@pytest.mark.parametrize("swallow", [torch.fmax, torch.fmin])
def test_a_check_of_the_callers_tensors_meets_every_kind_of_junk(swallow):
    class Unwritten(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: swallow(torch.empty_like(grad), grad))

    result = harness.check(lambda x: swallow(torch.empty_like(x), x.detach()) + 0 * x, randn(9), reference=torch.clone)
    assert ("out", "accuracy") in faults(result)
    assert faults(harness.check(Unwritten.apply, randn(9), reference=torch.clone)) == {("grad.input", "accuracy")}
