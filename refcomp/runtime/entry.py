"""The Python function that serves one specialisation: guards, the run, and building the result.

It is generated as straight-line code, which costs about 40 ns for each guard.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from refcomp.capture.capture import Capture
from refcomp.capture.replay import take_kept
from refcomp.capture.results import OUTPUTS
from refcomp.capture.sources import Guard, Script, Source
from refcomp.emitter import Executable
from refcomp.runtime.array_guards import gathered
from refcomp.runtime.devices import to_device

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
    run = script.name(executable.run)
    devices = {value.type.device for value in captured.graph.inputs} - {"cpu"}
    salvage = functools.partial(_replay_after_error, script.sequel(), min(devices, default=None))
    script.bind(OUTPUTS, f"{run}({arguments})")
    if captured.changes_on_errors:
        handler = f"except BaseException: {script.name(salvage)}(locals()); raise"
        script.lines = [f"try: {script.lines[0]}", handler]
    result = script.name(captured.result)
    script.run(captured.changes)
    script.lines.append(f"return {result}")
    # A source that cannot be read any more, such as a deleted global, is a failed guard too.
    lines = ["try:", *("    " + line for line in guarded), f"except Exception: return {miss}"]
    return _function(script, lines + script.lines)


def _replay_after_error(before_run: Script, device: str | None, variables: dict[str, Any]) -> None:
    statements, arrays = take_kept()
    outputs = [to_device(x, device) if device and x.ndim else x for x in arrays]
    script = before_run.sequel()
    script.bind(OUTPUTS, script.name(outputs))
    script.run(statements)
    exec("\n".join(script.lines), script.namespace | variables)


def read(sources: Sequence[Source], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Their values in this call, and what must stay alive while those are used."""
    script = Script()
    names = ", ".join(map(script.name, sources))
    return _function(script, [*script.lines, f"return [{names}], locals()"])(args, kwargs)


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
