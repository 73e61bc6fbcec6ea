"""The four tolerance rules in common use, untuned. Each says whether it accepts one output."""

import torch
from torch._dynamo.utils import same

DEFAULTS = {torch.float16: (1e-3, 1e-5), torch.bfloat16: (1.6e-2, 1e-5), torch.float32: (1.3e-6, 1e-5)}


def assert_close_defaults(got, eager, want):
    rtol, atol = DEFAULTS[got.dtype]
    return bool(torch.isclose(got.double(), want.to(got.dtype).double(), rtol, atol, equal_nan=True).all())


def one_percent_of_eager(got, eager, want):
    return bool(torch.isclose(got.double(), eager.double(), 1e-2, 1e-2, equal_nan=True).all())


def twice_eagers_error(got, eager, want):
    def error(values):
        equal = (values == want.to(values.dtype)) & ~values.isfinite() | want.isnan()
        return (values.double() - want).abs().masked_fill(equal, 0).nan_to_num(torch.inf).max()

    return bool(error(got) <= 2 * error(eager))


def dynamo_same(got, eager, want):
    return same(eager, got, want, equal_nan=True, log_error=lambda *args: None)


RULES = {
    "`assert_close` defaults against float64": assert_close_defaults,
    "rtol = atol = 1e-2 against eager": one_percent_of_eager,
    "At most twice eager's error": twice_eagers_error,
    "`torch._dynamo.utils.same` with float64": dynamo_same,
}
