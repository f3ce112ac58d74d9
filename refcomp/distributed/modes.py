"""What differs between running now and being traced. The rest of this package is written once."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp import trees
from refcomp.capture import collectives, parts
from refcomp.capture.intrinsics import INTRINSICS
from refcomp.errors import Location, RefcompError
from refcomp.ir import ops
from refcomp.ir.types import Kind, is_supported
from refcomp.numpy_api.traced import as_array, concrete, new
from refcomp.runtime.devices import DeviceArray, is_foreign
from refcomp.shapes.affine import Shape

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_LIBRARIES = tuple(os.path.dirname(x.__file__ or "") + os.sep for x in (trees, np))


def is_on_device(x: Any) -> bool:
    return isinstance(x, DeviceArray) or is_foreign(x)


def callers_line() -> Location | None:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not (code := frame.f_code).co_filename.startswith(_LIBRARIES):
            return Location(code.co_filename, line, code.co_name)
    return None


class Now:
    def opened(self, tree: Any) -> trees.Opened | None:
        return trees.opened(tree)

    def with_children(self, tree: Any, children: dict[Any, Any], static: Any) -> Any:
        return trees.with_children(tree, children, static)

    def setting(self, x: Any) -> Any:
        return x

    def array(self, x: Any) -> Any:
        is_array = isinstance(x, np.generic | int | float | complex) or type(x) is np.ndarray
        if not (is_array and is_supported((array := np.asarray(x)).dtype)):
            what = f"array of {x.dtype}" if type(x) is np.ndarray else type(x).__name__
            raise RefcompError(
                f"This {what} cannot be sent.", "Pass arrays or numbers, in any tree."
            )
        return array

    def shape(self, array: Any) -> Shape:
        return tuple(array.shape)

    def exchange(self, op: ops.Collective, arrays: list[Any], shapes: list[Shape]) -> list[Any]:
        results = op.evaluate(*arrays, location=callers_line())
        return [x if x.ndim else x[()] for x in results]

    def mapped(self, function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
        """The tree of `function(path, leaf)`. None stays, and a class may ask to be a leaf."""
        if tree is None:
            return None
        if (found := self.opened(tree)) is None or trees.is_sharded(found[0]):
            return function(path, tree)
        _, children, static = found
        made = {k: self.mapped(function, x, f"{path}[{k!r}]") for k, x in children.items()}
        return self.with_children(tree, made, static)


class Tracing(Now):
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer

    def opened(self, tree: Any) -> trees.Opened | None:
        return parts.opened(self.tracer, tree)

    def with_children(self, tree: Any, children: dict[Any, Any], static: Any) -> Any:
        return parts.closed(self.tracer, self.tracer.type_of(tree), children, static)

    def setting(self, x: Any) -> Any:
        return concrete(x)

    def array(self, x: Any) -> Any:
        return as_array(self.tracer.recorder, x)

    def shape(self, array: Any) -> Shape:
        return tuple(array.sizes)

    def exchange(self, op: ops.Collective, arrays: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        results = collectives.record(self.tracer, op, [x.term for x in arrays], shapes)
        return [new(x, kind=Kind.ARRAY if x.shape else Kind.SCALAR) for x in results]


def traced_as(plain: Callable[..., Any]) -> Callable[[Any], Any]:
    """The function that this decorates takes the tracer, and stands in for `plain`."""
    return lambda function: INTRINSICS.setdefault(plain, function)
