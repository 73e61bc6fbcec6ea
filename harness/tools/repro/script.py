"""The parts that every `repro.py` has. It needs only torch and the user's code, or for Triton the harness too."""

import keyword
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checks.result.groups import folded
from ...numerics.formats import has_fractions, torch_dtype
from ...plan.check import CaseCheck, OutputKey, output_key
from ...results import failures
from ...results.records import Failure
from ...results.result import Result
from ...spec.case import folder
from ...spec.layouts import Layout
from ...spec.resolve import ALIASES
from ...spec.sources import split_target
from ...spec.vocabulary import device_type
from ...subjects.guards import GuardedCopy
from ...subjects.interpreter.record import PRETENDED

# Up to this many values are written into the script, which then stands alone.
_MOST_LITERALS = 256
_LOADER = f'''\
raw = (Path(__file__).parent / "{failures.TENSORS}").read_bytes()
start = 8 + int.from_bytes(raw[:8], "little")
header = json.loads(raw[8:start])


def load(name, dtype):
    first, last = header[name]["data_offsets"]
    data = torch.frombuffer(bytearray(raw[start + first : start + last] + b" " * 8), dtype=torch.uint8)
    return data[:-8].view(dtype).view(header[name]["shape"])

'''


class Script:
    def __init__(self, check: CaseCheck, result: Result, failure: Failure, target: Path, threads: int) -> None:
        self.check, self.result, self.failure = check, result, failure
        self._target, self._threads = target, threads
        # The user's folders. They come before an installed package such as `kernels`; the current folder does not.
        self._first: dict[str, None] = {}
        self.imports: set[str] = set()
        self.lines: list[str] = []
        self.seed: int | None = None  # of the global generators before the call, for an op that draws masks

    @property
    def judges_all_elements(self) -> bool:
        """Whether the failure is a mean, or is one that will hit other elements the next time."""
        failure = self.failure
        if self.check.output(output_key(failure.output or "")).quantisation:
            return False
        is_random = self.check.stochastic and self.check.tolerance(output_key(failure.output or "")).derived
        return failure.kind == "bias" or bool(failure.pooled) or (is_random and failure.kind == "accuracy")

    @property
    def _is_one_value(self) -> bool:
        """Whether the failure is that one value is wrong, whatever its sentence says of the cause."""
        return self.failure.kind in ("accuracy", "nonfinite") and self.failure.allowed is not None

    def dtype_of(self, output: OutputKey) -> torch.dtype:
        found = next((summary.dtype for summary in self.result.outputs if summary.name == str(folded(output))), "")
        return torch_dtype(found or self.check.output(output).dtype or self.check.dtype)

    def name(self, target: Any) -> str:
        """An expression for the code that the case names."""
        file, attribute = split_target(target)
        home = folder(self.check.case)
        if file is not None:
            self._first[os.path.relpath((home / file).parent, self._target)] = None
            module = Path(file).stem
        else:
            module, _, attribute = target.partition(":" if ":" in target else ".")
            module = ALIASES.get(module, module)
            if module.partition(".")[0] == "torch":
                return _attribute_of(module, attribute)
        self._first[os.path.relpath(home, self._target)] = None
        if file is None and ":" not in target:
            self.imports.add("import pkgutil")
            return f"pkgutil.resolve_name({target!r})"
        self.imports.add("import importlib")
        return _attribute_of(f"importlib.import_module({module!r})", attribute)

    def define(self, tensors: Mapping[str, Tensor]) -> None:
        """Makes the dictionary `t`."""
        is_small = sum(tensor.numel() for tensor in tensors.values()) <= _MOST_LITERALS
        if not is_small:
            self.imports.add("import json")
            self.lines.append(_LOADER)
        self.lines.append("t = {")
        for name, tensor in tensors.items():
            values = f"load({name!r}, {tensor.dtype})"
            if not tensor.numel():
                values = f"torch.empty({list(tensor.shape)}, dtype={tensor.dtype})"
            elif is_small:
                values = f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})"
            self.lines.append(f"    {name!r}: {values},")
        self.lines.append("}")
        if self.check.device != "cpu":
            self.lines.append(f"t = {{name: values.to({self.check.device!r}) for name, values in t.items()}}")

    def seeding(self, seed: int) -> str:
        self.imports |= {"import random", "import numpy"}
        comment = "# The values below hold for the masks of this seed, which a kernel's own generator does not follow."
        return f"{comment}\nfor seed in (torch.manual_seed, numpy.random.seed, random.seed):\n    seed({seed})"

    def laid_out(self, expression: str, values: Tensor, layout: Layout | None, *, guarded: bool = False) -> str:
        """An expression for a copy with the layout's strides. A guarded one lies inside `memory`."""
        if (layout is None and not guarded) or device_type(self.check.device) == "lazy":
            return expression
        like = GuardedCopy(values, layout, "cpu").tensor
        if 0 in like.stride() and layout is not None:
            return f"{expression}[{', '.join(f':{size}' for size in layout.buffer)}].clone().expand({list(like.shape)})"
        memory = f"{expression}.new_full([{like.untyped_storage().nbytes() // like.itemsize}], {_filler(values)})"
        view = f"as_strided({list(like.shape)}, {list(like.stride())}, {like.storage_offset()})"
        return f"{f'(memory := {memory})' if guarded else memory}.{view}.copy_({expression}).detach()"

    def assert_right(self, got: str, values: Tensor | None = None) -> None:
        """Ends the script with the test of the failure. `values` are those that went into `got`, for an input."""
        failure, add = self.failure, self.lines.append
        wanted = failure.detail.rpartition(", not ")[2]
        if failure.kind == "overwrite" and values is not None:
            add(f"{got}.detach().fill_({_filler(values)})")
            add(f'assert (memory == {_filler(values)}).all(), "memory outside the view was overwritten"')
        elif failure.kind == "mutation" and values is not None:
            add(f'assert torch.equal({got}, before), "it was overwritten"')
        elif failure.index is not None and failure.want is not None and (not failure.detail or self._is_one_value):
            if self.dtype_of(output_key(failure.output or "")).is_complex:
                got = f"torch.view_as_real({got}.resolve_conj())"
            add(
                f"got, want, allowed = {got}[{tuple(failure.index)}].item(), {failure.want!r}, {failure.allowed or 0!r}"
            )
            is_right = "got != got" if failure.want != failure.want else "got == want or abs(got - want) <= allowed"
            add(f'assert {is_right}, f"got {{got}}, want {{want}} +- {{allowed}}"')
        elif failure.kind == "shape" and " has shape " in failure.detail:
            add(f"assert list({got}.shape) == {wanted}, {got}.shape")
        elif failure.kind == "dtype":
            dtypes = ", ".join(str(torch_dtype(name)) for name in wanted.split(" or "))
            add(f"assert {got}.dtype in [{dtypes}], {got}.dtype")
        else:
            add(f"print({got})")

    def text(self) -> str:
        message = str(self.result.model_copy(update={"replay": "", "saved": "", "traceback": "", "notes": []}))
        head = [f"# {line}" for line in re.split(r"[\x00-\x1f]+", message.partition("\n  also")[0])]
        head.append(f"# torch {torch.__version__}")
        body = "\n\n".join(["\n".join(self._setup()), "\n".join(self.lines)])
        if re.search(r"\b(inf|nan)\b", body):
            self.imports.add("from math import inf, nan")
        if "Path(" in body:
            self.imports.add("from pathlib import Path")
        imports = sorted(self.imports, key=lambda line: (line.startswith("from"), line))
        return "\n\n".join(filter(None, ["\n".join(head), "\n".join(imports), "import torch", body])) + "\n"

    def _setup(self) -> list[str]:
        """The lines that give the subject the surroundings that it had in the check."""
        check, lines = self.check, []
        if check.traits.instruction_set:
            self.imports.add("import os")
            lines.append(f'os.environ["ATEN_CPU_CAPABILITY"] = "{check.traits.instruction_set}"')
        if self._first:
            self.imports.add("import sys")
            first = [Path(path).as_posix() for path in self._first]
            current = Path(os.path.relpath(".", self._target)).as_posix()
            lines.append(f"sys.path[:0] = [str(Path(__file__).parent / path) for path in {first}]")
            lines.append(f"sys.path.append(str(Path(__file__).parent / {current!r}))")
        lines.append(f"torch.set_num_threads({self._threads})")
        if device_type(check.device) == "lazy":
            lines += ["import torch._lazy.ts_backend", "torch._lazy.ts_backend.init()"]
        if device_type(check.device) == "cuda":
            lines.append(f"torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {check.tf32}")
        if self.result.interpreted:
            self.imports |= {"import atexit", "import contextlib", "import harness"}
            pretends = any(PRETENDED in note for note in self.result.notes)
            lines.append("interpreter = contextlib.ExitStack()  # on a GPU, use CUDA tensors in its place")
            lines.append(f"interpreter.enter_context(harness.interpret_triton({'pretend_cuda=True' * pretends}))")
            lines.append("atexit.register(interpreter.close)")
        if any("never written" in note for note in self.result.notes):
            lines.append("torch.use_deterministic_algorithms(True, warn_only=True)  # so that torch.empty gives NaN")
        return lines


def is_name(word: str) -> bool:
    """Whether Python reads it as just this name. It reads `lambda` as a keyword, and a micro sign as a Greek mu."""
    is_reserved = keyword.iskeyword(word) or word == "__debug__"
    return word.isidentifier() and not is_reserved and unicodedata.is_normalized("NFKC", word)


def _attribute_of(expression: str, dotted: str) -> str:
    for part in dotted.split("."):
        expression = f"{expression}.{part}" if is_name(part) else f"getattr({expression}, {part!r})"
    return expression


def _filler(values: Tensor) -> int:
    return 77 if has_fractions(values) else 1
