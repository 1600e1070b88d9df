"""Devices that compute on the CPU, and refuse what a GPU would: mixed devices, float64 and NumPy.

It shows where a tensor is left on the wrong device. It says nothing of a real GPU's kernels, memory
or speed. Importing it changes torch for good, so it belongs in a process of its own.
"""

import torch
from torch.utils import _pytree as trees
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.accelerator.empty_cache = lambda: None
torch._C._set_only_lift_cpu_tensors(True)
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)

aten, CPU = torch.ops.aten, torch.device("cpu")
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, device):
        if inner.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        layout = inner.shape, inner.stride(), inner.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def __repr__(self):
        return f"Away({self.inner}, {self.device})"

    def tolist(self):
        return self.inner.tolist()

    def data_ptr(self):
        return self.inner.data_ptr()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.inner.detach().numpy()


class Pretending(TorchDispatchMode):
    """Also catches the calls that make a tensor on such a device."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


def _run(op, args, kwargs):
    tensors = [x for x in trees.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    device = kwargs.get("device") or _common_device(op, args, tensors)
    if device.type != "pretend" and not any(isinstance(x, Away) for x in tensors):
        return op(*args, **kwargs)
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} on {device} was given a generator on the CPU")
    inner_args, inner_kwargs = trees.tree_map_only(Away, lambda x: x.inner, (args, kwargs))
    found = op(*inner_args, **inner_kwargs | ({"device": CPU} if "device" in kwargs else {}))
    if op.overloadpacket is aten.copy_ or device.type != "pretend":
        return args[0] if op.overloadpacket is aten.copy_ else found
    place = torch.device("pretend", device.index or 0)
    away = trees.tree_map_only(torch.Tensor, lambda x: Away(x, place), found)
    if (resized := args[0] if op is aten.resize_.default else kwargs.get("out")) is not None:
        with torch._C._DisableTorchDispatch():
            resized.data = away
        return resized
    return return_and_correct_aliasing(op, args, kwargs, away)


def _common_device(op, args, tensors):
    """As on CUDA, a number or an index may stay on the CPU."""
    if op.overloadpacket is aten.copy_:
        return args[0].device
    if op.overloadpacket in INDEXING:
        indices = {id(index) for index in args[1] if index is not None and index.is_cpu}
        tensors = [x for x in tensors if id(x) not in indices]
    devices = {x.device for x in tensors if x.ndim or not x.is_cpu}
    if op._schema.is_mutable and isinstance(args[0], torch.Tensor):
        devices.add(args[0].device)
    if len(devices) > 1:
        raise RuntimeError(f"{op} expected all tensors to be on one device, and found {devices}")
    return next(iter(devices), CPU)
