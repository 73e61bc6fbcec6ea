"""Everything that a check learns from its subject passes through a call log, which may store it or play it back.

A stored log is one safetensors file. Its metadata has the protocol, and lists the entries: where in the check each was
made, a hash of what went in, and what came out. Equal tensors are stored once.
"""

import builtins
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..inputs.protocol import CheckProtocol
from ..numerics.formats import flat_array
from ..results.records import plain
from ..results.result import describe_sample
from .guards import bits

T = TypeVar("T")
# The coordinates of the sample that is running.
Place = Callable[[], Mapping[str, Any]]


class StaleRecording(BaseException):
    """Not an `Exception`, so that nothing takes it for one of the subject's."""


class Unrecorded(StaleRecording):
    """The check asks for something that the recorded one did not."""


class CallLog:
    """Passes everything straight on."""

    is_stored = False
    _is_optional = False

    def take(self, label: str, inputs: object, compute: Callable[[], T]) -> T:
        """What `compute` returns or raises. It and `inputs` are tensors and plain data; tuples may become lists."""
        return compute()

    def run(self, label: str, inputs: object, start: Callable[[], T]) -> T:
        """The object that `start` makes, with every call of its methods taken."""
        return start()

    @contextmanager
    def optional(self) -> Iterator[None]:
        """For calls that a verdict asks for, and that another machine's verdict may not.

        Where a recording lacks one, the block ends there. Nor need a recorded one be played back.
        """
        outer, self._is_optional = self._is_optional, True
        try:
            with suppress(StaleRecording):
                yield
        finally:
            self._is_optional = outer

    def finish(self) -> None:
        """The check has run to its end."""


class _Stored(CallLog):
    is_stored = True

    def __init__(self, path: Path, place: Place) -> None:
        self._path, self._place = path, place
        self._entries: dict[str, dict[str, Any]] = {}
        self._counts: Counter[str] = Counter()

    def _next_key(self, label: str) -> str:
        name = f"{json.dumps(self._place(), sort_keys=True, separators=(',', ':'))} {label}"
        self._counts[name] += 1
        return f"{name} {self._counts[name]}"

    def run(self, label: str, inputs: object, start: Callable[[], T]) -> T:
        live: list[T] = []
        self.take(label, inputs, lambda: live.append(start()))
        return cast(T, _Run(self, label, live))


class _Run:
    def __init__(self, log: CallLog, label: str, live: list[Any]) -> None:
        self._log, self._label, self._live = log, label, live

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args: self._log.take(
            f"{self._label}.{method}", args, lambda: getattr(self._live[0], method)(*args)
        )


class Recorder(_Stored):
    def __init__(self, path: Path, place: Place, protocol: CheckProtocol) -> None:
        super().__init__(path, place)
        self._protocol = protocol
        self._tensors: dict[str, Tensor] = {}

    def take(self, label: str, inputs: object, compute: Callable[[], T]) -> T:
        entry: dict[str, Any] = {"inputs": _digest(inputs)}
        self._entries[self._next_key(label)] = entry
        if self._is_optional:
            entry["optional"] = True
        try:
            value = compute()
        except Exception as error:
            entry |= {"raised": [kind.__name__ for kind in type(error).__mro__], "message": plain(str(error))}
            raise
        entry["value"] = _encoded(value, self._kept)
        return value

    def _kept(self, tensor: Tensor) -> object:
        if tensor.is_complex():
            return {"complex": self._kept(torch.view_as_real(tensor.resolve_conj()))}
        raw = bits(tensor.cpu()).contiguous()
        name = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode() + raw.numpy().tobytes()).hexdigest()[:24]
        if name not in self._tensors:
            self._tensors[name] = raw.view(tensor.dtype).view(tensor.shape).clone()
        return {"tensor": name}

    def finish(self) -> None:
        """Raises OSError, and leaves no file, if the log cannot be written."""
        entries = json.dumps(self._entries, separators=(",", ":"))
        self._path.touch()
        mode = self._path.stat().st_mode
        try:
            save_file(self._tensors, self._path, {"protocol": self._protocol.to_json(), "entries": entries})
        except (OSError, SafetensorError) as error:
            self._path.unlink(missing_ok=True)
            raise OSError(str(error)) from None
        # safetensors makes a file that only its owner can read.
        self._path.chmod(mode)


class Player(_Stored):
    """`whole` says that the check must use every entry, so that no recorded output goes unjudged."""

    def __init__(self, path: Path, place: Place, *, whole: bool) -> None:
        super().__init__(path, place)
        self._file = cast(Any, safe_open(path, "pt"))
        self._entries = json.loads(self._file.metadata()["entries"])
        self._whole = whole

    def take(self, label: str, inputs: object, compute: Callable[[], T]) -> T:
        entry = self._entries.pop(self._next_key(label), None)
        if entry is None:
            raise Unrecorded(f"it has no outputs for {describe_sample(self._place())}")
        if entry["inputs"] != _digest(inputs):
            raise StaleRecording(f"it was made with other inputs for {describe_sample(self._place())}")
        if "raised" in entry:
            raise _exception(entry["raised"])(entry["message"])
        return cast(T, self._decoded(entry["value"]))

    def _decoded(self, value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return self._file.get_tensor(name).clone()
            case {"complex": parts}:
                return torch.view_as_complex(self._decoded(parts))
            case {"mapping": items}:
                return {key: self._decoded(item) for key, item in items.items()}
        return [self._decoded(item) for item in value] if isinstance(value, list) else value

    def finish(self) -> None:
        unused = [key for key, entry in self._entries.items() if not entry.get("optional")]
        if self._whole and unused:
            place, _ = json.JSONDecoder().raw_decode(unused[0])
            raise StaleRecording(f"it has outputs for {describe_sample(place)}, which this check does not run")


def stored_protocol(path: Path) -> CheckProtocol | None:
    """None for a log from before they were stored."""
    stored = cast(Any, safe_open(path, "pt")).metadata().get("protocol")
    return None if stored is None else CheckProtocol.model_validate_json(stored)


def _encoded(value: object, tensor: Callable[[Tensor], object]) -> object:
    if isinstance(value, Tensor):
        return tensor(value)
    if isinstance(value, Mapping):
        return {"mapping": {str(key): _encoded(item, tensor) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [_encoded(item, tensor) for item in value]
    return value if isinstance(value, float) else plain(value)


def _digest(inputs: object) -> str:
    def values(tensor: Tensor) -> object:
        tensor = tensor.cpu()
        # By value, since the bits of a NaN depend on the machine that cast it.
        flat = flat_array(tensor) if tensor.is_floating_point() else tensor.reshape(-1).numpy()
        flat = np.where(np.isnan(flat), np.nan, flat) if tensor.is_floating_point() else flat
        return [str(tensor.dtype), list(tensor.shape), hashlib.sha256(flat.tobytes()).hexdigest()]

    return hashlib.sha256(json.dumps(_encoded(inputs, values), sort_keys=True).encode()).hexdigest()[:24]


def _exception(names: list[str]) -> type[Exception]:
    """A class with the names of the original and its bases. Nothing is imported: a recording is data."""
    kind: type[Exception] = Exception
    for name in reversed(names[: names.index("Exception")]):
        # Other built-in classes have their own arguments, or quote their message.
        is_plain = name in ("RuntimeError", "TypeError", "ValueError", "ImportError") and kind is Exception
        kind = getattr(builtins, name) if is_plain else type(name, (kind,), {})
    return kind
