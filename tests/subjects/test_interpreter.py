"""The mends of Triton's interpreter, each against values that torch or plain Python computes."""

import math

import pytest
import torch
from packaging.version import Version
from support import randn, truncated

import harness

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")
cuda_libdevice = pytest.importorskip("triton.language.extra.cuda.libdevice")
# Names that were taken out of their modules before any launch.
exp, tanh, cuda_tanh = tl.exp, libdevice.tanh, cuda_libdevice.tanh

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
EVERY_16_BITS = torch.arange(-(2**15), 2**15, dtype=torch.int32)


@pytest.fixture(autouse=True)
def interpreted():
    with harness.interpret_triton():
        yield


@triton.jit
def map_kernel(x_ptr, y_ptr, out_ptr, FUNCTION: tl.constexpr, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(out_ptr + lanes, FUNCTION(tl.load(x_ptr + lanes), tl.load(y_ptr + lanes)))


def mapped(function, x, y=None, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    map_kernel[(1,)](x, x if y is None else y, out, function, len(x))
    return out


def assert_same(got, want):
    """The sign of a zero counts too."""
    got, want = got.double(), want.double()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0])


def first(x, y):
    return x


def near_every_tie():
    """Every bf16, so subnormals, the largest value and NaNs too, with the dropped bits at and around each boundary."""
    dropped = torch.tensor([0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    return (EVERY_16_BITS[:, None] << 16 | dropped).flatten().view(FP32)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_fp32_rounds_to_nearest_even(dtype):
    values = near_every_tie()
    assert_same(mapped(first, values, dtype=dtype), values.to(dtype))


@pytest.mark.parametrize(("dtype", "kind"), [(BF16, tl.bfloat16), (FP16, tl.float16)], ids=str)
def test_rounding_toward_zero(dtype, kind):
    values = near_every_tie()
    got = mapped(lambda x, y: x.to(kind, fp_downcast_rounding="rtz"), values, dtype=dtype)
    largest = torch.finfo(dtype).max
    assert_same(got, torch.where(values.isinf(), values, truncated(values.clamp(-largest, largest), dtype)))


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_fp8_rounds_to_nearest_even_and_saturates(dtype):
    values, largest = near_every_tie(), torch.finfo(dtype).max
    assert_same(mapped(first, values, dtype=dtype), values.clamp(-largest, largest).to(dtype))
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_same(mapped(first, every, dtype=FP32), every)


@pytest.mark.parametrize("dtype", [FP32, FP64, FP16], ids=str)
def test_every_bf16_converts(dtype):
    values = EVERY_16_BITS.to(torch.int16).view(BF16)
    assert_same(mapped(first, values, dtype=dtype), values.to(dtype))


def test_integers_and_comparisons_convert_to_bf16_and_back():
    whole = torch.arange(-512, 512, dtype=torch.int32)
    assert_same(mapped(first, whole, dtype=BF16), whole.to(BF16))
    x, y = 50 * randn(256, dtype=BF16), 50 * randn(256, dtype=BF16, seed=1)
    assert torch.equal(mapped(first, x, dtype=torch.int32), x.int())
    assert_same(mapped(lambda x, y: (x < y).to(tl.bfloat16), x, y), x < y)


def test_float64_is_rounded_once():
    just_over_a_tie = torch.tensor([1 + 2.0**-8 + 2.0**-40], dtype=FP64)
    assert mapped(first, just_over_a_tie, dtype=BF16).item() == 1 + 2.0**-7


ARITHMETIC = {
    "add": (lambda x, y: x + y, torch.add),
    "subtract": (lambda x, y: x - y, torch.sub),
    "multiply": (lambda x, y: x * y, torch.mul),
    "divide": (lambda x, y: x / y, torch.div),
    "two_roundings": (lambda x, y: (x + y) * y, lambda x, y: (x + y) * y),
    "constant": (lambda x, y: x * 0.5 + 3.0, lambda x, y: x * 0.5 + 3.0),
    "negate": (lambda x, y: -x + y, lambda x, y: -x + y),
    "maximum": (lambda x, y: tl.maximum(x, y), torch.fmax),
    "minimum": (lambda x, y: tl.minimum(x, y), torch.fmin),
    "select": (lambda x, y: tl.where(x >= y, x, 2 * y), lambda x, y: torch.where(x >= y, x, 2 * y)),
    "clamp": (lambda x, y: tl.clamp(y, -0.5, 0.25), lambda x, y: y.clamp(-0.5, 0.25)),
    "fma": (lambda x, y: tl.fma(x, y, y), lambda x, y: (x.double() * y.double() + y.double()).to(x.dtype)),
}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("function", "right"), ARITHMETIC.values(), ids=ARITHMETIC)
def test_16_bit_arithmetic(function, right, dtype):
    x, y = randn(1024, dtype=dtype), randn(1024, dtype=dtype, seed=1)
    x[:3] = torch.tensor([math.nan, math.inf, torch.finfo(dtype).tiny / 4])
    assert_same(mapped(function, x, y), right(x, y))


@triton.jit
def fold_kernel(x_ptr, out_ptr, FOLD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    lanes = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out_ptr + lanes, FOLD(tl.load(x_ptr + lanes)))


def folded(fold, x):
    """The result is broadcast to the shape of `x`."""
    out = torch.empty_like(x)
    fold_kernel[(1,)](x, out, fold, *x.shape)
    return out


@triton.jit
def later_unless_zero(earlier, later):
    return tl.where(later != 0, later, earlier)


@triton.jit
def larger_by_branch(a, b):
    if a > b:
        b = a
    return b


FOLDS = {
    "sum": (lambda x: tl.sum(x, 1, keep_dims=True), lambda x: x.sum(1, keepdim=True)),
    "sum_of_columns": (lambda x: x.sum(0)[None, :], lambda x: x.sum(0, keepdim=True)),
    "sum_of_all": (lambda x: tl.sum(x), torch.sum),
    "max": (lambda x: tl.max(x, -1)[:, None], lambda x: x.amax(1, keepdim=True)),
    "min": (lambda x: x.min(0)[None, :], lambda x: x.amin(0, keepdim=True)),
    "argmax": (lambda x: tl.argmax(x, 1)[:, None], lambda x: x.argmax(1, keepdim=True)),
    "argmin": (lambda x: tl.argmin(x, 1)[:, None], lambda x: x.argmin(1, keepdim=True)),
    "cumsum": (lambda x: tl.cumsum(x, 1), lambda x: x.cumsum(1)),
    "reverse_cumsum": (lambda x: x.cumsum(0, reverse=True), lambda x: x.flip(0).cumsum(0).flip(0)),
    "in_order": (
        lambda x: tl.associative_scan(x, 1, later_unless_zero),
        lambda x: x.gather(1, ((x != 0) * torch.arange(x.shape[1])).cummax(1).values),
    ),
    "branching": (lambda x: x.reduce(1, larger_by_branch)[:, None], lambda x: x.amax(1, keepdim=True)),
    "branching_scan": (lambda x: tl.associative_scan(x, 1, larger_by_branch), lambda x: x.cummax(1).values),
    "sort": (lambda x: tl.sort(x), lambda x: x.sort(1).values),
}


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(("fold", "right"), FOLDS.values(), ids=FOLDS)
def test_reductions_and_scans_of_whole_numbers(fold, right, dtype):
    x = (2 * randn(4, 16)).round().to(dtype)
    assert torch.equal(folded(fold, x), right(x).to(dtype).expand_as(x))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_16_bit_sum_rounds_at_each_step(dtype):
    x = want = randn(64, 32, dtype=dtype)
    while want.shape[1] > 1:
        want = want[:, 0::2] + want[:, 1::2]
    assert not torch.equal(want, x.sum(1, keepdim=True))
    assert torch.equal(folded(FOLDS["sum"][0], x)[:, :1], want)


def test_a_maximum_passes_over_nan():
    x = torch.tensor([[1.0, math.nan], [math.nan, math.nan]])
    assert_same(folded(FOLDS["max"][0], x)[:, 0], torch.tensor([1.0, math.nan]))


@triton.jit
def dot_kernel(a_ptr, b_ptr, out_ptr, PRECISION: tl.constexpr):
    lanes = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out_ptr + lanes, tl.dot(tl.load(a_ptr + lanes), tl.load(b_ptr + lanes), input_precision=PRECISION))


