"""The Python function that serves one specialisation: guards, the run, and building the result.

It is generated as straight-line code, which costs about 40 ns for each guard.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from refcomp.capture.capture import Capture
from refcomp.capture.results import OUTPUTS
from refcomp.capture.sources import Guard, Script, Source
from refcomp.emitter import Executable
from refcomp.runtime.array_guards import gathered

MISS: Any = object()
Entry = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def build_entry(captured: Capture, inputs: Sequence[Source], executable: Executable) -> Entry:
    """A function of `(args, kwargs)` that gives the result, or MISS if a guard fails."""
    script = Script()
    miss = script.name(MISS)
    conditions = [guard.condition for guard in captured.guards]
    if executable.array_test:
        conditions = list(gathered(conditions, executable.array_test))
    for condition in map(script.expression, conditions):
        script.lines.append(f"if not ({condition}): return {miss}")
    arguments = ", ".join(map(script.name, inputs))
    guarded, script.lines = script.lines, []
    script.bind(OUTPUTS, f"{script.name(executable.run)}({arguments})")
    script.lines.append(f"return {script.name(captured.result)}")
    # A source that cannot be read any more, such as a deleted global, is a failed guard too.
    lines = ["try:", *("    " + line for line in guarded), f"except Exception: return {miss}"]
    return _function(script, lines + script.lines)


def failed_guard(
    guards: Sequence[Guard], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Guard | None:
    script = Script()
    for position, guard in enumerate(guards):
        script.lines.append(f"position = {position}")
        condition = script.expression(guard.condition)
        script.lines.append(f"if not ({condition}): return position")
    lines = ["try:", *("    " + line for line in script.lines), "except Exception: return position"]
    found = _function(script, lines)(args, kwargs)
    return None if found is None else guards[found]


def _function(script: Script, lines: list[str]) -> Entry:
    text = "\n    ".join(["def entry(args, kwargs):", *lines])
    exec(compile(text, "<refcomp>", "exec"), script.namespace)
    entry: Entry = script.namespace["entry"]
    return entry
