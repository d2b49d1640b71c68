"""Turns calibration data of any kind into a `forward_loop(model)`."""

import collections
import contextlib
import functools
import inspect
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from qexport.arguments import did_you_mean
from qexport.errors import InputError
from qexport.sources.megatron.chunks import is_megatron
from qexport.training import megatron_forward, sharded
from qexport.training.loaders import tables
from qexport.training.loaders.rows import Chat, Sample, Tokens, read_rows, to_sample
from qexport.training.loaders.textfiles import files_beside
from qexport.training.types import Calibration, ForwardLoop, Tokenizer

MAX_TOKENS = 2048
"""A text is truncated to this many tokens, or to the model's context. Token ids never are."""
MAX_IDS = 1 << 17
"""A row of token ids may have this many, or fill the model's context if that is longer."""

_FILE = re.compile(r"(\S+|[/~].*)\.(jsonl?(\.gz)?|parquet|parq|pq)", re.IGNORECASE)
_NOT_NUMBERS = (TypeError, ValueError, RuntimeError, OverflowError)
_Samples = Callable[[], Iterable[tuple[str, Sample]]]


class TokenBounds(NamedTuple):
    """What a model takes: ids below `vocabulary`, and so many tokens of a text and in a row."""

    vocabulary: int | None
    text: int
    row: int

    @classmethod
    def of(cls, model: Any) -> "TokenBounds":
        """`model` is a module, or anything with a `config`."""
        vocabulary = _setting(model, "vocab_size") or getattr(model, "vocab_size", None)
        context = _setting(model, "max_position_embeddings")
        row = max(context or getattr(model, "max_sequence_length", None) or 0, MAX_IDS)
        if context and isinstance(model, nn.Module) and _learnt_positions(model):
            row = context
        return cls(vocabulary, min(MAX_TOKENS, context or MAX_TOKENS), row)


def check_rows(calibration: Calibration, bounds: TokenBounds | None) -> None:
    """What can be found before a model and its tokenizer are loaded."""
    for place, sample in _samples(calibration)():
        if bounds is not None and isinstance(sample, Tokens):
            collections.deque(_batches(place, sample, bounds), maxlen=0)


def forward_loop(
    model: nn.Module, calibration: Calibration | None, tokenizer: Tokenizer | None = None
) -> ForwardLoop | None:
    """A loop that can run many times.

    The rows' form is checked here, and their tokens before the loop's first forward pass: a recipe
    that never runs the loop needs no tokenizer.
    """
    if calibration is None or callable(calibration):
        return calibration
    samples = _samples(calibration)
    kinds = {type(sample) for _, sample in samples() if sample != ""}
    if not kinds:
        what = calibration if isinstance(calibration, str | os.PathLike) else "The calibration data"
        raise InputError(f"{what} has no rows to calibrate on.")

    @functools.cache
    def find_tokenizer() -> Tokenizer:
        return _own_tokenizer(model) if tokenizer is None else tokenizer

    bounds = TokenBounds.of(model)

    def batches() -> Iterator[Tensor]:
        for place, sample in samples():
            if not isinstance(sample, Tokens):
                sample = Tokens(_tokenize(place, sample, find_tokenizer(), bounds.text))
            yield from _batches(place, sample, bounds)

    @functools.cache
    def check_tokens() -> None:
        collections.deque(batches(), maxlen=0)

    def loop(model: nn.Module) -> None:
        check_tokens()
        call, left, last = _caller(model), batches(), None
        together = not is_megatron(model) and sharded.is_sharded(model)
        while True:
            ids = next(left, None)
            if ids is None and last is None:
                raise InputError("The calibration data has no tokens.")
            more = ids is not None
            if not (sharded.on_any_rank(more, model) if together else more):
                return
            # A sharded model's pass is collective, so a rank that has run out repeats its last.
            last = last if ids is None else ids
            call(cast(Tensor, last))

    return loop


def _samples(calibration: Any) -> _Samples:
    name = "calibration"
    if isinstance(calibration, Sequence) and calibration and all(map(_names_a_file, calibration)):
        files = [_samples(each) for each in calibration]
        return lambda: itertools.chain.from_iterable(each() for each in files)
    if isinstance(calibration, str | os.PathLike):
        path = _file(calibration)
        if not tables.is_parquet(path):
            return functools.partial(read_rows, path)
        name, calibration = str(path), tables.read_parquet(path)
    elif (table := tables.rows_of(calibration)) is not None:
        calibration = table
    elif isinstance(calibration, np.ndarray) and calibration.dtype.kind in "OUT":
        calibration = calibration.tolist()
    elif isinstance(calibration, Mapping) or hasattr(calibration, "__array__"):
        calibration = [calibration]
    if not isinstance(calibration, Iterable):
        raise InputError(
            "calibration must be a .jsonl or .parquet path, a data set, a data frame, texts, "
            f"tensors of token ids or a forward_loop(model), not {type(calibration).__name__}."
        )
    rows = list(calibration) if isinstance(calibration, Iterator) else calibration

    def samples() -> Iterator[tuple[str, Sample]]:
        for index, row in enumerate(rows):
            place = f"{name}[{index}]"
            yield place, to_sample(place, row)

    return samples


def _names_a_file(row: object) -> bool:
    """RL configs list their files, and such a list would pass for texts."""
    return isinstance(row, os.PathLike) or (isinstance(row, str) and bool(_FILE.fullmatch(row)))


