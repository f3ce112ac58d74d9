"""The second half of `rc.vjp`: a backward graph, with the values that the forward pass saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from refcomp.capture.state import Reaches
from refcomp.ir.graph import Graph, Value
from refcomp.ir.types import Kind
from refcomp.numpy_api.traced import Traced, integer
from refcomp.shapes.affine import Variable

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


@dataclass(eq=False)
class Backward:
    """What all the pullbacks of one specialisation share. It holds nothing of the trace."""

    graph: Graph  # takes the saved arrays, then a cotangent for each float result
    variables: list[Variable]  # its free ones
    named: list[Value]  # stand for the arrays that its hooks write to
    is_input: list[bool]  # of each saved array
    result: Any  # the result's tree, with a number for each leaf: that of its cotangent, or -1
    primals: Any  # the arguments' tree, with a number for each static part
    gradients: list[tuple[Kind, tuple[int, ...]]]  # the kind and the memory order of each
    compiled: Any = None  # for the runtime

    def pullback(self, sizes: tuple[int, ...], statics: tuple[Any, ...], *saved: Any) -> Any:
        return Pullback.concrete(self, sizes, statics, saved)


class Pullback:
    """`pullback(cotangent)` gives a gradient for each primal. It holds the primals by reference."""

    concrete: Callable[..., Pullback]  # the runtime's subclass

    def __init__(
        self, program: Backward, sizes: Sequence[int], statics: Sequence[Any], saved: Sequence[Any]
    ) -> None:
        self.program, self.sizes, self.statics, self.saved = program, sizes, statics, saved

    @property
    def saved_bytes(self) -> int:
        """What is held for the backward pass, the inputs aside."""
        kept = (x for x, is_input in zip(self.saved, self.program.is_input) if not is_input)
        return sum(x.size * x.dtype.itemsize for x in kept)


@dataclass(eq=False)
class TracedPullback(Reaches):
    tracer: Tracer
    program: Backward
    sizes: list[Any]
    statics: list[Any]  # what the classes in the arguments' tree keep besides their children
    saved: list[Any]  # the saved arrays, and then the named ones
    # For a saved input: its own stand-in, and how often that had been written when it was saved.
    originals: dict[int, tuple[Traced, int]] = field(default_factory=dict)

    __stands_for__ = Pullback

    def reached(self) -> Iterable[Any]:
        return *self.sizes, *self.statics, *self.saved, *(x for x, _ in self.originals.values())

    def __call__(self, cotangent: Any, /) -> Any:
        from refcomp.capture.gradients import call_pullback

        return call_pullback(self, cotangent)

    @property
    def saved_bytes(self) -> Any:
        kept = (x for x, is_input in zip(self.saved, self.program.is_input) if not is_input)
        return integer(self.tracer.recorder, sum(x.count * x.dtype.itemsize for x in kept))

    def to_return(self) -> list[Any]:
        saved = list(self.saved)
        for k, (original, writes) in self.originals.items():
            saved[k] = original if original.storage.writes == writes else saved[k]
        return saved
