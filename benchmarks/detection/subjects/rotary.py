"""Rotary embedding of x [S, 8] at positions 0..S-1. Column i pairs with column i + 4."""

import math

import torch
from layer_tools import as_if_contiguous, kernel, rounded


def _positions(x, dtype=torch.float32):
    """The positions, as a column."""
    return torch.arange(len(x), dtype=dtype, device=x.device)[:, None]


def _frequencies(x, base, dtype=torch.float32):
    """Each pair's angle per position."""
    return base ** (-torch.arange(0, x.shape[1], 2, dtype=dtype, device=x.device) / x.shape[1])


def _phases(x, base, dtype=torch.float32):
    """The angles [S, 4]."""
    return _positions(x, dtype) * _frequencies(x, base, dtype)


def _rotate(x, cos, sin):
    """Rotate each pair."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _apply(x, phases):
    """Rotate in fp32, and round once."""
    return _rotate(x.float(), phases.cos().float(), phases.sin().float()).to(x.dtype)


def reference(x, base):
    """The plain formula."""
    phases = _phases(x, base, x.dtype)
    return _rotate(x, phases.cos(), phases.sin())


def ok_fp32_phases(x, base):
    """Phases, sines and cosines are computed on the fly in fp32."""
    return _apply(x, _phases(x, base))


def ok_complex(x, base):
    """A complex64 multiplication by unit numbers made from fp32 phases."""
    phases = _phases(x, base)
    z = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones_like(phases), phases)
    return torch.cat([z.real, z.imag], -1).to(x.dtype)


def ok_table_inverse_backward(x, base):
    """fp32 tables that were built in float64; the hand-written backward is the inverse rotation."""
    phases = _phases(x, base, torch.float64)
    return kernel(lambda x: _apply(x, phases), lambda g, out, x: _apply(g, -phases), x)


def ok_low_tables(x, base):
    """Accurate sine and cosine tables are stored in the input's dtype, and the products are in it too."""
    phases = _phases(x, base, torch.float64)
    return _rotate(x, phases.cos().to(x.dtype), phases.sin().to(x.dtype))


def bad_positions_16bit(x, base):
    """The positions are held in the input's dtype: exact only to 256 in bf16 and 2048 in fp16."""
    return _apply(x, rounded(_positions(x), x.dtype) * _frequencies(x, base))


def bad_frequencies_16bit(x, base):
    """The frequency buffer was cast to the input's dtype with the rest of the model."""
    return _apply(x, _positions(x) * rounded(_frequencies(x, base), x.dtype))


def bad_short_two_pi(x, base):
    """The phases are reduced modulo 6.283."""
    return _apply(x, torch.remainder(_phases(x, base), round(2 * math.pi, 3)))


def bad_table_end(x, base):
    """The table holds 4096 positions, and later ones reuse its last row."""
    return _apply(x, _positions(x).clamp_max(4095) * _frequencies(x, base))


def bad_strides(x, base):
    """x is read as if it were contiguous."""
    return _apply(as_if_contiguous(x), _phases(x, base))


def bad_backward_sign(x, base):
    """The backward reuses the forward's rotation without negating the sine."""
    phases = _phases(x, base)
    return kernel(lambda x: _apply(x, phases), lambda g, out, x: _apply(g, phases), x)
