"""Wording that the warnings and errors of training share."""


def listed(names: list[str]) -> str:
    """The first four names, and how many more there are."""
    shown = ", ".join(names[:4])
    return f"{shown} and {len(names) - 4} more" if len(names) > 4 else shown
