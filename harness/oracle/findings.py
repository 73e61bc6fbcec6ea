"""What a run of the reference showed about the reference itself."""

import inspect
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..numerics.formats import Format
from ..numerics.scaling import Elements
from ..numerics.spacing import ulp
from ..spec.quantisation import Quantisation

_ORACLE = os.path.dirname(__file__) + os.sep
_HARNESS = os.path.dirname(os.path.dirname(__file__))
_CALLERS = tuple(os.path.join(_HARNESS, name, "") for name in ("checks", "subjects", "tools"))
_LEAN_ELEMENTS, _MOST_WAITING = 2**10, 2**6
# A reference with more matmuls than this has them in a loop, and each is too small a part to be tested alone.
MOST_BRANCHES = 16
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Tie(NamedTuple):
    """A selection among exact values, some of which are equal."""

    source: Tensor
    indices: Tensor
    dim: int | None


@dataclass(frozen=True)
class Findings:
    notes: tuple[str, ...] = ()
    narrowings: tuple[str, ...] = ()  # those of the notes that say that it computes in less than float64
    overridden_cast: str = ""  # its first cast to 16 bits, which ran in float64, and where that is
    random_note: str | None = None  # the first that says that it draws random numbers
    has_mask: bool = False  # it was given a mask in place of one that it would draw
    left_torch: bool = False  # it took values out of torch, where they cannot be followed
    reads_values: bool = False  # its code sees the values or the memory of a tensor, even of integers
    calls_casts: bool = False  # though in float64 they may do nothing
    has_custom_backward: bool = False  # which may be a kernel that torch cannot see
    only_moves: bool = True  # it does no arithmetic, so even the sign of a zero is determined
    fewest_roundings: float = math.inf  # the size of its smallest rounded step, which many outputs may share
    fewest_with_backward: float = math.inf  # the same, with the steps of its backward
    is_elementwise: bool = True
    has_decisions: bool = False  # a small error may make one of its steps jump, as in a ReLU's backward or a top-k
    decides_in_forward: bool = False  # and not only in its backward, as a ReLU does
    decides_in_backward: bool = False  # as at a kink, where a kernel may take any subgradient
    has_maximum: bool = False  # or a top-k or a sort, at which more than two values may tie
    doubt: str = ""  # the first step of its forward whose integers or booleans are in doubt, and where that is
    hints: tuple[str, ...] = ()  # why a correct kernel may differ from it
    sorts_equal_integers: bool = False  # and a kernel may order those another way
    has_opaque: bool = False  # one of its ops has no rule and no formula
    has_complex: bool = False
    has_fixed_weights: bool = False  # which a kernel may round, the same way in every sample
    depth: int = 0  # how many steps of its forward mix elements. A matmul or a factorisation counts as several
    matmuls: int = 0  # in its forward, with convolutions
    matmul_places: tuple[str, ...] = ()  # where its code calls the first few, other than those inside an op's formula
    first_matmul_is_of_inputs: bool = False  # so no kernel has an operand to round there
    matmuls_before_activation: int = 0  # those that come before its last step that is not linear
    matmuls_before_maximum: int = 0  # likewise for a maximum, a top-k or a sort
    exponentiates_first_matmul: bool = False  # it takes an exponential after one matmul, and a second may use that
    has_outer_product: bool = False  # as the state of linear attention takes
    reads_state: bool = False  # as linear attention does, though it spells no matmul
    excess_of_chunks: float = 1.0  # if it is a delta rule, a chunked kernel may err so many times as much as its loop
    has_joined: bool = False  # its forward stacks or concatenates values that it has computed
    computes_with_joined: bool = False  # and goes on after that, as a gate does after a recurrence
    kernels: int = 0  # how many of its forward's calls to torch round. Eager torch runs a kernel for each
    has_marker: bool = False  # it says itself where a kernel may round
    marked_eps: float = 0.0  # of the coarsest such format that has 8 bits or fewer
    quantises_to: Format | None = None  # that of its last cast to the elements of a quantised tensor
    selected_dim: int | None = None  # along which dimension it last picked indices
    tie: Tie | None = field(default=None, compare=False)  # if that was one
    selects_without_doubt: bool = False  # among exact values, which may tie in other rows

    @property
    def may_have_ties(self) -> bool:
        """On these values, or on others."""
        return self.has_decisions or self.selected_dim is not None

    @property
    def quantises(self) -> bool:
        """That widens a bound, and its errors may all point one way, as when it saturates."""
        return self.has_marker or self.quantises_to is not None

    @property
    def has_marker_and_kink(self) -> bool:
        """A marked rounding may put a value on the kink, where no emulated kernel takes every subgradient."""
        return self.has_marker and self.decides_in_backward

    @property
    def loops_over_state(self) -> bool:
        """One of outer products, which it reads with sums or with matmuls."""
        return self.reads_state or (self.has_outer_product and self.matmuls > MOST_BRANCHES)

    @property
    def is_attention(self) -> bool:
        return self.matmuls == 2 and self.exponentiates_first_matmul

    @property
    def has_scores_of_inputs(self) -> bool:
        return self.is_attention and self.first_matmul_is_of_inputs

    @property
    def stored_matmuls(self) -> int:
        """The first so many may be kernels of their own, with a result in 16 bits. Attention's scores never are."""
        return 0 if self.is_attention else max(self.matmuls_before_activation, self.matmuls_before_maximum)

    @property
    def may_be_fused_loss(self) -> bool:
        """An activation follows its last matmul. More than two make a block."""
        return 0 < self.matmuls_before_activation == self.matmuls <= 2 and not self.is_attention

    def with_note(self, text: str) -> "Findings":
        return self if text in self.notes else replace(self, notes=(*self.notes, text))


