"""The files that go with a model's weights: its tokenizer, processor and generation config."""

import collections
import functools
import json
import logging
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from torch import nn

from qexport.errors import InputError, printable
from qexport.sources import wrappers
from qexport.wire.disk import TokenizerFiles, names_in
from qexport.wire.quantized_files import read_json
from qexport.wire.saved_files import CONFIG_FILE, GENERATION_FILE, json_bytes, tokenizer_files_in

log = logging.getLogger(__name__)

Files = dict[str, Path | bytes]

_STOP = "eos_token_id"
_PROCESSOR = "processor_config.json"
# Not on the model, where it would be copied and pickled with it.
_given: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def remember_tokenizer(model: Any, tokenizer: object) -> None:
    """The one that `quantize` was given, which is the model's from then on."""
    if can_save(tokenizer):
        _given[_innermost(model)] = tokenizer


def remembered_tokenizer(model: Any) -> object:
    return _given.get(_innermost(model))


def can_save(tokenizer: object) -> bool:
    return callable(getattr(tokenizer, "save_pretrained", None)) and callable(
        getattr(tokenizer, "decode", None)
    )


def require_savable(tokenizer: object) -> None:
    if tokenizer is not None and not can_save(tokenizer):
        raise InputError(
            "tokenizer must be one of Transformers' tokenizers or processors, not"
            f" {tokenizer!r:.100}. Load one with AutoTokenizer.from_pretrained."
        )


def tokenizer_files(config: Any, generation_config: Any = None) -> Files:
    """The files in the folder that `config` was loaded from. Nothing is downloaded."""
    files: Files = {}
    if folder := folder_of(config):
        files |= tokenizer_files_in(folder, with_code=bool(getattr(config, "auto_map", None)))
    if not any(name.startswith("tokenizer") for name in files):
        log.info("No tokenizer was found beside %r.", config.name_or_path)
    if generation_config is not None:
        settings = json.loads(generation_config.to_json_string())
        if settings.get("_from_model_config") and GENERATION_FILE in files:
            derived = json.loads(generation_config.from_model_config(config).to_json_string())
            settings = _merged(_settings_in(files[GENERATION_FILE]), derived, settings)
        files[GENERATION_FILE] = _generation_bytes(settings)
    return files


def with_tokenizer(files: TokenizerFiles, tokenizer: object) -> TokenizerFiles:
    """`files`, with this tokenizer or processor in place of their own, if it can be saved."""
    if not can_save(tokenizer):
        return files
    base = files.base if isinstance(files, _OnDemand) else files
    return _OnDemand(base, functools.partial(_with_tokenizer, base, tokenizer))


def folder_of(config: Any) -> Path | None:
    name = config.name_or_path
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name)
    try:
        found = try_to_load_from_cache(
            name, CONFIG_FILE, revision=getattr(config, "_commit_hash", None)
        )
    except ValueError:  # a folder that is gone, which is no name on the hub either
        return None
    return Path(found).parent if isinstance(found, str) else None


class _OnDemand(collections.UserDict[str, Path | bytes]):
    """Saving a tokenizer is slow, and most sends have no use for its files."""

    def __init__(self, base: TokenizerFiles, make: Callable[[], Files]) -> None:
        self.base, self._make = base, make

    @functools.cached_property
    def data(self) -> Files:  # type: ignore[override]
        return self._make()

    def copy(self) -> Files:  # type: ignore[override]
        return dict(self.data)


def _with_tokenizer(base: TokenizerFiles, tokenizer: Any) -> Files:
    try:
        with tempfile.TemporaryDirectory(prefix="qexport.tokenizer.") as name:
            tokenizer.save_pretrained(name)
            own = {it: Path(name, it).read_bytes() for it in names_in(Path(name))}
    except Exception as error:  # the tokenizers library raises no class of its own
        raise InputError(
            f"The {type(tokenizer).__name__} could not be saved: {error}. Check that"
            f" {printable(tempfile.gettempdir())} has room, or pass save another tokenizer=."
        ) from error
    is_processor = any(name.endswith(_PROCESSOR) for name in own)
    has_template = any(name.startswith("chat_template") for name in own)

    def stays(name: str) -> bool:
        if name.endswith(_PROCESSOR) or (name == "chat_template.json" and not has_template):
            return not is_processor
        return name == GENERATION_FILE or name.endswith(".py")

    files: Files = {name: it for name, it in base.items() if stays(name)}
    files |= {name: it for name, it in own.items() if not name.startswith(".")}
    stop = getattr(
        getattr(tokenizer, "tokenizer", None) if is_processor else tokenizer, _STOP, None
    )
    if stop is not None and GENERATION_FILE in files:
        settings = _settings_in(files[GENERATION_FILE])
        if stop not in _as_list(settings.get(_STOP)):
            files[GENERATION_FILE] = _generation_bytes(_also_stopping(settings, stop))
    return files


def _merged(stored: dict[str, Any], derived: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """`from_config` derives a generation config, which lacks the stop tokens of a chat model.

    So what the trainer has not set comes from its folder, as after `from_pretrained`.
    """
    settings = derived | stored | {key: it for key, it in own.items() if derived.get(key) != it}
    if own.get(_STOP) == derived.get(_STOP):
        settings = _also_stopping(settings, own.get(_STOP))
    return settings


def _also_stopping(settings: dict[str, Any], tokens: object) -> dict[str, Any]:
    had = _as_list(settings.get(_STOP))
    added = [token for token in _as_list(tokens) if token not in had]
    return settings | {_STOP: [*had, *added]} if added else settings


def _as_list(tokens: object) -> list[object]:
    return [] if tokens is None else list(tokens) if isinstance(tokens, list) else [tokens]


def _settings_in(content: Path | bytes) -> dict[str, Any]:
    try:
        return read_json(content) if isinstance(content, Path) else dict(json.loads(content))
    except InputError as error:  # Transformers loads the model without it too
        log.warning("The export goes without its settings. %s", error)
        return {}


def _generation_bytes(settings: dict[str, Any]) -> bytes:
    return json_bytes(dict(sorted(settings.items())))


def _innermost(model: Any) -> nn.Module:
    from qexport.sources.megatron.chunks import bare_chunks, is_megatron

    return bare_chunks(model)[0] if is_megatron(model) else wrappers.unwrap(model)
