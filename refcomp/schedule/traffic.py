"""What each step reads and writes, and which of the user's lines it runs. For reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias

from refcomp.errors import Location
from refcomp.ir.types import short_name
from refcomp.schedule.loops import Buffer, Load, Loop, Role, Store, statements, symbols
from refcomp.schedule.program import Callout, Invocation, Launch, Place, Product
from refcomp.shapes.affine import Size, product, substitute

Work: TypeAlias = Launch | Product | Invocation | Callout


def as_traced(size: Size) -> Size:
    """An int, unless it depends on the data or on a loop."""
    return substitute(size, lambda atom: getattr(atom, "hint", None))


def accesses(step: Work) -> Iterator[tuple[Buffer, bool, Size]]:
    """Each buffer, whether it is written, and about how many of its elements are touched."""
    if isinstance(step, Launch):
        given = {own: x for own, (x, _) in zip(step.kernel.parameters, step.arguments)}
        touches = (x for x in statements(step.kernel.body) if isinstance(x, Load | Store))
        for own, is_store, index in {(x.buffer, isinstance(x, Store), x.index): 0 for x in touches}:
            if given[own].role is not Role.SCALAR:
                yield given[own], is_store, step.for_host(product(x.extent for x in symbols(index)))
    elif isinstance(step, Product):
        yield from ((x.buffer, False, _elements(x)) for x in (step.a, step.b))
        if step.is_read_later:
            yield step.c.buffer, True, _elements(step.c)
        later = accesses(step.epilogue) if step.epilogue else ()
        yield from (each for each in later if each[1] or each[0] is not step.c.buffer)
    else:
        places = step.places if isinstance(step, Callout) else step.arguments
        yield from ((x.buffer, x in step.written, _elements(x)) for x in places)


def _elements(place: Place) -> Size:
    return product(n for n, stride in zip(place.layout.shape, place.layout.strides) if stride != 0)


def bytes_moved(step: Work) -> int | None:
    """If each element is read once and written once. None if that depends on the data."""
    counts: Counter[tuple[Buffer, bool]] = Counter()
    for buffer, is_written, elements in accesses(step):
        if not isinstance(count := as_traced(elements), int):
            return None
        counts[buffer, is_written] += count
    return sum(
        (min(count, most) if isinstance(most := as_traced(x.size), int) else count)
        * x.dtype.itemsize
        for (x, _), count in counts.items()
    )


def lines_of(step: Work) -> list[Location]:
    found = {step.location}
    if isinstance(step, Launch):
        items = (x for x in statements(step.kernel.body) if not isinstance(x, Loop))
        found.update(x.location for x in items if x.location)
    elif isinstance(step, Product) and step.epilogue:
        found.update(lines_of(step.epilogue))
    return sorted(found, key=lambda line: (line.file, line.line))


def title_of(step: Work) -> str:
    if isinstance(step, Launch):
        return step.kernel.name
    if isinstance(step, Product):
        a, b = (list(map(as_traced, x.layout.shape)) for x in (step.a, step.b))
        later = f", then {step.epilogue.kernel.name}" if step.epilogue else ""
        return f"{short_name(step.a.buffer.dtype)}{_listed(a)} @ {_listed(b[-2:])}{later}"
    return step.op.name if step.op else "the rest of that call"


def _listed(sizes: list[Size]) -> str:
    return f"[{', '.join(map(str, sizes))}]"
