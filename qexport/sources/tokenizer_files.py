"""The files that go with a model's weights: its tokenizer, processor and generation config."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

log = logging.getLogger(__name__)

_PATTERNS = (
    "tokenizer*",
    "*.tiktoken",
    "*.model",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "*processor_config.json",
    "generation_config.json",
)


def tokenizer_files(config: Any, generation_config: Any = None) -> dict[str, Path | bytes]:
    """The files in the folder that `config` was loaded from. Nothing is downloaded."""
    files: dict[str, Path | bytes] = {}
    if folder := folder_of(config):
        files |= tokenizer_files_in(folder, with_code=bool(getattr(config, "auto_map", None)))
    if not any(name.startswith("tokenizer") for name in files):
        log.info("No tokenizer was found for %r, so the export has none.", config.name_or_path)
    if generation_config is not None:
        files["generation_config.json"] = generation_config.to_json_string().encode()
    return files


def tokenizer_files_in(folder: Path, with_code: bool) -> dict[str, Path]:
    patterns = (*_PATTERNS, "*.py") if with_code else _PATTERNS
    return {p.name: p for pattern in patterns for p in folder.glob(pattern) if p.is_file()}


def folder_of(config: Any) -> Path | None:
    name = config.name_or_path
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name)
    try:
        found = try_to_load_from_cache(
            name, "config.json", revision=getattr(config, "_commit_hash", None)
        )
    except ValueError:  # a folder that is gone, which is no name on the hub either
        return None
    return Path(found).parent if isinstance(found, str) else None
