"""A simulated accelerator. It computes with the CPU's kernels, and is as strict as a GPU about where tensors are.

Its tensors have storage that views share, refuse `.numpy()`, and do not mix with the CPU's. Its backward runs in a
thread of its own, and it has its own random state. torch cannot forget a device again, so a test that uses it is marked
`@simulated` and runs in another process. A script calls `install()`. It has no `torch.Generator` of its own, and
an exception inside its backward ends the process. A test fails if the device meets an index that is out of range.
"""

import functools
import importlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import pytest
import torch
from torch.utils import _pytree, backend_registration

from harness.checks.common import reference_device

# Autograd needs the device to have a name. This is the one that torch gives to its own simulated device.
DEVICE = "openreg"
# As it is for users. `install` lowers it.
LEAST_FOR_DEVICE = reference_device.LEAST_FOR_DEVICE

_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These change only a tensor's header, so the CPU's kernels serve any device.
_HEADER_OPS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_"}
# torch's general kernels for these know only its own devices.
_GENERAL_OPS = ["copy_", "convolution", "convolution_backward"]
# The harness wraps these to fill fresh memory, and torch remembers only one kernel in Python for an op and a key.
_ALLOCATIONS = {"aten::empty.memory_format", "aten::empty_strided"}
_TAKE_CPU_INDICES = {"index", "index_put_", "_index_put_impl_"}
_BAD_INDEX = re.compile(r"(index|target|out of range:).*out of (bounds|range)|out of range: tried", re.IGNORECASE)

# Each is called with an op's name and its results, which it may change.
_hooks = []
_counters = []
_asserts = []


@dataclass
class Traffic:
    """The elements of each transfer. Reading one number is a transfer too."""

    to_cpu: list[int] = field(default_factory=list)
    to_device: list[int] = field(default_factory=list)


class _Module:
    """What `torch.cuda` is to CUDA."""

    def __init__(self):
        self.generator = torch.Generator()
        self.free_bytes = 2**40

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, device):
        return nullcontext()

    def mem_get_info(self, device=None):
        return self.free_bytes, 2**40

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)


module = _Module()


@functools.cache
def install():
    """Returns the libraries, whose kernels last only as long as they do."""
    backend_registration._setup_privateuseone_for_python_backend(DEVICE, module)
    aten, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    others.fallback(_run, "PrivateUse1")
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in [*names, *(f"aten::{name}" for name in _GENERAL_OPS)]:
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
        if name.startswith("aten::") and not is_composite:
            key = "CompositeExplicitAutograd" if name in _ALLOCATIONS else "PrivateUse1"
            aten.impl(name, functools.partial(_run_by_name, name), key)
    _let_storage_be_copied()
    # Tests keep their samples small, and still want the reference on the device.
    reference_device.LEAST_FOR_DEVICE = 0
    return aten, others


def _let_storage_be_copied():
    """`torch.load` and `copy.deepcopy` would ask for the device's allocator, which Python cannot define."""

    def loaded(memory, location):
        return _storage_over(memory) if location.startswith(DEVICE) else None

    def clone(storage, usual=torch.UntypedStorage.clone):
        return _storage_over(usual(storage.host)) if storage.device.type == DEVICE else usual(storage)

    def part(storage, index, usual=torch.UntypedStorage.__getitem__):
        is_slice = storage.device.type == DEVICE and isinstance(index, slice)
        return _storage_over(usual(storage.host, index)) if is_slice else usual(storage, index)

    torch.serialization.register_package(0, lambda storage: None, loaded)
    torch.UntypedStorage.clone = clone
    torch.UntypedStorage.__getitem__ = part


def require():
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot define a device in Python")


def simulated(test):
    """Runs a test in the process that has the device. Its arguments must be picklable."""

    @functools.wraps(test)
    def elsewhere(**arguments):
        require()
        try:
            _process(test.__module__).submit(_run_test, test.__module__, test.__name__, arguments).result()
        except BrokenProcessPool:
            _process.cache_clear()
            raise

    return elsewhere


