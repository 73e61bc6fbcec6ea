"""torch's switches that trade accuracy for speed.

TF32 has an older set of switches (`allow_tf32`) and a newer one (`fp32_precision`). Reading an older one raises while
the two disagree, and Inductor and many kernels do read them. So both sets are always written, the older one first.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from . import private

_CUDA_PRECISIONS = tuple(f"{op}.fp32_precision" for op in ("cuda.matmul", "cudnn.conv", "cudnn.rnn"))
_CPU_PRECISIONS = tuple(f"mkldnn.{op}.fp32_precision" for op in ("matmul", "conv", "rnn"))
# Parents first, since a precision of "none" is its parent's.
_PRECISIONS = ("fp32_precision", "cudnn.fp32_precision", *_CUDA_PRECISIONS, *_CPU_PRECISIONS)
_REDUCTIONS = tuple(f"cuda.matmul.allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16"))
_ACCUMULATION = "cuda.matmul.allow_fp16_accumulation"
_MATMUL, _CUDNN = "float32_matmul_precision", "cudnn.allow_tf32"
_READERS = {flag: private.flag_reader(flag) for flag in (*_PRECISIONS, _ACCUMULATION, *_REDUCTIONS)}
# No promise admits a 16-bit accumulator.
_STRICT = {
    **dict.fromkeys((*_CUDA_PRECISIONS, *_CPU_PRECISIONS), "ieee"),
    **dict.fromkeys((*_REDUCTIONS, _ACCUMULATION), False),
}


@functools.cache
def _owner(flag: str) -> tuple[Any, str]:
    *path, name = flag.split(".")
    return functools.reduce(getattr, path, torch.backends), name


def _get(flag: str) -> Any:
    return getattr(*_owner(flag))


def _set(flag: str, value: object) -> None:
    if _get(flag) != value:
        setattr(*_owner(flag), value)


def current() -> dict[str, Any]:
    """By their names under `torch.backends`."""
    return {
        flag: _get(flag)
        for flag in (*_CUDA_PRECISIONS, *_CPU_PRECISIONS, *_REDUCTIONS, _ACCUMULATION, "mkldnn.enabled")
    }


def allowed(*, tf32: bool, low: bool) -> dict[str, Any]:
    """The switches that such a promise turns on."""
    return dict.fromkeys(_CUDA_PRECISIONS if tf32 else (), "tf32") | dict.fromkeys(_REDUCTIONS if low else (), True)


@contextmanager
def shortcuts(*, tf32: bool = False, low: bool = False) -> Iterator[None]:
    """Turns off all but the `allowed` shortcuts. Afterwards everything is as before, whatever the subject changed."""
    with _restored():
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_tf32 = tf32
        private.set_cudnn_tf32(tf32)
        for flag, value in (_STRICT | allowed(tf32=tf32, low=low)).items():
            _set(flag, value)
        yield


def _older(read: Callable[[], Any], if_it_raises: Any) -> Any:
    try:
        return read()
    except RuntimeError:
        return if_it_raises


def snapshot() -> dict[str, Any]:
    """Every switch that `restore` sets. It is taken around each run of the user's code, so it has to be quick."""
    state: dict[str, Any] = {flag: read() for flag, read in _READERS.items()}
    # An older switch that raises holds the opposite of the newer ones.
    matmul, conv, rnn = (state[flag] == "tf32" for flag in _CUDA_PRECISIONS)
    cublas = _older(private.cublas_tf32, not matmul)
    state[_MATMUL] = _older(torch.get_float32_matmul_precision, "high" if cublas else "highest")
    state[_CUDNN] = _older(private.cudnn_tf32, not (conv and rnn))
    return state


def restore(state: Mapping[str, Any]) -> None:
    torch.set_float32_matmul_precision(state[_MATMUL])
    private.set_cudnn_tf32(state[_CUDNN])
    for flag in _PRECISIONS:
        # One that was inherited must go on being so.
        if flag in (*_CUDA_PRECISIONS, *_CPU_PRECISIONS):
            _set(flag, "none")
        _set(flag, state[flag])
    for flag in (_ACCUMULATION, *_REDUCTIONS):
        if _READERS[flag]() != state[flag]:
            setattr(*_owner(flag), state[flag])


@contextmanager
def _restored() -> Iterator[None]:
    before = snapshot()
    try:
        yield
    finally:
        restore(before)