def dot(a, b, precision=None):
    out = torch.empty(32, 32)
    dot_kernel[(1,)](a, b, out, precision)
    return out


@pytest.mark.parametrize("precision", [None, "tf32"])
def test_tf32_drops_13_bits_of_each_operand(precision):
    a, b = randn(32, 32), randn(32, 32, seed=1)
    cut_a, cut_b = ((x.view(torch.int32) & ~0x1FFF).view(FP32) for x in (a, b))
    assert torch.equal(dot(a, torch.eye(32), precision), cut_a)
    torch.testing.assert_close(dot(a, b, precision).double(), cut_a.double() @ cut_b.double(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("ieee", 0, 1e-5), ("tf32x3", 0, 1e-5), ("bf16x6", 0, 1e-5), ("bf16x3", 2e-5, 3e-4), ("tf32", 3e-3, 3e-2)],
)
def test_each_input_precision_has_its_error(precision, least, most):
    a, b = randn(32, 32), randn(32, 32, seed=1)
    assert least < (dot(a, b, precision) - a.double() @ b.double()).abs().max() < most


@pytest.mark.parametrize("dtype", [BF16, FP16, *FP8], ids=str)
def test_narrow_operands_are_summed_in_fp32(dtype):
    a, b = randn(32, 32).to(dtype), randn(32, 32, seed=1).to(dtype)
    torch.testing.assert_close(dot(a, b).double(), a.double() @ b.double(), rtol=0, atol=1e-5)


