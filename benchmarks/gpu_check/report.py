"""The report, in Markdown."""

import shlex

from benchmarks.gpu_check.schedule import NOT_RUN, PASSED

_LONGEST_OUTPUT, _LONGEST_ERRORS = 400, 40  # lines


def has_failed(results):
    return any(it.counts and it.status != PASSED for it in results)


def render(results, *, notes, seconds, finished):
    verdict = "Unfinished" if not finished else "Failed" if has_failed(results) else "Passed"
    skipped = sum(it.status == NOT_RUN for it in results)
    lines = [
        "# qexport's GPU check",
        "",
        f"**{verdict}** after {seconds:.0f} s. Steps not run: {skipped} of {len(results)}.",
        "",
        *(line for note in notes for line in (note, "")),
        "| Step | Result | Seconds |",
        "|---|---|---|",
    ]
    for it in results:
        outcome = f"{it.status} ({it.note})" if it.note else it.status
        taken = "" if it.status == NOT_RUN else f"{it.seconds:.0f}"
        lines.append(f"| {it.step.name} | {outcome} | {taken} |")
    for it in results:
        if it.status != NOT_RUN:
            lines += _section(it)
    return "\n".join(lines) + "\n"


def _section(result):
    step = result.step
    lines = ["", f"## {step.name}", "", f"`{shlex.join(['python', *step.command[1:]])}`"]
    if output := _end_of(result.stdout, _LONGEST_OUTPUT):
        lines += ["", *(_markdown(output) if step.markdown else _fenced(output))]
    if result.status != PASSED and (errors := _end_of(result.stderr, _LONGEST_ERRORS)):
        lines += ["", "Standard error ends:", "", *_fenced(errors)]
    return lines


def _markdown(lines):
    """ModelOpt announces its extensions in the middle of a table."""
    return [it for it in lines if not it.startswith(("Loading extension", "Loaded extension"))]


def _end_of(text, count):
    lines = text.strip("\n").splitlines()
    return lines if len(lines) <= count else [f"[{len(lines) - count} lines]", *lines[-count:]]


def _fenced(lines):
    return ["````text", *lines, "````"]
