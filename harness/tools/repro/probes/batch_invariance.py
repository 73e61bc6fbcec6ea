"""The `repro.py` of a row whose bits change with its batch."""

from dataclasses import replace

from .base import ProbeScript


def batch_invariance(repro: ProbeScript) -> None:
    setup, sample = repro.script.failure.setup, repro.sample
    dims, output = setup["inputs"], repro.script.failure.output
    repro.sample = replace(sample, layouts={name: kept for name, kept in sample.layouts.items() if name not in dims})
    repro.begin()
    name, dim = next(iter(dims.items()))
    length = sample.tensors[name].shape[dim]
    chosen = f".roll({setup['shift']})[-{setup['length']}:]"
    repro.add(
        f"rows = torch.arange({length}, device=t[{name!r}].device){chosen}",
        f"other = t | {{name: t[name].index_select(dim, rows) for name, dim in {dims}.items()}}",
        f"in_own_batch = call(place(t))[{output!r}].index_select({setup['dim']}, rows)",
        f"in_other_batch = call(place(other))[{output!r}]",
        "torch.testing.assert_close(in_other_batch, in_own_batch, rtol=0, atol=0, equal_nan=True)",
    )
