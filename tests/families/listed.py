"""The families that are swept, and what the manual says is refused."""

import re
from pathlib import Path

FAMILIES = (Path(__file__).parent / "families.txt").read_text().split()
MANUAL = (Path(__file__).parents[2] / "docs/families.md").read_text()
# The words that the error has, by the family and the step that refuses it.
REFUSED = {
    (family, step): words
    for family, step, words in re.findall(r'\n\| `(\S+)` \| (\w+) \| "(.+?)"', MANUAL)
}
