"""How a program hands its result to the test that runs it."""

import json
import sys
from pathlib import Path


def hand_back(result):
    """The program's first argument is its folder."""
    partial = Path(sys.argv[1], "partial")
    partial.write_text(json.dumps(result))
    partial.rename(partial.with_name("result"))
