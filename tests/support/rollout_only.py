"""For `recipe=`: its reference, and what it must leave alone."""

import contextlib
import copy
import random

import numpy as np
import torch

import qexport
from tests.support.models import tokens
from tests.support.ranks_checks import raw

DATA = [tokens(4, 32)]


def of_a_copy(model, recipe, calibration=DATA, **options):
    """The export of a quantized copy, whose amax ModelOpt's calibration has just measured."""
    quantized = qexport.quantize(copy.deepcopy(model), recipe, calibration=calibration)
    return qexport.export_for_rollout(quantized, **options)


@contextlib.contextmanager
def untouched(*models, but=()):
    """Fails if any of their modules or tensors, or a random state, differs afterwards.

    Args:
        but: Attributes that the trainer's own forward pass sets.
    """
    before = _state(models, but)
    yield
    after = _state(models, but)
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    assert not changed, changed


def _state(models, but):
    found = {
        "torch": torch.get_rng_state().tolist(),
        "python": random.getstate(),
        "numpy": np.random.get_state()[1].tolist(),
    }
    for index, model in enumerate(models):
        for name, module in model.named_modules(prefix=str(index)):
            found[name] = id(module), type(module)
            for key, value in vars(module).items():
                if key not in but:
                    found[name, key] = _contents(value, nested=key != "config")
            found[name, "its config"] = repr(getattr(vars(module).get("config"), "__dict__", None))
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            local = getattr(tensor, "_local_tensor", tensor)
            if not local.is_meta and local.untyped_storage().nbytes():
                found[index, name] = raw(local).cpu().numpy().tobytes(), tensor.requires_grad
    return found


def _contents(value, nested):
    if nested and isinstance(value, dict):
        return [(key, _identity(each)) for key, each in value.items()]
    if nested and isinstance(value, list | set):
        return list(map(_identity, value))
    return _identity(value)


def _identity(value):
    """Accelerate replaces the meta tensor of an offloaded weight whenever it has read it."""
    return "meta" if isinstance(value, torch.Tensor) and value.is_meta else id(value)
