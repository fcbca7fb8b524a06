"""A pytest plugin that adds a device which computes on the CPU, but is as strict as a GPU.

Its tensors cannot meet CPU tensors, or become NumPy arrays. A process cannot lose a backend again,
so `test_devices.py` starts a new one for this.
"""

from functools import partial

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend(rename="standin")
DEVICE = torch.device("standin", 0)
aten = torch.ops.aten
PLAIN = (torch.Tensor, torch.nn.Parameter)
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default}


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        with torch.inference_mode(held.is_inference()):
            own = cls._make_wrapper_subclass(
                cls,
                held.shape,
                strides=held.stride(),
                storage_offset=held.storage_offset(),
                dtype=held.dtype,
                device=DEVICE,
            )
        own.held = held
        return own

    def __repr__(self):
        return f"Elsewhere({self.held})"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        # As on a GPU, a copy may cross, and indices and lone numbers may come from the CPU.
        checked = (args[0], args[2:]) if func in INDEXING else (args, kwargs)
        strays = [own for own in tree_leaves(checked) if type(own) in PLAIN and own.ndim]
        if strays and func is not aten.copy_.default:
            raise RuntimeError(f"{func} expected all tensors to be on the same device")
        result = on_the_cpu(func, *args, **kwargs or {})
        if torch.Tag.inplace_view in func.tags:
            return return_and_correct_aliasing(func, args, kwargs or {}, result)
        return result


def on_the_cpu(func, *args, **kwargs):
    given = {id(getattr(own, "held", own)): own for own in tree_leaves((args, kwargs))}
    args, kwargs = tree_map_only(Elsewhere, lambda own: own.held, (args, kwargs))
    leaving = kwargs.get("device") == torch.device("cpu")
    result = func(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
    if leaving:
        return result
    return tree_map_only(
        torch.Tensor, lambda own: given[id(own)] if id(own) in given else Elsewhere(own), result
    )


library = torch.library.Library("aten", "IMPL")
empties = aten.empty.memory_format, aten.empty_strided.default
ranges = aten.arange.default, aten.arange.start, aten.arange.start_step
for factory in (*empties, *ranges, aten.eye.default):
    library.impl(factory, partial(on_the_cpu, factory), "PrivateUse1")
library.impl("_efficientzerotensor", partial(on_the_cpu, aten.zeros.default), "PrivateUse1")
library.impl("_copy_from", lambda a, b, _=0: on_the_cpu(aten.copy_.default, b, a), "PrivateUse1")
torch.__future__.set_swap_module_params_on_conversion(True)
torch.accelerator.empty_cache = lambda: None  # accelerate calls it, and there is no allocator.
