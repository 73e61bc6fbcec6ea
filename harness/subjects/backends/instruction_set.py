"""torch's CPU kernels for one instruction set. A process picks its set once, so each has a child process of its own."""

import os

import torch

from .. import devices
from .base import Eager

_FEATURES = {"default": (), "avx2": ("avx2", "fma3"), "avx512": ("avx512_vl", "avx512_bw", "avx512_dq", "fma3")}
# Matmuls and convolutions come from oneDNN and MKL, which choose for themselves.
_LIBRARY_LIMITS = {
    "default": {"ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"},
    "avx2": {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"},
}


def _is_supported(name: str) -> bool:
    features = torch.cpu.get_capabilities()
    return all(features.get(feature) for feature in _FEATURES[name])


def choose(name: str) -> None:
    """Call this before the first kernel. torch would also obey a choice that the CPU cannot run, and crash."""
    if _is_supported(name):
        os.environ.update(ATEN_CPU_CAPABILITY=name, **_LIBRARY_LIMITS.get(name, {}))


class InstructionSet(Eager):
    def obstacle(self) -> str | None:
        wanted, actual = self.name.partition(":")[2], devices.cpu_capability().lower()
        if not _is_supported(wanted):
            return f"this CPU has no {wanted}"
        if actual.replace("no avx", "default") != wanted:
            raise RuntimeError(
                f"this process runs torch's {actual} kernels; {self.name} needs a child process, "
                "so name the case's code with strings, as a case file does"
            )
        return None
