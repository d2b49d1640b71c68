"""Parts an error from qexport's frames, whose variables would keep buckets in GPU memory."""

import traceback
from types import TracebackType

from qexport.errors import QExportError


def drop_frames(error: BaseException) -> None:
    """Of `error` and its causes. One that is not qexport's own keeps its traceback as a note."""
    waiting, seen = [error], set()
    while waiting:
        each = waiting.pop()
        seen.add(id(each))
        waiting += [it for it in (each.__cause__, each.__context__) if it and id(it) not in seen]
        if _is_below_qexport(each.__traceback__):
            if not isinstance(each, QExportError):
                each.add_note("".join(["Raised at:\n", *traceback.format_tb(each.__traceback__)]))
            each.__traceback__ = None


def _is_below_qexport(found: TracebackType | None) -> bool:
    """A frame keeps its callers too. An error that the trainer was handling has none of ours."""
    frames = [frame for frame, _ in traceback.walk_tb(found)]
    callers = [frame for frame, _ in traceback.walk_stack(frames[0])] if frames else []
    return any(str(it.f_globals.get("__name__")).startswith("qexport.") for it in frames + callers)