@functools.lru_cache(maxsize=1)
def _process(module_name):
    """One for each test module, since a process keeps the import path that it started with."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), install)


def _run_test(module_name, name, arguments):
    _asserts.clear()
    try:
        getattr(importlib.import_module(module_name), name).__wrapped__(**arguments)
        assert not _asserts, f"a GPU would have asserted: {_asserts}"
    except pytest.fail.Exception as failure:
        # pytest's own exception cannot be pickled.
        raise AssertionError(str(failure)) from failure


@contextmanager
def _added(item, items):
    items.append(item)
    try:
        yield item
    finally:
        items.pop()


def traffic():
    return _added(Traffic(), _counters)


def wrong(op, factor):
    """Inside, the device multiplies the results of that aten op by `factor`, in float64 as in any other dtype."""

    def hook(name, results):
        if name.removesuffix("_") == op:
            for result in results:
                result.mul_(factor)

    return _added(hook, _hooks)


def raising_in_float64(error, op=None):
    """Inside, that aten op, or else any op, raises `error` in place of a float64 result."""

    def hook(name, results):
        if op in (None, name) and any(result.dtype == torch.float64 for result in results):
            raise error

    return _added(hook, _hooks)


@contextmanager
def losable():
    """Gives a function after whose call every op raises, as on a GPU that has asserted."""
    losses = []

    def hook(name, results):
        if losses:
            raise RuntimeError("CUDA error: device-side assert triggered")

    with _added(hook, _hooks):
        yield lambda: losses.append(True)


def without_float64():
    return raising_in_float64(TypeError("Cannot convert a Tensor to float64, as the framework doesn't support float64"))


def _run_by_name(name, /, *args, **kwargs):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return _run(getattr(getattr(torch.ops.aten, packet), overload or "default"), *args, **kwargs)


def _run(op, /, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    with torch._C.DisableTorchFunction():
        if name in _HEADER_OPS and (name != "set_" or len(args) > 1):
            return op.redispatch(_CPU_KERNELS, *args, **kwargs)
        _require_one_device(name, args, kwargs)
        twins = {}
        host_args, host_kwargs = _pytree.tree_map(functools.partial(_on_host, twins), (args, kwargs))
        with _own_random_state(op), _asserting_on_bad_indices():
            result = op(*_numbers_as_tensors(op, name, host_args), **host_kwargs)
        _count(name, args, result)
        for hook in _hooks:
            hook(name, _tensors_in(result))
        return _pytree.tree_map_only(torch.Tensor, functools.partial(_on_device, twins), result)


def _tensors_in(value):
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _require_one_device(name, args, kwargs):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{DEVICE}' device type for generator but found 'cpu'")
    if name == "copy_":
        return
    operands = [args[0], *args[2:]] if name in _TAKE_CPU_INDICES else args
    strays = [tensor for tensor in _tensors_in((operands, kwargs)) if tensor.is_cpu]
    is_written = name.endswith("_") and any(tensor is args[0] for tensor in strays)
    if is_written or any(tensor.dim() for tensor in strays):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {DEVICE}:0 and cpu")


def _numbers_as_tensors(op, name, args):
    """A kernel in Python gets a number in place of a tensor that wraps one, and only some ops take it back so."""
    args = list(args)
    if not torch._C._should_allow_numbers_as_tensors(name):
        for at, (value, parameter) in enumerate(zip(args, op._schema.arguments, strict=False)):
            if isinstance(value, int | float) and str(parameter.type) == "Tensor":
                args[at] = torch.tensor(value, dtype=torch.result_type(_tensors_in(args)[0], value), device="cpu")
    return args


@contextmanager
def _asserting_on_bad_indices():
    """A GPU would be lost to the process from here on, whoever catches the exception."""
    try:
        yield
    except (IndexError, RuntimeError) as error:
        if _BAD_INDEX.search(str(error)):
            _asserts.append(str(error))
            raise RuntimeError("device-side assert triggered") from error
        raise


@contextmanager
def _own_random_state(op):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    before = torch.get_rng_state()
    torch.set_rng_state(module.get_rng_state())
    try:
        yield
    finally:
        module.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(before)


def _count(name, args, result):
    for counter in _counters:
        if name == "copy_" and args[0].is_cpu:
            counter.to_cpu.append(args[0].numel())
        elif name == "copy_" and isinstance(args[1], torch.Tensor) and args[1].is_cpu:
            counter.to_device.append(args[1].numel())
        elif isinstance(result, bool | int | float | complex):
            counter.to_cpu.append(1)


def _on_host(twins, value):
    """A CPU tensor with the same memory. `twins` remembers which tensor it stands for."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor):
        return value
    host = value
    if not value.is_cpu:
        host = torch.empty(0, dtype=value.dtype, device="cpu")
        _point(host, value.untyped_storage().host, value)
    twins[id(host)] = value
    return host


def _on_device(twins, host):
    """An operand that the op has returned stays the same tensor, though the op may have resized it."""
    tensor = twins.get(id(host))
    if tensor is host:
        return host
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    memory, storage = host.untyped_storage(), tensor.untyped_storage()
    if getattr(storage, "host", None) is not memory or storage.nbytes() != memory.nbytes():
        storage = _storage_over(memory)
    _point(tensor, storage, host)
    return tensor


def _storage_over(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(DEVICE, 0), memory.nbytes())
    storage.host = memory
    return storage


def _point(tensor, storage, like):
    """Makes `tensor` a view of `storage`, with the header of `like`."""
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    set_.redispatch(_CPU_KERNELS, tensor, storage, like.storage_offset(), like.shape, like.stride())
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
