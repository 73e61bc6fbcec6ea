"""The words that case files and options may use, and their other spellings."""

import functools
import importlib.metadata
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from ..errors import show, unknown

FP8_DTYPES = {
    **{name: f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")},
    "e8m0": "float8_e8m0fnu",
}
DTYPES = {**FP8_DTYPES, "fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
DEFAULT_DTYPES = ("fp16", "bf16", "fp32")
INTEGER_DTYPES = ("uint8", "int8", "int16", "int32", "int64")
DISCRETE_DTYPES = ("bool", *INTEGER_DTYPES)
COMPLEX = "complex64"
# Two of their elements share a byte.
PACKED_DTYPES = ("e2m1", "int4", "uint4")
FP4_DTYPES = {"e2m1": "float4_e2m1fn_x2"}
FLOAT_SPELLINGS = {
    **{name: name for name in DTYPES},
    **{long: name for name, long in DTYPES.items()},
    "half": "fp16",
    "float": "fp32",
    "double": "fp64",
    "f16": "fp16",
    "f32": "fp32",
    "f64": "fp64",
    **dict.fromkeys(("e4m3", "fp8_e4m3", "fp8_e4m3fn"), "e4m3fn"),
    **{f"fp8_{name}": name for name in ("e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0")},
    "e8m0fnu": "e8m0",
}
TESTED_SPELLINGS = {**FLOAT_SPELLINGS, **{name: name for name in INTEGER_DTYPES}, "long": "int64", "int": "int32"}
ANY_SPELLINGS = {
    **TESTED_SPELLINGS,
    **{name: name for name in ("bool", COMPLEX, *PACKED_DTYPES, "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4")},
    **dict.fromkeys(("fp4", "e2m1fn", "fp4_e2m1", "float4_e2m1fn", "float4_e2m1fn_x2"), "e2m1"),
    "mxfp8_e4m3": "mxfp8",
}

DEFAULT_DEVICES = ("cpu", "cuda")
_DEVICE_TYPES = ("cpu", "cuda", "lazy", "mps", "xpu", "xla", "hpu", "mtia", "maia", "ipu", "vulkan")
_PLUGIN_DEVICE_TYPES = ("privateuseone", "npu", "mlu", "musa", "gcu", "sdaa", "neuron", "tpu", "openreg")


@dataclass(frozen=True)
class BackendTraits:
    """What planning needs to know about a way to run a subject. The defaults are those of another package's."""

    code: str = ""  # its class, under `subjects/backends`
    framework: bool = False  # its subjects are not torch code
    cpu_only: bool = False
    optimizers: bool = False
    gradients: bool = True
    strides: bool = True
    instruction_set: str | None = None
    mixes_precision: bool = False  # it gets fp32 inputs, and rounds to the tested dtype between ops


BACKENDS = {
    "eager": BackendTraits("base:Eager", optimizers=True),
    "compile": BackendTraits("compiled:Compiled", optimizers=True),
    "autocast": BackendTraits("autocast:Autocast", mixes_precision=True),
    **{
        f"cpu:{name}": BackendTraits(
            "instruction_set:InstructionSet", cpu_only=True, optimizers=True, instruction_set=name
        )
        for name in ("default", "avx2", "avx512")
    },
    "numpy": BackendTraits("numpy_arrays:NumPy", framework=True, cpu_only=True, gradients=False),
    "jax": BackendTraits("jax_arrays:Jax", framework=True, strides=False),
    "paddle": BackendTraits("paddle_arrays:Paddle", framework=True),
}
BACKEND_ENTRY_POINTS = "precision_harness.backends"
CPU_CAPABILITIES = ("default", "no avx", "avx2", "avx512", "vsx", "z vector", "sve128", "sve256")
DEPTHS = ("quick", "standard", "full")
PROMISES = ("fp32", "tf32", "low")
KNOWN_KINDS = (
    *("accuracy", "nonfinite", "bias", "shape", "dtype", "mutation", "overwrite", "resume", "example"),
    "batch",
    "mask",
    *("state", "alias", "partial_gradient"),
    "exception",
)


class Comparison(StrEnum):
    PRECISION = "precision"  # against the float64 reference
    DEVICE = "device"  # against the same subject on the CPU


def reaches(depth: str, least: str) -> bool:
    """Whether `depth` is `least` or a deeper one."""
    return DEPTHS.index(depth) >= DEPTHS.index(least)


def one_of(what: str, word: object, options: Iterable[str]) -> str:
    """`word` in lower case, or a ValueError that suggests the nearest option."""
    choices = list(options)
    if not isinstance(word, str) or word.lower() not in choices:
        raise ValueError(unknown(what, word, choices))
    return word.lower()


@functools.cache
def plugin_backends() -> dict[str, importlib.metadata.EntryPoint]:
    """Nothing is imported. A name that could not be a part of a check's id is left out."""
    found = importlib.metadata.entry_points(group=BACKEND_ENTRY_POINTS)
    return {entry.name.lower(): entry for entry in found if re.fullmatch(r"[\w.-]+(:[\w.-]+)?", entry.name)}


def backend(word: object) -> str:
    is_built_in = isinstance(word, str) and word.lower() in BACKENDS
    return one_of("backend", word, BACKENDS if is_built_in else {**BACKENDS, **plugin_backends()})


def traits(backend: str) -> BackendTraits:
    return BACKENDS.get(backend, BackendTraits())


def _bare(word: object) -> str:
    return str(word).strip().lower().removeprefix("torch.")


def float_dtype(word: object) -> str:
    """The short name of a float dtype, from any usual spelling or from the torch dtype itself."""
    if _bare(word) in ("fp8", "float8"):
        raise ValueError(f"say which format {show(word)} is: e4m3fn or e5m2")
    return FLOAT_SPELLINGS[one_of("dtype", _bare(word), FLOAT_SPELLINGS)]


def tested_dtype(word: object) -> str:
    """Like `float_dtype`, with integers too."""
    if _bare(word) in ("fp8", "float8"):
        return float_dtype(word)
    if _bare(word) in ANY_SPELLINGS.keys() - TESTED_SPELLINGS.keys():
        raise ValueError(f"a whole check cannot run in {show(word)}; give it as the dtype of an input or an output")
    return TESTED_SPELLINGS[one_of("dtype", _bare(word), TESTED_SPELLINGS)]


def is_for_parameters(dtype: str) -> bool:
    """Whether an optimizer can be checked in it."""
    return dtype not in FP8_DTYPES and dtype not in INTEGER_DTYPES


def any_dtype(word: object) -> str:
    """Like `tested_dtype`, with `bool`, `complex64`, the 4-bit formats and the block formats too."""
    if _bare(word) in ("fp8", "float8"):
        return float_dtype(word)
    return ANY_SPELLINGS[one_of("dtype", _bare(word), ANY_SPELLINGS)]


def device(word: object) -> str:
    """A torch device string such as `cuda:1`."""
    kind, colon, index = str(word).strip().lower().partition(":")
    if kind == "gpu":
        raise ValueError("unknown device 'gpu'; did you mean 'cuda'?")
    if f"{kind}:{index}" in BACKENDS:
        raise ValueError(f"{kind}:{index} is a backend, and its device is cpu")
    if kind not in _PLUGIN_DEVICE_TYPES:
        one_of("device", kind, _DEVICE_TYPES)
    if colon and not re.fullmatch(r"[0-9]{1,3}", index):
        raise ValueError(f"the index in {show(word)} must be a number, as in 'cuda:0'")
    return f"{kind}:{int(index)}" if colon and kind != "cpu" else kind


def device_type(name: str) -> str:
    return name.partition(":")[0]


def distinct_devices(names: Iterable[str]) -> tuple[str, ...]:
    """The devices without repeats. Two of one type are refused, since a check's id has no device index."""
    devices = tuple(dict.fromkeys(names))
    if len({device_type(name) for name in devices}) < len(devices):
        raise ValueError(f"give one device of each type, not {', '.join(devices)}")
    return devices


def split_instruction_sets(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The devices among what `--device` was given, and the backends such as `cpu:avx2`, which are spelled like one."""
    sets = [word for word in words if traits(word).instruction_set]
    return [word for word in words if word not in sets], sets
