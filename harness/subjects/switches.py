"""The settings of torch and of the process that any code can change for all other code, as plain data."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from . import flags, private

# Values by name. A snapshot has every name.
State = dict[str, Any]

GRAD_ENABLED = "grad_enabled"
WORKING_DIRECTORY = "working_directory"
# They decide whether a gradient can be judged, and not what it is.
OF_AUTOGRAD = frozenset({GRAD_ENABLED, "inference_mode", "anomaly_detection", "anomaly_check_nan"})


class _Switch(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _change_directory(path: str | None) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.chdir(path or "")


def _set_deterministic(enabled: bool) -> None:
    torch.use_deterministic_algorithms(enabled, warn_only=torch.is_deterministic_algorithms_warn_only_enabled())


def _set_warn_only(warn_only: bool) -> None:
    torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled(), warn_only=warn_only)


def _of_autocast(kind: str) -> dict[str, _Switch]:
    enabled = _Switch(partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind))
    dtype = _Switch(partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind))
    return {f"autocast.{kind}": enabled, f"autocast.{kind}.dtype": dtype}


_SWITCHES = {
    # Before the grad mode, which it sets too.
    "inference_mode": _Switch(torch.is_inference_mode_enabled, private.set_inference_mode),
    GRAD_ENABLED: _Switch(torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly_detection": _Switch(
        torch.is_anomaly_enabled, lambda on: torch.set_anomaly_enabled(on, torch.is_anomaly_check_nan_enabled())
    ),
    "anomaly_check_nan": _Switch(
        torch.is_anomaly_check_nan_enabled, lambda on: torch.set_anomaly_enabled(torch.is_anomaly_enabled(), on)
    ),
    "default_dtype": _Switch(torch.get_default_dtype, torch.set_default_dtype),
    "default_device": _Switch(private.global_default_device, torch.set_default_device),
    "threads": _Switch(torch.get_num_threads, torch.set_num_threads),
    "flush_denormal": _Switch(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "deterministic": _Switch(torch.are_deterministic_algorithms_enabled, _set_deterministic),
    "deterministic_warn_only": _Switch(torch.is_deterministic_algorithms_warn_only_enabled, _set_warn_only),
    WORKING_DIRECTORY: _Switch(_working_directory, _change_directory),
    **{name: switch for kind in ("cpu", "cuda", "xpu", "mps") for name, switch in _of_autocast(kind).items()},
    **{name: _Switch(*pair) for name, pair in private.switches().items()},
}


def snapshot() -> State:
    state = {name: switch.get() for name, switch in _SWITCHES.items()}
    state.update(flags.snapshot())
    return state


def differences(before: State, after: State) -> State:
    return {} if before == after else {name: value for name, value in after.items() if value != before[name]}


def apply(state: Mapping[str, Any]) -> None:
    """It sets only what differs, since some of torch's setters import the compiler or empty a cache."""
    if not state:
        return
    for name, switch in _SWITCHES.items():
        if name in state and switch.get() != state[name]:
            switch.set(state[name])
    now = flags.snapshot()
    wanted = {name: state.get(name, value) for name, value in now.items()}
    if wanted != now:
        flags.restore(wanted)


@contextlib.contextmanager
def restored() -> Iterator[None]:
    before = snapshot()
    try:
        yield
    finally:
        apply(before)
