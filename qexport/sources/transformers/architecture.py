"""A model's class as engines name it, and the heads that a trainer has added to it."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.modeling_utils import set_zero3_state

from qexport.sources.wrappers import unwrap

_EXTRA_HEAD = "a head that {} does not have, so no engine has a parameter for it"
# The makers' names, which engines go by, where Transformers' class has another.
_MAKERS_NAMES = {"Kimi_K25ForConditionalGeneration": "KimiK25ForConditionalGeneration"}
VALUE_HEAD = re.compile(r"(v|q|values?|reward|critic)_heads?|score|critic")
_CHILDREN: dict[tuple[type, str], frozenset[str] | None] = {}


def architecture(model: Any, without_heads: bool) -> str:
    """The name under which an engine finds its own class for the model.

    Args:
        without_heads: The heads that a subclass added are left out, so the model is its parent.
    """
    name = _classes(model, shipped=without_heads)[0].__name__
    stated = (getattr(model.config, "architectures", None) or [name])[0]
    if stated != name and _letters(stated) == _letters(name):  # the checkpoint's own spelling
        return stated
    return _MAKERS_NAMES.get(name, name)


def shipped_class(config: Mapping[str, Any]) -> Any:
    """Transformers' class for an export's `config.json`, or `None` if it has none of that name."""
    name = str((config.get("architectures") or [None])[0])
    letters = _letters(name)
    # `dir(transformers)` takes time that is quadratic in its thousands of names.
    names = [name, *(each for each in sorted(transformers.__all__) if _letters(each) == letters)]
    kinds = (getattr(transformers, each, None) for each in names)
    return next((kind for kind in kinds if hasattr(kind, "_from_config")), None)


def extra_heads(model: Any) -> dict[str, str]:
    """The model's children that its architecture lacks and its logits do not need, with why."""
    kind = _classes(model, shipped=True)[0]
    own = _classes(model, shipped=False)[0]
    # A `forward` or a hook may use any child, so only its name tells a head.
    others = [
        name
        for name, child in model.named_children()
        if VALUE_HEAD.fullmatch(name) and next(unwrap(child).parameters(), None) is not None
    ]
    if own is not kind and own.__name__ in (model.config.architectures or ()):
        # An engine may have been taught this class. But `save_pretrained` writes its name too.
        others = [name for name in others if name in ("v_head", "value_head")]
    known = _children(kind, model.config) if others else None
    extra = [] if known is None else [name for name in others if name not in known]
    return dict.fromkeys(extra, _EXTRA_HEAD.format(kind.__name__))


def _classes(model: Any, shipped: bool) -> list[Any]:
    """Most derived first. FSDP2 and ModelOpt give the model a class of their own making."""
    found = [
        kind
        for kind in type(model).__mro__
        if issubclass(kind, PreTrainedModel)
        and not kind.__module__.startswith(("torch.", "modelopt.", "abc"))
    ]
    whole = [
        kind
        for kind in found
        if kind.__module__.startswith(("transformers.models.", "transformers_modules."))
        and not kind.__name__.endswith("PreTrainedModel")
    ]
    return (shipped and whole) or found


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _children(kind: Any, config: Any) -> frozenset[str] | None:
    """Those of a new model of this class. `None` if one cannot be built without storage."""
    key = (kind, config.to_json_string())
    if key not in _CHILDREN:
        try:
            with torch.device("meta"), torch.random.fork_rng(devices=[]), set_zero3_state():
                _CHILDREN[key] = frozenset(dict(kind(copy.deepcopy(config)).named_children()))
        except Exception:  # noqa: BLE001  (a model's own code may raise anything)
            _CHILDREN[key] = None
    return _CHILDREN[key]
