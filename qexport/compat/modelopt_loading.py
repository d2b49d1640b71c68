"""Restores ModelOpt's state once, to a model that builds its backbone with `from_config`.

ModelOpt has `from_config` restore the state in the config's folder. A reward model gives its own
config to its backbone, which so gets the whole model's state, and refuses it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from transformers import PreTrainedModel


@contextlib.contextmanager
def plain_from_config() -> Iterator[None]:
    """`from_pretrained` still restores the state, and `from_config` does not."""
    original = getattr(PreTrainedModel, "_modelopt_cache", {}).get("_from_config")
    plain: Any = classmethod((original or PreTrainedModel._from_config).__func__)
    with mock.patch.object(PreTrainedModel, "_from_config", plain):
        yield
