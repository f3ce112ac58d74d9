"""An array that is one of several, depending on the branches that were taken.

It is held as a copy. If it may be one of the caller's arrays, an integer says at run time whether
it is, so that a write reaches that array too, and returning it returns that array.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from refcomp.errors import RefcompError
from refcomp.ir.steps import Slice, Steps, extend, view_layout
from refcomp.numpy_api.complex_parts import Part
from refcomp.numpy_api.recorder import Region
from refcomp.numpy_api.traced import StaleCopy, Storage, Traced
from refcomp.shapes.affine import Size
from refcomp.shapes.environment import Relation

Link: TypeAlias = tuple[Storage, Steps]  # a view of an input


@dataclass(eq=False, kw_only=True)
class Chosen(Storage):
    links: dict[Link, Size] = field(default_factory=dict)  # each with 1 if it is that, or else 0
    is_loose: bool = False  # it may also be a view of an input that no link describes
    is_fragile: bool = False  # it may be read-only

    def before_write(self, view: Traced, write: Callable[[Traced], None]) -> set[Storage]:
        recorder = view.recorder
        if self.is_loose:
            raise StaleCopy("writes to")
        if self.is_fragile:
            raise RefcompError(
                "This line writes to an array that is read-only on some runs.",
                "Use .copy() where the array is chosen.",
            )
        stale = {alias for alias in self.aliases if not alias.is_input}
        for link, flag in self.links.items():
            steps = through_link(link, view)
            if steps is None or not link[0].is_writeable():
                raise StaleCopy("writes to")
            holds = recorder.relation_term(Relation(flag, "!=", 0))
            with recorder.inside(region := Region()):
                write(Traced(recorder, link[0]).through(*steps))
            recorder.add_branch(holds, [(region, []), (Region(), [])])
            link[0].writes += 1
        return stale


def through_link(link: Link, view: Traced) -> Steps | None:
    """The steps from the input to what `view` shows of the copy, if strides can describe them."""
    (storage, steps), shape = link, view.storage.layout.shape
    whole = Slice(shape, (0,) * len(shape), (1,) * len(shape))
    chain = extend(storage.layout.shape, steps, (whole, *view.steps))
    return chain if view_layout(storage.layout, chain) else None


def links_of(x: Traced) -> tuple[dict[Link, Size], bool]:
    """The views of inputs that `x` may be, and whether there may be others."""
    storage = x.storage
    if storage.is_input:
        return {(storage, x.steps): 1}, False
    if not isinstance(storage, Chosen):
        return {}, isinstance(storage, Part) and any(x.is_input for x in storage.aliases)
    if not x.steps:
        return storage.links, storage.is_loose
    found = {(link[0], through_link(link, x)): flag for link, flag in storage.links.items()}
    usable = {(base, steps): flag for (base, steps), flag in found.items() if steps is not None}
    return usable, storage.is_loose or len(usable) < len(storage.links)