def _file(name: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        hint = (
            did_you_mean(path, files_beside(path, "*.[jJpP]*"))
            or " To give texts, put them in a list."
        )
        cause = "is not a regular file" if os.path.exists(path) else "does not exist"
        raise InputError(f"The calibration file {str(path)[:200]!r} {cause}.{hint}")
    return path


def _own_tokenizer(model: nn.Module) -> Tokenizer:
    missing = InputError(
        "Calibration texts need a tokenizer, and none was found beside the model; pass tokenizer=."
    )
    if not (source := getattr(model, "name_or_path", None)):
        raise missing
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source, local_files_only=True)
    except Exception as error:
        raise missing from error
    # Without its files, Transformers may make a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise missing
    return tokenizer


def _tokenize(place: str, sample: str | Chat, tokenizer: Tokenizer, longest: int) -> list[int]:
    if isinstance(sample, Chat):
        asks = sample.messages[-1]["role"] != "assistant"
        try:
            text = tokenizer.apply_chat_template(
                sample.messages, tokenize=False, add_generation_prompt=asks
            )
        except Exception as error:
            raise InputError(
                f"{place}: the tokenizer's chat template cannot render these messages: {error}"
            ) from error
    else:
        text = sample
    if not text:
        return []
    # No token is this long in practice, and tokenizing megabytes to drop them takes seconds.
    text = text[: 64 * longest]
    special = not isinstance(sample, Chat)  # a template writes its own
    return list(tokenizer(text=text, add_special_tokens=special)["input_ids"])[:longest]


def _batches(place: str, sample: Tokens, bounds: TokenBounds) -> Iterator[Tensor]:
    """int64 [rows, tokens] without padding, which would count towards the amax."""
    wrong = InputError(f"{place}: expected a text, or integer token ids of one or two dimensions.")
    try:
        ids = _tensor(sample.ids)
    except _NOT_NUMBERS as error:
        raise wrong from error
    mask = None if sample.mask is None else _mask(place, sample.mask)
    if ids.numel() == 0:
        return
    if ids.is_floating_point() or ids.dtype == torch.bool or ids.ndim not in (1, 2):
        raise wrong
    if mask is not None and mask.shape != ids.shape:
        raise InputError(f"{place}: attention_mask has another shape than input_ids.")
    ids = torch.atleast_2d(ids.long())
    if mask is None or mask.all():
        batches = [ids]
    else:
        rows = zip(ids, torch.atleast_2d(mask).to(ids.device), strict=True)
        batches = [row[keep][None] for row, keep in rows if keep.any()]
    for batch in batches:
        if batch.shape[1] > bounds.row:
            raise InputError(
                f"{place}: the row has {batch.shape[1]:,} token ids, and this model's limit is "
                f"{bounds.row:,}. Split it into rows of about {bounds.text:,}."
            )
        low, high = map(int, batch.aminmax())
        if low < 0 or (bounds.vocabulary is not None and high >= bounds.vocabulary):
            raise InputError(
                f"{place}: the token id {low if low < 0 else high} is outside the model's "
                "vocabulary; use the model's own tokenizer."
            )
        yield batch


def _mask(place: str, values: Any) -> Tensor:
    with contextlib.suppress(*_NOT_NUMBERS):
        if (mask := _tensor(values)).isfinite().all():
            return mask.bool()
    raise InputError(f"{place}: attention_mask must hold 1 for a token and 0 for padding.")


def _tensor(values: Any) -> Tensor:
    """Arrays from Arrow are read-only, which torch warns of unless it copies them."""
    return torch.tensor(values) if isinstance(values, np.ndarray) else torch.as_tensor(values)


def _caller(model: nn.Module) -> Callable[[Tensor], Any]:
    if is_megatron(model):
        return megatron_forward.caller(model)
    embeddings = (each.weight for each in model.modules() if isinstance(each, nn.Embedding))
    device = next(embeddings, next(model.parameters())).device
    if device.type == "meta":  # offloaded: the model's hooks move its inputs
        device = torch.device("cpu")
    # A peft model takes any keyword and hands it on.
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    parameters = inspect.signature(inner.forward).parameters
    required = {name for name, each in parameters.items() if each.default is each.empty}
    uncached = "use_cache" in parameters or _setting(model, "use_cache") is not None

    def call(ids: Tensor) -> Any:
        ids = ids.to(device)
        options: dict[str, Any] = {"use_cache": False} if uncached else {}
        if "position_ids" in required:
            options["position_ids"] = torch.arange(ids.shape[1], device=device).expand_as(ids)
        if "attention_mask" in required:
            options["attention_mask"] = None
        return (
            model(input_ids=ids, **options) if "input_ids" in parameters else model(ids, **options)
        )

    return call


def _learnt_positions(model: nn.Module) -> bool:
    """Such a model fails past its context, where one with rotary positions goes on."""
    context, vocabulary = (_setting(model, it) for it in ("max_position_embeddings", "vocab_size"))
    sizes = (it.num_embeddings for it in model.modules() if isinstance(it, nn.Embedding))
    found = any(0 <= size - context <= 2 and size != vocabulary for size in sizes)  # OPT has 2 more
    return found and not _setting(model, "rope_parameters")


def _setting(model: Any, name: str) -> Any:
    config: Any = getattr(model, "config", None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()
    return getattr(config, name, None)
