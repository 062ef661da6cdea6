"""Torch modes that hold CPU tensors to CUDA's rules.

A tensor's storage is tagged as lying on the device or in pinned memory. To recmill's code, a tensor on the device has
the device `cuda:0`. What CUDA refuses raises `MixedDevices`, and what makes the host wait for a GPU is recorded.
"""

import sys
import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
PROJECT_PACKAGES = ("trainer", "recmill", "benchmarks", "tests")
CPU_LIBRARIES = ("torchrec", "fbgemm_gpu")
"""These are built on the CPU, so the host tensors that they make stand for tensors on the device."""
READING_FUNCTIONS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__contains__", "equal"}
SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "bincount", "unique", "unique_consecutive"}
WAITING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select"}
"""What torch's own composite functions and backward passes may call."""
ALLOWS_MIXED_DEVICES = {"__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}


class MixedDevices(AssertionError):
    """An operation that fails on a GPU, or that races with another stream there."""


class Wait(NamedTuple):
    """One operation at which the host would wait for the GPU."""

    kind: str
    """`upload`, `download` or `read`."""
    function: str
    """The project's function that made the call, as `module:name`."""
    line: int


class _ThreadState(threading.local):
    on_side_stream = False
    in_kernel = False
    """Whether code that stands in for a GPU kernel is running. It may do anything."""


thread_state = _ThreadState()


def _storage(value):
    if type(value) not in (Tensor, torch.nn.Parameter):
        return None
    with torch._C.DisableTorchFunction():
        return value.untyped_storage() if value.layout == torch.strided else None


def is_on_device(value):
    return getattr(_storage(value), "place", None) == "device"


def tag(tensor, place="device"):
    """Marks the tensor, and all views of its memory, as lying on the `device`, in `pinned` memory or on the `host`."""
    if (storage := _storage(tensor)) is not None:
        storage.place, storage.needs_record_stream = place, place == "device" and thread_state.on_side_stream
    return tensor


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _tag_new_tensors(results, inputs):
    input_storages = [_storage(tensor) for tensor in inputs]
    for tensor in _tensors(results):
        if not is_on_device(tensor) and not any(_storage(tensor) is storage for storage in input_storages):
            tag(tensor)
    return results


def package_of(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0]


def project_caller():
    """Returns the innermost function of the project on the stack, as `module:name`, and its line."""
    frame = sys._getframe(1)
    while frame.f_back and (package_of(frame) not in PROJECT_PACKAGES or frame.f_globals["__package__"] == __package__):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}", frame.f_lineno


def _names_cuda(value):
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


