"""Plans a call with fewer tokens, in which all results of a sample without rows get bounds."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.choice import choose, labelled_rows, with_each_sequence
from ...inputs.rows import Cut, are_offsets, may_index
from ...inputs.sample import Sample
from ...oracle.plain import TooLarge
from .costs import Costs
from .cutting import Place, candidates, cuttable_shapes, places_of_blocks
from .memory import run_plainly
from .smaller_call import LEAST_ROWS, ROWS_IF_NARROWER, CallPlanner, Selection, TwoCalls, may_point_into, power_below

_MOST_CUTS = 4
# Integers grow along a dimension if its first half reaches no more than this share of their largest.
_OF_FIRST_HALF = 0.75
# A first trial of a cut gets so many tokens, and one part in so many of the limit on memory.
_TOKENS_OF_A_TRIAL, _PARTS_OF_THE_LIMIT = 128, 16


class _Tokens(NamedTuple):
    cut: Cut
    further: Mapping[Place, int]  # other dimensions that go with them, and how many tokens share an entry of each


def with_fewer_tokens(costs: Costs, sample: Sample) -> TwoCalls | None:
    """Along any dimension of the first input that the reference lets be shorter, though its tokens may meet."""

    def fits_and_runs(smaller: Sample) -> bool:
        return costs.fits(smaller) and _has_finite_losses(costs, smaller)

    first = next(iter(sample.tensors.values()))
    for tokens in _ways_to_cut(costs, sample):
        cut = tokens.cut
        sequences = max(math.prod(first.shape[:-1]) // cut.length, 1)
        if_narrower = min(power_below(cut.length), power_below(ROWS_IF_NARROWER // sequences + 2))
        select, gradients = partial(_select, sample, tokens), sample.signature.gradients
        planner = CallPlanner(costs.reference, sample, select, gradients, fits_and_runs, costs.max_memory)
        if (calls := planner.plan(cut.length, max(if_narrower, LEAST_ROWS))) is not None:
            return calls
    return None


def _ways_to_cut(costs: Costs, sample: Sample) -> Iterator[_Tokens]:
    """A bias or a mask may have two dimensions of tokens, and a kernel may count on that.

    Blocks come last, since a dimension may be as long as they are many by chance.
    """
    cuts = _cuts_of_tokens(sample)
    for ways in (_plain_ways(sample, cuts), _ways_with_blocks(sample, cuts)):
        yield from itertools.islice(filter(partial(_lets_cut, costs, sample), ways), _MOST_CUTS)


def _plain_ways(sample: Sample, cuts: list[Cut]) -> Iterator[_Tokens]:
    for cut in cuts:
        if pairs := dict.fromkeys(_second_dimensions(sample, cut), 1):
            yield _Tokens(cut, pairs)
        yield _Tokens(cut, {})


def _ways_with_blocks(sample: Sample, cuts: list[Cut]) -> Iterator[_Tokens]:
    for length, of_length in itertools.groupby(cuts, key=lambda cut: cut.length):
        if blocks := places_of_blocks(sample, length):
            for cut in of_length:
                yield _Tokens(cut, dict.fromkeys(_second_dimensions(sample, cut), 1) | blocks)


def _second_dimensions(sample: Sample, cut: Cut) -> list[Place]:
    """Those that follow a dimension of tokens, and are as long."""
    shapes = cuttable_shapes(sample)
    found = [(name, dim + 1) for name, dim in cut.inputs.items() if shapes[name][dim + 1 : dim + 2] == (cut.length,)]
    first = next(iter(shapes))
    features = (first, len(shapes[first]) - 1)
    return [] if features in found else found


def _cuts_of_tokens(sample: Sample) -> list[Cut]:
    """The longest come first, and of those the one that cuts most inputs. The first input keeps its features."""
    name, first = next(iter(sample.tensors.items()))
    found = []
    for cut in candidates(sample):
        is_of_tokens = name in cut.inputs and cut.inputs[name] < max(first.dim() - 1, 1)
        if is_of_tokens and cut.length > LEAST_ROWS and not _may_point_at_tokens(sample, cut):
            found.append(cut)
    return sorted(found, key=lambda cut: (-cut.length, -len(cut.inputs)))


def _may_point_at_tokens(sample: Sample, tokens: Cut) -> bool:
    """Each token's label or expert is taken to point into a shorter dimension, if one is long enough."""
    lengths = {length for tensor in sample.tensors.values() for length in tensor.shape if length < tokens.length}
    others = {}
    for name, tensor in sample.tensors.items():
        is_label = name in tokens.inputs and may_index(tensor) and bool((tensor < max(lengths, default=0)).all())
        if not is_label and not _is_offsets(tensor, tokens):
            others[name] = tensor
    return may_point_into(replace(sample, tensors=others), LEAST_ROWS, tokens.length)


def _is_offsets(tensor: Tensor, tokens: Cut) -> bool:
    """Into these tokens."""
    return are_offsets(tensor) and len(tensor) < tokens.length and int(tensor[-1]) == tokens.length


def _select(sample: Sample, tokens: _Tokens, count: int) -> Selection:
    """About so many. No sequence becomes empty, since a kernel need not allow for that."""
    cut = tokens.cut
    offsets = [name for name, tensor in sample.tensors.items() if _is_offsets(tensor, cut)]
    has_places = any(_grows_with_position(sample.tensors[name], dim) for name, dim in cut.inputs.items())
    # Tokens that lie far apart would leave little of a mask's window.
    if (has_places or tokens.further) and labelled_rows(cut, sample.tensors) is None:
        kept = torch.arange(count)
    else:
        kept = with_each_sequence(cut, sample.tensors, choose(cut, sample.tensors, count))
    for name in offsets:
        starts = sample.tensors[name].cpu().long()
        kept = torch.cat([kept, starts[starts < cut.length]]).unique()
    further = []
    for place, size in tokens.further.items():
        further.append((place, kept if size == 1 else torch.arange(math.ceil(len(kept) / size))))
    return Selection(cut, kept, offsets, further)


def _grows_with_position(tensor: Tensor, dim: int) -> bool:
    """As the blocks do that sparse attention selects. A late token's would make no sense in an earlier place.

    A lone integer for each token is rather the id of its document, and all documents should be in the call.
    """
    if not may_index(tensor) or not tensor.numel() or math.prod(tensor.shape[dim + 1 :]) < 2:
        return False
    in_first_half = int(tensor.narrow(dim, 0, tensor.shape[dim] // 2).max())
    return 0 < in_first_half <= _OF_FIRST_HALF * int(tensor.max())


def _lets_cut(costs: Costs, sample: Sample, tokens: _Tokens) -> bool:
    """As far as a quick run shows."""
    count = max([_TOKENS_OF_A_TRIAL, *tokens.further.values()])
    selection = _select(sample, tokens, min(count, power_below(tokens.cut.length)))
    fewer = replace(sample, tensors=selection.take(sample.tensors)).forward_only()
    try:
        run_plainly(costs.reference, fewer, costs.max_memory // _PARTS_OF_THE_LIMIT, may_fuse=True)
    except TooLarge:
        return True
    except Exception:
        return False
    return True


def _has_finite_losses(costs: Costs, sample: Sample) -> bool:
    """The tokens may leave a loss nothing to take the mean of."""
    try:
        outputs = run_plainly(costs.reference, sample.forward_only(), costs.max_memory, may_fuse=True).outputs
    except (Exception, TooLarge):
        return False
    return not any(out.dim() == 0 and out.isnan() for out in outputs.values())
