"""Finds FSDP1's wrapper around a model, without which the model's own weights cannot be read."""

import gc
import weakref

from torch import nn

from qexport.compat.torch import is_fsdp1, own_modules, own_parameters
from qexport.errors import UnsupportedError
from qexport.sources import flat

_found: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]" = weakref.WeakKeyDictionary()


def with_fsdp1_root(model: nn.Module) -> nn.Module:
    """`model`, or the FSDP1 root that has flattened it, as after `accelerator.unwrap_model`."""
    if not _lacks_wrapper(model):
        return model
    if model in _found and (known := _found[model]()) is not None:
        return known
    from torch.distributed.fsdp import FullyShardedDataParallel as Wrapper

    # A module has no reference to its wrapper, but every wrapper has one to its class.
    wrappers = filter(is_fsdp1, gc.get_referrers(Wrapper, *Wrapper.__subclasses__()))
    around = [each for each in wrappers if model in each.modules()]
    root = max(around, key=lambda it: len(flat.fsdp1_units(it)), default=None)
    if root is None or _lacks_wrapper(root):
        raise UnsupportedError(
            f"FSDP1 has flattened the weights of this {type(model).__name__}, and its wrapper was"
            " not found. Pass the outermost FullyShardedDataParallel."
        )
    _found[model] = weakref.ref(root)
    return root


def _lacks_wrapper(model: nn.Module) -> bool:
    pending = [model]
    while pending:
        module = pending.pop()
        if is_fsdp1(module):
            continue
        if any(getattr(it, "_fsdp_flattened", False) for it in own_parameters(module).values()):
            return True
        pending += [child for child in own_modules(module).values() if child is not None]
    return False
