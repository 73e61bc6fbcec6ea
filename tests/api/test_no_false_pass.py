"""A wrong kernel does not pass because of what surrounds its verdict."""

import collections
import dataclasses
import functools

import pytest
import torch
from support import faults, randn, result, run_one, scaled, write

import harness
from harness.reports.changes import against
from harness.results.result import _as_stored, _Later
from harness.results.run import Run
from harness.spec.options import Options

QUICK = {"device": "cpu", "depth": "quick", "isolate": False}
SMALL = {"inputs": {"x": [4, 33]}, "layouts": "contiguous"}


def test_a_result_is_true_only_if_assert_accurate_would_accept_it():
    statuses = ("passed", "known", "failed", "error", "inconclusive", "skipped")
    assert [bool(result(status=status)) for status in statuses] == [True, True, False, False, False, False]
    assert not harness.check(torch.sin, randn(33), reference=torch.tanh)


def test_the_truth_of_a_pass_does_not_work_out_its_explanations():
    passed = harness.check(torch.tanh, randn(33, dtype=torch.bfloat16))
    assert passed
    assert isinstance(_as_stored(passed)["outputs"], _Later)


def test_a_diff_does_not_take_a_failed_check_for_an_absent_one():
    old, new = Run(results=[result(status="failed", kind="accuracy")]), Run(results=[result()])
    assert "failed -> passed" in str(against(old, new, Options(), None))


Pair = collections.namedtuple("Pair", ["weight", "bias"])


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: torch.Tensor
    eps: float = 0.5


@pytest.mark.parametrize(
    ("pack", "unpack", "name"),
    [
        (lambda w: {"weight": w, "eps": 0.5}, lambda held: held["weight"], "weight"),
        (lambda w: collections.UserDict(weight=w), lambda held: held["weight"], "weight"),
        (lambda w: [[2, w]], lambda held: held[0][1], "0.1"),
        (lambda w: (None, w), lambda held: held[1], "1"),
        (lambda w: Pair(w, None), lambda held: held.weight, "weight"),
        (lambda w: [Layer(w)], lambda held: held[0].weight, "0.weight"),
    ],
)
def test_a_tensor_in_a_container_has_its_gradient_checked(pack, unpack, name):
    x, w = randn(4, 33), randn(33, seed=1)
    held = pack(w)

    def check(factor):
        return harness.check(
            lambda x, held: x * scaled(factor)(unpack(held)), x, held, reference=lambda x, held: x * unpack(held)
        )

    assert check(1).status == "passed"
    assert faults(check(2)) == {(f"grad.held.{name}", "accuracy")}
    assert unpack(held) is w
    assert not w.requires_grad


def test_a_gradient_inside_another_object_is_no_pass():
    class Holder:
        weight = None

    holder = Holder()
    holder.weight = randn(33, seed=1).requires_grad_()
    found = harness.check(lambda x, holder: x * holder.weight, randn(33), holder)
    assert (found.status, "holder.weight" in found.reason) == ("inconclusive", True)
    holder.weight.requires_grad_(False)
    assert harness.check(lambda x, holder: x * holder.weight, randn(33), holder).status == "passed"


def test_an_output_that_only_the_reference_detaches_is_no_pass():
    def check(op, **keys):
        return harness.check(op, randn(33), reference=lambda x: (x.sin(), x.exp().detach()), **keys)

    found = check(lambda x: (x.sin(), scaled(2)(x.exp())))
    assert (found.status, "out.1" in found.reason) == ("inconclusive", True)
    assert check(lambda x: (x.sin(), x.exp()), outputs={"out.1": {"grad": False}}).status == "passed"
    assert check(lambda x: (x.sin(), x.exp().detach())).status == "passed"


def turns_autograd_off(x):
    torch.set_grad_enabled(False)
    return x.tanh()


@pytest.mark.parametrize(
    "op",
    [
        turns_autograd_off,
        lambda x: (x.sin(), turns_autograd_off(x)),
        torch.no_grad()(lambda x: x / x.norm()),
        lambda x: x.detach().tanh(),
    ],
)
def test_a_backward_that_neither_side_has_is_no_pass(op):
    found = run_one(op=op, **SMALL)
    assert (found.status, found.reason.startswith("no gradient through out")) == ("inconclusive", True)
    assert run_one(op=op, backward=False, **SMALL).status == "passed"


def test_a_mask_passes_since_its_gradient_is_truly_zero():
    assert run_one("bf16", op=lambda x: (x > 0.5).to(x.dtype), **SMALL).status == "passed"


