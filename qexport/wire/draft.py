"""The prediction layers (MTP) of a checkpoint, which only a speculative draft uses."""

import re
from collections.abc import Mapping
from typing import Any

_OWN_NAMES = re.compile(r"(model\.)?mtp(_layers)?\.")
_NUMBERED = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.")


def is_draft(config: Mapping[str, Any], name: str) -> bool:
    """Whether a tensor or quantizer of this name is in one."""
    if _OWN_NAMES.match(name):
        return True
    text = config.get("text_config") or config
    numbered = text.get("num_nextn_predict_layers") and _NUMBERED.match(name)
    return bool(numbered and int(numbered[1]) >= text["num_hidden_layers"])