class CudaFunctions(TorchFunctionMode):
    """Applies the rules to every call of torch's Python API. `record_wait` takes the kind of each wait."""

    def __init__(self, record_wait):
        super().__init__()
        self.record_wait = record_wait

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if thread_state.in_kernel or function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        caller = package_of(sys._getframe(1))
        if name == "__get__":
            if caller in PROJECT_PACKAGES and is_on_device(args[0]):
                answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
                if (attribute := getattr(function.__self__, "__name__", "")) in answers:
                    return answers[attribute]
            return function(*args)
        if name == "pin_memory":
            if is_on_device(args[0]):
                raise MixedDevices("only a host tensor can be pinned")
            return tag(args[0].clone(), "pinned")
        if name == "record_stream":
            if not is_on_device(args[0]):
                raise MixedDevices("record_stream is not implemented for a host tensor")
            _storage(args[0]).needs_record_stream = False
            return None
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args, kwargs, caller)
        if _names_cuda(kwargs.get("device")):
            if name in ("tensor", "as_tensor", "asarray"):
                self.record_wait("upload")
            return tag(function(*args, **kwargs | {"device": CPU}).clone())

        inputs = _tensors((args, kwargs))
        if not any(map(is_on_device, inputs)):
            return function(*args, **kwargs)
        self._check_reads(name, args, kwargs)
        if caller not in CPU_LIBRARIES:
            self._check_devices(name, args, kwargs, inputs)
        return _tag_new_tensors(function(*args, **kwargs), inputs)

    def _move(self, name, args, kwargs, caller):
        tensor, *options = args
        target = {"cpu": CPU, "cuda": CUDA}.get(name, kwargs.get("device"))
        dtype, non_blocking = kwargs.get("dtype"), kwargs.get("non_blocking", False)
        for option in options:
            if isinstance(option, Tensor):
                target, dtype = CUDA if is_on_device(option) else CPU, option.dtype
            elif isinstance(option, torch.dtype):
                dtype = option
            elif isinstance(option, bool):
                non_blocking = option
            elif option is not None:
                target = option
        to_device = _names_cuda(target)
        if str(target) == "meta":
            return tensor.to("meta", dtype)
        is_unmoved = target is None or to_device == is_on_device(tensor)
        if is_unmoved or (name == "to" and caller in CPU_LIBRARIES and not to_device):
            result = tensor.to(dtype=dtype or tensor.dtype, copy=kwargs.get("copy", False))
            return _tag_new_tensors(result, [tensor]) if is_on_device(tensor) else result
        self._check_copy(tensor, to_device, non_blocking)
        return tag(tensor.to(dtype=dtype or tensor.dtype, copy=True), "device" if to_device else "host")

    def _check_copy(self, source, to_device, non_blocking):
        is_pageable = to_device and getattr(_storage(source), "place", None) != "pinned"
        if source.numel() and (is_pageable or not non_blocking):
            self.record_wait("upload" if to_device else "download")

    def _check_reads(self, name, args, kwargs):
        if name in ("numpy", "__array__"):
            raise MixedDevices("a tensor on the device cannot be converted to numpy")
        has_unknown_size = name == "repeat_interleave" and "output_size" not in kwargs and len(_tensors(args[-2:])) > 0
        has_unknown_size = has_unknown_size and (len(args) == 1 or isinstance(args[1], Tensor))
        if name in READING_FUNCTIONS or name in SIZED_BY_VALUES or has_unknown_size:
            self.record_wait("read")
        elif name == "new_tensor":
            self.record_wait("upload")

    def _check_devices(self, name, args, kwargs, inputs):
        if name == "copy_":
            if is_on_device(args[0]) != is_on_device(args[1]):
                self._check_copy(args[1], is_on_device(args[0]), kwargs.get("non_blocking", False))
        elif name in ("__getitem__", "__setitem__"):
            self._check_indexing(*args)
        elif name not in ALLOWS_MIXED_DEVICES:
            # CUDA takes a host tensor of no dimensions as a number, but does not write to one.
            is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            writes_to_host = is_in_place and not is_on_device(inputs[0])
            if writes_to_host or any(tensor.dim() and not is_on_device(tensor) for tensor in inputs):
                raise MixedDevices(f"{name} was given tensors both on the device and on the host")

    def _check_indexing(self, tensor, index, value=None):
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in parts if isinstance(part, Tensor | np.ndarray | list)]
        if not is_on_device(tensor) and any(map(is_on_device, arrays)):
            raise MixedDevices("a host tensor was indexed by a tensor on the device")
        if isinstance(value, Tensor) and value.dim() and is_on_device(value) != is_on_device(tensor):
            if arrays:
                raise MixedDevices("indexed assignment was given tensors both on the device and on the host")
            self.record_wait("upload" if is_on_device(tensor) else "download")
        assigns_a_number = value is not None and not is_on_device(value)
        for array in arrays:
            if not is_on_device(array) or assigns_a_number:
                self.record_wait("upload")
            elif array.dtype == torch.bool or not array.dim():
                self.record_wait("read")


class CudaOperators(TorchDispatchMode):
    """Follows tensors where Python does not see them: within torch's composite functions, and in backward passes."""

    def __init__(self, record_wait):
        super().__init__()
        self.record_wait = record_wait

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            results = operator(*args, **kwargs or {})
            inputs = _tensors((args, kwargs))
            on_device = [tensor for tensor in inputs if is_on_device(tensor)]
            if not on_device:
                return results
            if not thread_state.on_side_stream and any(_storage(tensor).needs_record_stream for tensor in on_device):
                raise MixedDevices(f"{operator} reads a tensor of the side stream that was not handed over")
            if operator.overloadpacket.__name__ in WAITING_OPERATORS and not thread_state.in_kernel:
                self.record_wait("read")
            return _tag_new_tensors(results, inputs)
