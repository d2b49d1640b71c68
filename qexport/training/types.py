"""The types that the public calls of training take."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from torch import nn

AnyModel = nn.Module | Sequence[nn.Module]
"""A module inside any wrappers, or Megatron's list of virtual-pipeline chunks."""
Model = TypeVar("Model", bound=AnyModel)

ForwardLoop = Callable[[Any], object]
"""ModelOpt's `forward_loop(model)`."""
Calibration = str | os.PathLike[str] | Iterable[object] | ForwardLoop
"""A file, or a list of files, rows, texts or token ids, a table, a data set, or a loop."""


class Tokenizer(Protocol):
    """What calibration calls on one of Transformers' tokenizers or processors."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any: ...
