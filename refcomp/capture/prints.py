"""`print` and `rc.debug_print`, which are left to Python at run time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from refcomp import custom
from refcomp.capture.callouts import call_python, snapshot
from refcomp.capture.objects import Instance
from refcomp.errors import RefcompError

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


class Text(NamedTuple):
    """An f-string that is yet to be formatted: `(value, conversion, format)` for each part."""

    parts: tuple[tuple[Any, int, str], ...]

    def __str__(self) -> str:
        return "".join(format(converted(x, conversion), spec) for x, conversion, spec in self.parts)


def converted(x: Any, conversion: int) -> Any:
    """After the `!r`, `!s` or `!a` of an f-string, as `ast` numbers them. -1 is for none."""
    convert = {ord("r"): repr, ord("s"): str, ord("a"): ascii}.get(conversion)
    return convert(x) if convert else x


def snapshots(x: Any) -> Any:
    """A later part of the f-string may write to these arrays."""
    if type(x) is dict:
        return {key: snapshots(item) for key, item in x.items()}
    return type(x)(map(snapshots, x)) if type(x) in (tuple, list) else snapshot(x)


def _effect(tracer: Tracer, name: str, body: Callable[..., None], args: Any, kwargs: Any) -> None:
    definition = custom.effect(name, lambda args, kwargs: body(*args, **kwargs))
    call_python(tracer, definition, (args, kwargs))


def print_(tracer: Tracer, /, *args: Any, file: Any = None, **kwargs: Any) -> None:
    if isinstance(file, Instance) and file._source:
        tracer.outside.guard("{} is {}", file._source, file._real)
        file = file._real
    elif file is not None:
        raise RefcompError(
            "print's file must come from outside the compiled function.", "Pass it in."
        )
    _effect(tracer, "print", functools.partial(print, file=file), args, kwargs)


def debug_print(tracer: Tracer, /, *args: Any, **kwargs: Any) -> None:
    _effect(tracer, "debug_print", custom.debug_print, args, kwargs)