@triton.jit
def masked_kernel(x_ptr, out_ptr, OTHER: tl.constexpr):
    lanes = tl.arange(0, 8)
    tl.store(out_ptr + lanes, tl.load(x_ptr + lanes, lanes < 5, OTHER))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, torch.int32], ids=str)
def test_only_lanes_without_other_hold_junk(dtype):
    x, junk, zeros = torch.arange(5).to(dtype), torch.empty(8, dtype=dtype), torch.empty(8, dtype=dtype)
    masked_kernel[(1,)](x, junk, None)
    masked_kernel[(1,)](x, zeros, 0)
    assert zeros.tolist() == [0, 1, 2, 3, 4, 0, 0, 0]
    assert junk.tolist() == [0, 1, 2, 3, 4, *([-11, 23, -11] if dtype.is_floating_point else [1, 1, 1])]


IN_MATH = (
    "tanh sinh cosh sin cos tan asin acos atan asinh atanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt erf erfc "
    "lgamma floor ceil trunc isnan isinf"
)
IN_PYTHON = {
    **{name: getattr(math, name) for name in IN_MATH.split()},
    "fast_expf": math.exp,
    "fast_logf": math.log,
    "rsqrt": lambda x: x**-0.5,
    "rcp_rn": lambda x: 1 / x,
    "normcdf": lambda x: (1 + math.erf(x / math.sqrt(2))) / 2,
    "rint": round,
    "llrint": round,
    "round": lambda x: math.floor(x + 0.5),
}
OF_TWO = {
    **{name: getattr(math, name) for name in ("pow", "atan2", "hypot", "fmod", "copysign")},
    **dict.fromkeys(("div_rn", "fast_dividef"), lambda x, y: x / y),
    "add_rn": lambda x, y: x + y,
    "mul_rn": lambda x, y: x * y,
}


@pytest.mark.parametrize("name", [*IN_PYTHON, *OF_TWO])
def test_libdevice(name):
    function = getattr(libdevice, name)

    @triton.jit
    def of_one(x, y):
        return function(x)

    @triton.jit
    def of_two(x, y):
        return function(x, y)

    x, y = torch.linspace(1 / 32, 0.5, 16) + torch.arange(16) % 2 * 0.4, torch.linspace(-2, 3, 17)[1:].clone()
    x[0] = 0.5
    pairs = zip(x.tolist(), y.tolist(), strict=True)
    want = [OF_TWO[name](a, b) if name in OF_TWO else IN_PYTHON[name](a) for a, b in pairs]
    assert torch.equal(mapped(of_two if name in OF_TWO else of_one, x, y), torch.tensor(want, dtype=FP64).float())


@triton.jit
def by_imported_names(x, y):
    return tanh(x) + cuda_tanh(y) + exp(x)


@pytest.mark.parametrize("dtype", [FP32, FP64], ids=str)
def test_functions_that_were_imported_by_name(dtype):
    x, y = randn(16, dtype=dtype), randn(16, dtype=dtype, seed=1)
    torch.testing.assert_close(mapped(by_imported_names, x, y), x.tanh() + y.tanh() + x.exp())


def test_libdevice_refuses_16_bits_as_the_compiler_does():
    with pytest.raises(KeyError, match=r"bf(loat)?16"):
        mapped(by_imported_names, randn(16, dtype=BF16))


