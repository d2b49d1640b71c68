"""What the first release wrote, said and offered. `record.py` made the files with its code."""

import hashlib
import json
from pathlib import Path

import torch

FILES = Path(__file__).parent / "files"


def lines(name):
    return [json.loads(line) for line in (FILES / name).read_text().splitlines()]


def digests(tensors):
    return {
        name: hashlib.sha256(it.reshape(-1).view(torch.uint8).numpy().tobytes()).hexdigest()[:16]
        for name, it in dict(tensors).items()
    }
