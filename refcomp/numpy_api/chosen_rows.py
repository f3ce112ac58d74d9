"""`a[i]` for an integer that is computed at run time, of which NumPy gives a view."""

from __future__ import annotations

from dataclasses import dataclass

from refcomp.ir import ops
from refcomp.ir.layout import Layout
from refcomp.ir.terms import Term
from refcomp.ir.types import Kind
from refcomp.numpy_api.keys import Advanced
from refcomp.numpy_api.traced import Storage, Traced, new


@dataclass(eq=False, kw_only=True)
class ChosenRow(Storage):
    """A gathered copy that is scattered back after a write to it.

    It is gathered again after any other write, since arguments may overlap. Where that write was
    to other memory, the two gathers are equal and become one.
    """

    parent: Traced  # with the indexed axes first
    indices: list[Traced]
    writes_seen: int

    def is_writeable(self) -> bool:
        return self.parent.is_writeable()

    def before_read(self) -> None:
        recorder = self.parent.recorder
        if self.writes_seen != recorder.writes:
            self.writes_seen = recorder.writes
            row = recorder.emit(ops.Gather(), self.parent.term, *(i.term for i in self.indices))
            recorder.add_effect(ops.Write(), self.root, row.value)

    def after_write(self) -> None:
        self.parent.write(Term(self.parent.recorder, self.root), *(i.term for i in self.indices))
        self.writes_seen = self.parent.recorder.writes


def chosen_row(key: Advanced, gathered: Term) -> Traced:
    parent, recorder, count = key.view, key.view.recorder, len(key.indices)
    layout = Layout(parent.shape[count:], parent.layout.strides[count:])
    indices = [new(index, kind=Kind.SCALAR) for index in key.indices]
    root = recorder.claim(gathered, layout)
    storage = ChosenRow(root, layout, parent=parent, indices=indices, writes_seen=recorder.writes)
    return Traced(recorder, storage)