@triton.jit
def scalars_kernel(x_ptr, out_ptr, plain, wide: tl.float64, count: tl.int64, pair):
    tl.store(out_ptr, tl.load(x_ptr) * plain)
    tl.store(out_ptr + 1, plain.to(tl.float64))
    tl.store(out_ptr + 2, wide)
    tl.store(out_ptr + 3, count * count)
    tl.store(out_ptr + 4, pair[0].to(tl.float64) + pair[1])


def test_a_float_argument_is_fp32_unless_it_is_annotated():
    out, tenth = torch.empty(5, dtype=FP64), torch.tensor(0.1)
    scalars_kernel[(1,)](torch.tensor([3.0], dtype=BF16), out, 0.1, 0.1, 2**20, (0.1, 2))
    assert out.tolist() == [(3 * tenth).item(), tenth.item(), 0.1, 2**40, tenth.item() + 2]


@triton.jit
def python_kernel(x_ptr, out_ptr, count):
    lanes = tl.arange(0, 8)
    x = tl.load(x_ptr + lanes)
    tl.store(out_ptr + lanes, x > 1 and x < 5)
    tl.store(out_ptr + 8 + lanes, x < 1 or not x < 6)
    tl.store(out_ptr + 16 + lanes, min(max(x, 2), 5))
    tl.store(out_ptr + 24 + lanes, 2 < x <= 4)
    for index in range(count, 0, -1):
        # On a GPU the division of integers truncates.
        tl.store(out_ptr + 32 + index.to(tl.int64) - 1, -index // 2)


def test_pythons_own_words_mean_what_they_do_to_the_compiler():
    out = torch.empty(5, 8, dtype=torch.int32)
    python_kernel[(1,)](torch.arange(8, dtype=torch.int32), out, 8)
    assert out.tolist() == [
        [0, 0, 1, 1, 1, 0, 0, 0],
        [1, 0, 0, 0, 0, 0, 1, 1],
        [2, 2, 2, 3, 4, 5, 5, 5],
        [0, 0, 0, 1, 1, 0, 0, 0],
        [math.trunc(-index / 2) for index in range(1, 9)],
    ]


@triton.jit
def atomic_kernel(x_ptr, sums_ptr):
    lanes = tl.arange(0, 8)
    tl.atomic_add(sums_ptr + lanes % 2, tl.load(x_ptr + tl.program_id(0) * 8 + lanes), lanes < 6)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_atomic_sums_round_at_each_step(dtype):
    x, got, want = randn(5, 4, 2, dtype=dtype), torch.zeros(2, dtype=dtype), torch.zeros(2, dtype=dtype)
    atomic_kernel[(5,)](x, got)
    for pair in x[:, :3].reshape(-1, 2):
        want += pair
    assert torch.equal(got, want)


@triton.jit
def descriptor_kernel(source, out_ptr):
    target = tl.make_tensor_descriptor(out_ptr, [6, 8], [8, 1], [8, 8])
    target.store([0, 0], source.load([0, 0]) * 3)


def test_tensor_descriptors():
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, out = randn(6, 8, dtype=BF16), torch.empty(6, 8, dtype=BF16)
    descriptor_kernel[(1,)](TensorDescriptor.from_tensor(x, [8, 8]), out)
    assert torch.equal(out, x * 3)


@triton.jit
def block_pointer_kernel(x_ptr, out_ptr, PADDING: tl.constexpr):
    block = tl.make_block_ptr(x_ptr, (5,), (1,), (0,), (8,), (0,))
    tl.store(out_ptr + tl.arange(0, 8), tl.load(block, boundary_check=(0,), padding_option=PADDING))


@pytest.mark.skipif(Version(triton.__version__).release >= (3, 9), reason="this Triton has no block pointers")
@pytest.mark.parametrize(("padding", "rest"), [("", [-11, 23, -11]), ("zero", [0, 0, 0])])
def test_block_pointers(padding, rest):
    out = torch.empty(8, dtype=BF16)
    block_pointer_kernel[(1,)](torch.arange(5).to(BF16), out, padding)
    assert out.tolist() == [0, 1, 2, 3, 4, *rest]


@triton.jit
def random_kernel(out_ptr, seed):
    lanes = tl.arange(0, 4096)
    tl.store(out_ptr + lanes, tl.rand(seed, lanes))


def test_random_numbers_are_uniform():
    out = torch.empty(4096)
    random_kernel[(1,)](out, 7)
    assert (out.sort().values - torch.linspace(0, 1, 4096)).abs().max() < 0.03
