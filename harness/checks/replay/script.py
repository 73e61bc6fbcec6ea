"""The parts that every `repro.py` has. It needs only torch and the user's own code."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import failures
from ...backends.placed import Placed
from ...inputs.layouts import Layout
from ...oracle.formats import torch_dtype
from ...oracle.measures import MEAN_SHARE_LIMIT
from ...plan import Check
from ...resolve import ALIASES
from ...results import Failure, Result
from ...spec.case import folder
from ...spec.symbols import split_target
from ...spec.vocabulary import device_type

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
    def __init__(self, check: Check, result: Result, failure: Failure, target: Path) -> None:
        self.check, self.result, self.failure, self._target = check, result, failure, target
        self.returned = [output.name for output in result.outputs]
        self._paths: dict[str, None] = {}
        # The folders of named files, which must come before an installed package such as `kernels`.
        self._first: dict[str, None] = {}
        self.imports: dict[str, None] = {}
        self.lines: list[str] = []

    def dtype_of(self, output: str) -> torch.dtype:
        found = next((summary.dtype for summary in self.result.outputs if summary.name == output), "")
        return torch_dtype(found or self.check.output(output).dtype or self.check.dtype)

    def name(self, target: Any) -> str:
        """An expression for the code that the case names."""
        file, attribute = split_target(target)
        home = folder(self.check.case)
        if file is not None:
            self._first[os.path.relpath((home / file).parent, self._target)] = None
            self._paths |= dict.fromkeys(os.path.relpath(path, self._target) for path in (home, "."))
            module = Path(file).stem
        else:
            module, _, attribute = target.partition(":" if ":" in target else ".")
            module = ALIASES.get(module, module)
            if module.partition(".")[0] == "torch":
                return f"{module}.{attribute}"
            self._paths |= dict.fromkeys(os.path.relpath(path, self._target) for path in (home, "."))
            if ":" not in target:
                self.imports["import pkgutil"] = None
                return f"pkgutil.resolve_name({target!r})"
        self.imports["import importlib"] = None
        return f"importlib.import_module({module!r}).{attribute}"

    def define(self, tensors: Mapping[str, Tensor]) -> None:
        """Makes the dictionary `t`."""
        is_small = sum(tensor.numel() for tensor in tensors.values()) <= _MOST_LITERALS
        if not is_small:
            self.imports["import json"] = None
            self.lines.append(_LOADER)
        self.lines.append("t = {")
        for name, tensor in tensors.items():
            values = (
                f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})"
                if is_small
                else f"load({name!r}, {tensor.dtype})"
            )
            values = values if tensor.numel() else f"torch.empty({list(tensor.shape)}, dtype={tensor.dtype})"
            self.lines.append(f"    {name!r}: {values},")
        self.lines.append("}")
        if self.check.device != "cpu":
            self.lines.append(f"t = {{name: values.to({self.check.device!r}) for name, values in t.items()}}")

    def laid_out(self, expression: str, values: Tensor, layout: Layout | None, *, guarded: bool = False) -> str:
        """An expression for a copy with the layout's strides. A guarded one lies inside `memory`."""
        if (layout is None and not guarded) or device_type(self.check.device) == "lazy":
            return expression
        like = Placed(values, layout, "cpu").tensor
        if 0 in like.stride() and layout is not None:
            return f"{expression}[{', '.join(f':{size}' for size in layout.buffer)}].clone().expand({list(like.shape)})"
        memory = f"{expression}.new_full([{like.untyped_storage().nbytes() // like.itemsize}], {_filler(values)})"
        view = f"as_strided({list(like.shape)}, {list(like.stride())}, {like.storage_offset()})"
        return f"{f'(memory := {memory})' if guarded else memory}.{view}.copy_({expression}).detach()"

    def assert_right(self, got: str, values: Tensor | None = None) -> None:
        """Ends the script with the test of the failure. `values` are those that went into `got`, for an input."""
        failure, add = self.failure, self.lines.append
        if failure.kind == "overwrite" and values is not None:
            add(f"{got}.detach().fill_({_filler(values)})")
            add(f'assert (memory == {_filler(values)}).all(), "memory outside the view was overwritten"')
        elif failure.kind == "mutation" and values is not None:
            add(f'assert torch.equal({got}, before), "it was overwritten"')
        elif failure.kind == "bias":
            add(f'got, want = {got}.detach(), t["want"]')
            add("ulp = torch.finfo(got.dtype).eps * 2 ** want.abs().log2().floor()")
            add("bias = ((got.double() - want) * want.sign() / ulp).clamp(-2, 2).nanmean().item()")
            add('assert abs(bias) <= 0.25, f"the mean error is {bias:+.2f} ulp"')
        elif failure.pooled:
            add(f'got, want = {got}.detach(), t["want"]')
            add("error, ulp = got.double() - want, torch.finfo(got.dtype).eps * 2 ** want.abs().log2().floor()")
            sign = " * (error * want).sign()" * (failure.pooled == "lean")
            add(f'share = ((error.abs() - ulp / 2).clamp(min=0){sign} / t["bound"]).nanmean().item()')
            add(f'assert abs(share) <= {MEAN_SHARE_LIMIT}, f"the mean error is {{share:.2f}} of the bound"')
        elif failure.index is not None and failure.want is not None and not failure.detail:
            add(
                f"got, want, allowed = {got}[{tuple(failure.index)}].item(), {failure.want!r}, {failure.allowed or 0!r}"
            )
            is_right = "got != got" if failure.want != failure.want else "got == want or abs(got - want) <= allowed"
            add(f'assert {is_right}, f"got {{got}}, want {{want}} +- {{allowed}}"')
        elif wanted := re.search(
            r"(?:has shape|is) .*, not (.+)$", failure.detail * (failure.kind in ("shape", "dtype"))
        ):
            dtypes = (str(torch_dtype(name)) for name in wanted[1].split(" or "))
            test = (
                f"list({got}.shape) == {wanted[1]}"
                if failure.kind == "shape"
                else f"{got}.dtype in [{', '.join(dtypes)}]"
            )
            add(f"assert {test}, ({got}.shape, {got}.dtype)")
        else:
            add(f"print({got})")

    def text(self) -> str:
        check = self.check
        message = str(self.result.model_copy(update={"replay": "", "saved": "", "traceback": "", "notes": []}))
        head = [f"# {line}" for line in re.split(r"[\x00-\x1f]+", message.partition("\n  also")[0])] + [
            f"# torch {torch.__version__}"
        ]
        body = "\n".join(self.lines)
        imports = [*self.imports, *["import sys"] * bool(self._paths)]
        imports += ["from math import inf, nan"] * bool(re.search(r"\b(inf|nan)\b", body))
        imports += ["from pathlib import Path"] * bool(self._paths or "Path(" in body)
        setup = []
        if check.traits.instruction_set:
            imports += ["import os"]
            setup += [f'os.environ["ATEN_CPU_CAPABILITY"] = "{check.traits.instruction_set}"']
        for change, folders in (("[:0] =", self._first), (" +=", [p for p in self._paths if p not in self._first])):
            if paths := [Path(path).as_posix() for path in folders]:
                setup += [f"sys.path{change} [str(Path(__file__).parent / path) for path in {paths}]"]
        if device_type(check.device) == "lazy":
            setup += ["import torch._lazy.ts_backend", "torch._lazy.ts_backend.init()"]
        if device_type(check.device) == "cuda":
            setup += [f"torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {check.tf32}"]
        if any("never written" in note for note in self.result.notes):
            setup += ["torch.use_deterministic_algorithms(True, warn_only=True)  # so that torch.empty gives NaN"]
        parts = (
            head,
            sorted(imports, key=lambda line: (line.startswith("from"), line)),
            ["import torch"],
            setup,
            [body],
        )
        return "\n\n".join("\n".join(part) for part in parts if part) + "\n"


def _filler(values: Tensor) -> int:
    return 77 if values.is_floating_point() else 1