def test_a_file_that_turns_autograd_off_has_its_gradients_checked(tmp_path):
    kernel = """
        import torch
        torch.set_grad_enabled(False)
        def right(x): return x * 2
        def wrong(x): return x + x.detach()
    """
    case = "{op: k.py:right, reference: k.py:right, inputs: {x: [33]}, variants: {wrong: {op: k.py:wrong}, right: {}}}"
    wrong, right = harness.run(write(tmp_path, {"k.py": kernel, "c.yaml": f"c: {case}"}), dtype="fp32", **QUICK)
    assert (faults(wrong), right.status) == ({("grad.x", "accuracy")}, "passed")


@pytest.mark.parametrize("reference", [torch.tanh, None])
def test_a_subject_that_compiles_itself_never_falls_back_to_eager(reference):
    def faulty_in_bf16(graph, inputs):
        is_bf16 = any(getattr(value, "dtype", None) == torch.bfloat16 for value in inputs)
        return lambda *args: [out * 1.1 if is_bf16 else out for out in graph(*args)]

    torch.compiler.reset()
    op = torch.compile(lambda x: x.tanh(), backend=faulty_in_bf16, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        found = [harness.check(op, randn(33, dtype=d), reference=reference) for d in (torch.float32, torch.bfloat16)]
        assert torch._dynamo.config.recompile_limit == 1
    torch.compiler.reset()
    assert [one.status for one in found] == ["passed", "failed"]


def test_a_dropout_that_compiles_itself_is_judged_compiled():
    def check(factor):
        def backend(graph, inputs):
            return lambda *args: [out * factor for out in graph(*args)]

        torch.compiler.reset()
        op = torch.compile(lambda x: torch.nn.functional.dropout(x, 0.5), backend=backend)
        return harness.check(op, randn(16, 64), reference=lambda x: torch.nn.functional.dropout(x, 0.5))

    assert [check(1).status, check(1.1).status] == ["passed", "failed"]
    torch.compiler.reset()


def test_a_backward_is_never_served_from_the_cache_of_aot_autograd():
    from torch._functorch._aot_autograd.autograd_cache import should_use_local_autograd_cache

    seen = set()

    def op(x):
        seen.add(should_use_local_autograd_cache())
        return x.tanh()

    assert harness.check(op, randn(33), reference=torch.tanh)
    assert seen == {False}


class Forgetful(torch.optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        for own in self.state.values():
            own["exp_avg"].zero_()


@pytest.mark.parametrize("way", ["args", "partial", "closure"])
def test_a_tensor_lr_is_each_builds_own(way):
    lr = torch.tensor(0.015625)

    def check(kind):
        factory = {"args": kind, "partial": functools.partial(kind, lr=lr), "closure": lambda ps: kind(ps, lr=lr)}[way]
        keys = {"args": {"lr": lr}} if way == "args" else {}
        return harness.check_optimizer(factory, reference="adam", params=[[5]], steps=2, depth="quick", **keys)

    assert ("state.exp_avg", "resume") in faults(check(Forgetful))
    assert check(torch.optim.Adam).status == "passed"
    assert lr == 0.015625


@pytest.mark.parametrize("package", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_each_file_imports_the_helpers_beside_it(tmp_path, inside, package):
    kernel = "def f(x):\n    import helpers\n    return x * helpers.FACTOR"
    kernel = kernel if inside else "import helpers\ndef f(x): return x * helpers.FACTOR"
    variants = "{v1: {op: v1/kernel.py:f}, v2: {op: v2/kernel.py:f}, bare: {op: bare/kernel.py:f}}"
    files = {
        **{f"{folder}kernel.py": kernel for folder in ("", "v1/", "v2/", "bare/")},
        **{f"{folder}helpers.py": f"FACTOR = {factor}" for folder, factor in (("", 2), ("v1/", 2), ("v2/", 3))},
        **({"v2/__init__.py": ""} if package else {}),
        "c.yaml": f"c: {{reference: kernel.py:f, inputs: {{x: [33]}}, variants: {variants}}}",
    }
    found = harness.run(write(tmp_path, files), dtype="fp32", **QUICK)
    assert [one.status for one in found] == ["passed", "failed", "passed"]


@pytest.mark.parametrize("key", ["device:", "dtype: ~", "where: []", "torch: ''", "max_ratio:", "variant: ''"])
def test_a_known_entry_with_an_empty_key_is_refused(tmp_path, key):
    text = f"c:\n  op: torch.abs\n  inputs: {{x: [3]}}\n  known:\n  - reason: why\n    {key}"
    with pytest.raises(harness.CaseError, match=r"c.yaml:6: .*this is empty"):
        harness.run(write(tmp_path, {"c.yaml": text}), **QUICK)