class Observer:
    """Gathers the findings of one run. It hears of every op, so it makes a new record only when something changes."""

    def __init__(self, tested: Format | None = None) -> None:
        """Given the `tested` format, a step counts for fewer roundings if its values all round one way in it."""
        self.findings = Findings()
        self.decisions = 0  # how many steps so far may jump, and so change a result
        self._tested = tested
        self._tiles = 1  # while an op is followed in tiles, a step stands for so many
        self._in_last_matmul = 0  # the elements of its result
        self._has_ranked = False  # by a top-k or a sort, after a matmul
        self._has_rounded = False  # in the current call to torch
        self._waiting: list[Tensor] = []  # some values of each step whose lean is still to be found

    def note(self, text: str) -> None:
        self.findings = self.findings.with_note(text)

    def saw_narrow_cast(self, dtype: torch.dtype) -> None:
        """A cast to float32 is how most references ask for accuracy, and float64 gives them more of it."""
        if dtype.itemsize == 2 and not self.findings.overridden_cast and (line := _calling_line()):
            cast = f"{str(dtype).removeprefix('torch.')}{line}"
            self.findings = replace(self.findings, overridden_cast=cast)

    def saw_narrow_values(self, source: str) -> None:
        how = f"{source} gives float32 values, so the verdict is no more exact than that"
        if (text := f"the reference computes in less than float64: {how}") not in self.findings.notes:
            self.findings = replace(self.findings.with_note(text), narrowings=(*self.findings.narrowings, text))

    def saw_random(self, op_name: str) -> None:
        text = f"the reference draws random numbers in {op_name}, so what follows from them is not judged"
        self.findings = replace(self.findings.with_note(text), random_note=self.findings.random_note or text)

    def saw_mask(self) -> None:
        """Dropout's scale is a weight that torch itself rounds."""
        self.findings = replace(self.findings, has_mask=True, has_fixed_weights=True)

    def saw_equal_integers_sorted(self) -> None:
        self.findings = replace(self.findings, sorts_equal_integers=True)

    def saw_exit(self) -> None:
        self.findings = replace(self.findings, left_torch=True, only_moves=False)

    def saw_values_read(self) -> None:
        self.findings = replace(self.findings, reads_values=True)

    def saw_custom_backward(self) -> None:
        self.findings = replace(self.findings, has_custom_backward=True)

    def saw_cast(self) -> None:
        if not self.findings.calls_casts:
            self.findings = replace(self.findings, calls_casts=True)

    def saw_arithmetic(self) -> None:
        if self.findings.only_moves:
            self.findings = replace(self.findings, only_moves=False)

    def saw_mixing(self) -> None:
        if self.findings.is_elementwise:
            self.findings = replace(self.findings, is_elementwise=False)

    def saw_decision(self, *, is_idle: bool = False, backward: bool = False) -> None:
        self.decisions += not is_idle
        if not (is_idle or backward or self.findings.decides_in_forward):
            self.findings = replace(self.findings, decides_in_forward=True)
        if backward and not (is_idle or self.findings.decides_in_backward):
            self.findings = replace(self.findings, decides_in_backward=True)
        if not self.findings.has_decisions:
            self.findings = replace(self.findings, has_decisions=True)

    def saw_doubt(self, op_name: str) -> None:
        if not self.findings.doubt:
            name = "a cast to an integer" if op_name == "_to_copy" else op_name
            self.findings = replace(self.findings, doubt=f"{name}{_calling_line()}")

    def saw_unsorted(self) -> None:
        self._hint("the reference calls topk with sorted=False{}; if the op returns that order, sort both sides")

    def saw_float64_epsilon(self) -> None:
        self._hint(
            "the reference uses a limit of float64{}, as torch.finfo(x.dtype) gives in its run; "
            "write the number that the kernel uses"
        )

    def _hint(self, text: str) -> None:
        """Its `{}` stands for the calling line."""
        if (text := text.format(_calling_line())) not in self.findings.hints:
            self.findings = replace(self.findings, hints=(*self.findings.hints, text))

    def saw_opaque(self) -> None:
        self.findings = replace(self.findings, has_opaque=True, only_moves=False)

    def saw_complex(self) -> None:
        self.findings = replace(self.findings, has_complex=True)

    def saw_fixed_weights(self) -> None:
        self.findings = replace(self.findings, has_fixed_weights=True)

    def saw_matmul(self, *, is_inner: bool, is_of_inputs: bool, elements: int) -> None:
        self._in_last_matmul = elements * self._tiles
        if is_of_inputs and not self.findings.matmuls:
            self.findings = replace(self.findings, first_matmul_is_of_inputs=True)
        if is_of_inputs and self.findings.matmuls == 1:
            # It takes nothing from the first, as with the logits of a second model in a fused loss.
            self.findings = replace(self.findings, exponentiates_first_matmul=False)
        places = self.findings.matmul_places
        if not is_inner and len(places) <= MOST_BRANCHES:
            places += (_calling_line(),)
        self.findings = replace(self.findings, matmuls=self.findings.matmuls + 1, matmul_places=places)

    def saw_activation(self, *, exponentials: int, is_of_inputs: bool = False) -> None:
        """It has taken so many. A few of a parameter, or of what a router has chosen, do not make it attention."""
        matmuls = self.findings.matmuls
        if matmuls > self.findings.matmuls_before_activation:
            self.findings = replace(self.findings, matmuls_before_activation=matmuls)
        are_few = exponentials * self._tiles < self._in_last_matmul
        if matmuls == 1 and exponentials and not (are_few and (is_of_inputs or self._has_ranked)):
            self.findings = replace(self.findings, exponentiates_first_matmul=True)

    def saw_maximum(self, *, ranks: bool) -> None:
        findings = self.findings
        self._has_ranked |= ranks and findings.matmuls > 0
        if findings.matmuls > findings.matmuls_before_maximum or not findings.has_maximum:
            self.findings = replace(findings, has_maximum=True, matmuls_before_maximum=findings.matmuls)

    def saw_outer_product(self, *, reads_state: bool) -> None:
        if not self.findings.has_outer_product or reads_state != self.findings.reads_state:
            self.findings = replace(self.findings, has_outer_product=True, reads_state=reads_state)

    def saw_overlap(self, excess: float) -> None:
        self.findings = replace(self.findings, excess_of_chunks=excess)

    def saw_join(self) -> None:
        self.findings = replace(self.findings, has_joined=True)

    def saw_call_end(self) -> None:
        if self._has_rounded:
            self.findings = replace(self.findings, kernels=self.findings.kernels + 1)
        self._has_rounded = False

    def saw_marker(self, marked: Format | Quantisation) -> None:
        fmt = marked if isinstance(marked, Format) else Elements.named(marked.elements).fmt
        eps = fmt.eps if fmt.bits <= 8 and not fmt.is_scale else 0.0
        self.findings = replace(self.findings, has_marker=True, marked_eps=max(eps, self.findings.marked_eps))
        if eps:
            self.saw_decision()

    def saw_quantising(self, fmt: Format) -> None:
        self.saw_decision()
        if not fmt.is_scale:
            self.findings = replace(self.findings, quantises_to=fmt)

    def saw_selection(self, dim: int | None, tie: Tie | None, *, is_decision: bool) -> None:
        without_doubt = self.findings.selects_without_doubt or not is_decision
        self.findings = replace(self.findings, selected_dim=dim, tie=tie, selects_without_doubt=without_doubt)

    def saw_depth(self, steps: int) -> None:
        self.findings = replace(self.findings, depth=self.findings.depth + steps)

    def saw_rounding(self, values: Tensor, *, backward: bool) -> None:
        self._has_rounded |= not backward
        if self.findings.has_joined and not self.findings.computes_with_joined and not backward:
            self.findings = replace(self.findings, computes_with_joined=True)
        count: float = values.numel() * self._tiles
        if count < self.findings.fewest_roundings and not backward:
            self.findings = replace(self.findings, fewest_roundings=count)
        # Equal values give equal outputs, which count once. Their gradients differ, and still share the rounding.
        if self._tested is not None:
            self._waiting.append(
                values.reshape(-1)[:: values.numel() // _LEAN_ELEMENTS | 1].to(torch.float32, copy=True)
            )
            if len(self._waiting) >= _MOST_WAITING:
                self.finish()
        self._saw_independent(count)

    def finish(self) -> None:
        """Brings the findings up to date. Many steps' leans are found at once, since that takes a dozen calls."""
        if self._waiting and self._tested is not None:
            self._saw_independent(_independent(pad_sequence(self._waiting, batch_first=True), self._tested))
            self._waiting = []

    def _saw_independent(self, count: float) -> None:
        if count < self.findings.fewest_with_backward:
            self.findings = replace(self.findings, fewest_with_backward=count)

    @contextmanager
    def tile(self, position: int, count: int) -> Iterator[None]:
        """While one of `count` tiles of an op is followed. All take the same steps, so only the last adds depth."""
        depth, outer = self.findings.depth, self._tiles
        self._tiles *= count
        try:
            yield
        finally:
            self._tiles = outer
        if position < count - 1:
            self.findings = replace(self.findings, depth=depth)


def _calling_line() -> str:
    """The innermost line of the reference that is running, if it is Python outside torch."""
    frame = inspect.currentframe()
    while frame is not None and not frame.f_code.co_filename.startswith(_CALLERS):
        file = frame.f_code.co_filename
        if not file.startswith((_ORACLE, _TORCH)):
            return f" in {frame.f_code.co_name}, at {os.path.basename(file)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def _independent(values: Tensor, fmt: Format) -> float:
    """How many independent roundings would lean as far by chance as those of the row that leans most.

    Few, if most of its values are equal or nearly so.
    """
    sizes = values.abs_()
    counts = (sizes >= fmt.tiny) & (sizes <= fmt.max)
    steps = sizes.div_(ulp(sizes, fmt))
    errors = steps.round().sub_(steps).nan_to_num_(0.0).mul_(counts)
    lean = float((errors.sum(1).abs_() / counts.sum(1).clamp_(min=1)).max())
    return (0.5 / lean) ** 2 if lean else math.inf
