"""A copy of a large sample with its long dimensions shortened, on which its reference takes the same steps quickly.

Its values mean nothing. It only shows which dimensions are worth a test on the sample itself.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...inputs.choice import counted, has_ignored_labels
from ...inputs.rows import are_offsets, may_index
from ...inputs.sample import Sample
from .cutting import Place, candidates, cuttable_shapes, places_of_blocks
from .memory import Footprint, try_plainly
from .reference import OpReference

# A shorter length still holds whole blocks.
_SHORT = 256
# If a run still takes more bytes than these, the medium lengths become tiny too.
_QUICK, _TINY = 2**29, 16
_MOST_TRIES_OF_A_LENGTH = 4
_MOST_TIMES = 8


def miniature(reference: OpReference, sample: Sample, max_memory: int) -> Sample:
    """The sample itself if the reference lets no dimension be shortened."""
    footprints: list[Footprint] = []  # of the runs that the reference has allowed

    def runs(smaller: Sample) -> bool:
        if (footprint := try_plainly(reference, smaller.forward_only(), max_memory, may_fuse=True)) is not None:
            footprints.append(footprint)
        return footprint is not None

    long = _places(sample, 2 * _SHORT, math.inf)
    found = _shortest(sample, sample, long, _SHORT, runs)
    if max_memory <= _QUICK:
        return found
    of_found = footprints[-1] if footprints else try_plainly(reference, sample.forward_only(), _QUICK, may_fuse=True)
    if of_found is not None and of_found.least_limit() <= _QUICK:
        return found
    # Several lengths multiply, as in a paged cache. It may have been too large to run at all.
    start = _shortened(sample, sample, long, _SHORT) if found is sample else found
    tiny = _shortest(sample, start, _places(sample, 4 * _TINY, 2 * _SHORT), _TINY, runs)
    return found if tiny is start else tiny


def _places(sample: Sample, least: int, below: float) -> dict[Place, int]:
    """With their lengths."""
    places: dict[Place, int] = {}
    for name, shape in cuttable_shapes(sample).items():
        places |= {(name, dim): length for dim, length in enumerate(shape) if least <= length < below}
    return places


def _shortest(
    original: Sample, sample: Sample, places: dict[Place, int], short: int, runs: Callable[[Sample], bool]
) -> Sample:
    """With as many of these places `short` as the reference lets be."""
    if not places:
        return sample
    if runs(smaller := _shortened(original, sample, places, short)):
        return smaller
    blocks = places_of_blocks(original, max(places.values()))
    if blocks and runs(smaller := _with_fewer_blocks(smaller, blocks, short)):
        return smaller
    for length in sorted(set(places.values()), reverse=True):
        for some in _choices(original, [place for place in places if places[place] == length], length):
            if runs(smaller := _shortened(original, sample, some, short)):
                sample = smaller
                break
    return sample


def _choices(sample: Sample, places: list[Place], length: int) -> Iterator[list[Place]]:
    """All that have this length, and then some of them: the tokens may be as many as the channels by chance."""
    yield places
    cuts = (cut for cut in candidates(sample) if cut.length == length and set(cut.inputs.items()) != set(places))
    for cut in itertools.islice(cuts, _MOST_TRIES_OF_A_LENGTH):
        yield list(cut.inputs.items())


def _shortened(original: Sample, sample: Sample, places: Collection[Place], short: int) -> Sample:
    tensors, new_lengths = dict(sample.tensors), _new_lengths(original, places, short)
    for name, dim in places:
        length = tensors[name].shape[dim]
        new = new_lengths[length]
        tensors[name] = tensors[name].unfold(dim, 1, length // new).squeeze(-1).narrow(dim, 0, new)
    lengths = {length for tensor in original.tensors.values() for length in tensor.shape}
    for name, values in original.tensors.items():
        if not may_index(values) or not values.numel():
            continue
        # The shortest dimension into which they could all point.
        target = min((length for length in lengths if length >= int(values.max())), default=0)
        if (total := _total_of_counts(values)) in new_lengths and values.shape == tensors[name].shape:
            ends = _pointing_into_short(values.cumsum(0), total, new_lengths[total])
            tensors[name] = ends.diff(prepend=ends.new_zeros(1)).to(values.dtype)
        elif target in new_lengths:
            tensors[name] = _pointing_into_short(tensors[name], target, new_lengths[target])
    for name, values in original.tensors.items():
        if counted(values) is not None and values.shape != tensors[name].shape:
            # Or it might keep no token that counts.
            tensors[name] = _all_counted(tensors[name], is_labels=has_ignored_labels(values))
    return replace(sample, tensors={name: tensor.contiguous() for name, tensor in tensors.items()})


def _with_fewer_blocks(sample: Sample, sizes: dict[Place, int], tokens: int) -> Sample:
    """Its masks keep every block, or a token might have none."""
    tensors = dict(sample.tensors)
    for (name, dim), size in sizes.items():
        tensors[name] = torch.ones_like(tensors[name].split(math.ceil(tokens / size), dim)[0])
    return replace(sample, tensors=tensors)


def _new_lengths(original: Sample, places: Collection[Place], short: int) -> dict[int, int]:
    """By the old ones. One that is a few times the tokens, as with a row for each token and expert, stays so."""
    found = {original.tensors[name].shape[dim]: short for name, dim in places}
    for shape in cuttable_shapes(original).values():
        if len(shape) < 2:
            continue
        few, many = sorted(shape[:2])
        if few <= _MOST_TIMES and many in found and few * many in found:
            found[few * many] = few * found[many]
    return found


def _total_of_counts(values: Tensor) -> int:
    """If they may say how many tokens each expert or sequence has, and otherwise 0."""
    if values.dim() != 1 or len(values) < 2 or values.min() < 0 or are_offsets(values):
        return 0
    return int(values.sum())


def _all_counted(tensor: Tensor, *, is_labels: bool) -> Tensor:
    return tensor.clamp(min=0) if is_labels else torch.ones_like(tensor)


def _pointing_into_short(indices: Tensor, length: int, short: int) -> Tensor:
    """Offsets keep their order and their end, and a negative label stays."""
    return indices.where(indices < 0, (indices.long() * short // length).to(indices.dtype))
