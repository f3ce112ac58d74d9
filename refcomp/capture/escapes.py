"""Arrays that leave a transformed function in an object, a closure or a variable around it.

The program's stand-ins for them are kept, and pointed at the outputs of the transformed graph. So
whatever holds one goes on holding it, and views of one array still share their memory.
"""

from __future__ import annotations

from collections.abc import Iterable

from refcomp.capture.state import held_by
from refcomp.ir import ops
from refcomp.ir.graph import sizes_in
from refcomp.ir.terms import Term
from refcomp.numpy_api.recorder import Recorder, Region
from refcomp.numpy_api.traced import HostScalar, RunTimeInt, Storage, Traced, may_be_same, new


def arrays_in(*roots: object) -> list[Traced]:
    """The arrays and the run-time numbers that these hold, however deeply."""
    found = {id(x): x for x in held_by(roots) if isinstance(x, Traced)}
    return [x for x in found.values() if not isinstance(x, HostScalar)]


class Escapes:
    def __init__(self, recorder: Recorder, region: Region, held: Iterable[Traced]) -> None:
        """Made inside the region, at its end."""
        self.recorder = recorder
        self.views: list[Traced] = []  # these are taken again outside
        self.copied: list[Traced] = []  # these cannot be: they depend on the region's data
        inner: dict[Storage, None] = {}
        for x in held:
            if isinstance(x, RunTimeInt):
                self.copied += [x] * region.defines(x.as_size())
            elif x.storage.root in recorder.stale or x.term.value not in region.defined:
                continue
            elif region.defines(*sizes_in(x.steps)) or (
                x.steps and region.defines(*x.storage.layout.shape)
            ):
                self.copied.append(x)
            else:
                self.views.append(x)
                if x.storage.root in region.defined:
                    inner[x.storage] = None
        self.bases = list(inner)
        self.outputs = [*(x.root for x in self.bases), *(x.term.value for x in self.copied)]

    def redirect(self, outputs: Iterable[Term]) -> None:
        recorder, given = self.recorder, iter(outputs)
        moved = {old: self._moved(old, next(given)) for old in self.bases}
        for old, storage in moved.items():
            may_be_same(recorder, storage, {moved.get(x, x) for x in old.aliases})
        for x in self.views:
            base = Traced(recorder, moved.get(x.storage, x.storage))
            x.become(base.through(*x.steps) if x.is_view else base)
        for x, term in zip(self.copied, given):
            made = new(term.emit(ops.Copy(), term), kind=x.kind, order=x.layout.order)
            if not isinstance(x, RunTimeInt):
                shared = {x.storage, *x.storage.aliases}
                may_be_same(recorder, made.storage, {moved.get(each, each) for each in shared})
                made.storage.has_sure_layout = False
            x.become(made)

    def _moved(self, old: Storage, term: Term) -> Storage:
        copy = term.emit(ops.Copy(), term)
        storage = new(copy, kind=old.root.type.kind, order=old.layout.order).storage
        storage.writes, storage.has_sure_layout = old.writes, old.has_sure_layout
        return storage
