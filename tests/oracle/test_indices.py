"""An index is refused for a device exactly where the CPU's own kernel refuses it."""

import pytest
import torch
from torch.nn import functional as F

from harness.oracle import indices, private

X = torch.zeros(3, 5)
USES = {
    "rows": lambda i: X[i],
    "columns": lambda i: X[:, i],
    "after a mask": lambda i: X[..., None][torch.tensor([True, False, False]), i],
    "index_put": lambda i: X.index_put((torch.tensor([0]), i), torch.tensor(1.0)),
    "gather": lambda i: X.gather(-1, i[None]),
    "scatter": lambda i: X.scatter(0, i[None], 1.0),
    "scatter_add": lambda i: X.scatter_add(1, i[None], X),
    "scatter_reduce": lambda i: X.scatter_reduce(1, i[None], X, "amax"),
    "index_select": lambda i: X.index_select(1, i),
    "index_add": lambda i: X.index_add(0, i, X[:1]),
    "index_copy": lambda i: X.index_copy(0, i, X[:1]),
    "index_fill": lambda i: X.index_fill(0, i, 1.0),
    "take": lambda i: X[0].take(i),
    "embedding": lambda i: F.embedding(i, X),
    "embedding_bag": lambda i: F.embedding_bag(i[None], X),
    "cross_entropy": lambda i: F.cross_entropy(X[:1], i, ignore_index=-4),
    "one row": lambda i: F.cross_entropy(X[0], i[0], ignore_index=6),
    "pixels": lambda i: F.nll_loss(X[None, :, :1, None], i[None, None]),
    "margins": lambda i: F.multi_margin_loss(X[:1], i),
}


class Guarded(private.OpMode):
    def __init__(self):
        super().__init__()
        self.refusals = []

    def handle(self, op, args, kwargs):
        if op.name in indices.OPS:
            try:
                indices.require_in_range(op, op.bind(args, kwargs))
                self.refusals.append(False)
            except IndexError:
                self.refusals.append(True)
        return op.run(*args, **kwargs)


@pytest.mark.parametrize("name", USES)
def test_it_refuses_what_the_cpu_refuses(name):
    for index in range(-7, 8):
        guarded, has_raised = Guarded(), False
        try:
            with guarded:
                USES[name](torch.tensor([index]))
        except (IndexError, RuntimeError):
            has_raised = True
        assert guarded.refusals == [has_raised], index
