"""The Python side of a call: from arrays to the body's arguments, and from its result to arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from refcomp import trees
from refcomp.capture.patterns import Inner, built, filled, slots
from refcomp.capture.targets import contents_of
from refcomp.custom import Definition
from refcomp.errors import RefcompError
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.ops.calls import Callee, Slot
from refcomp.ir.types import Array, Kind, Type
from refcomp.shapes.affine import Size


class Python(Callee):
    """`body(*arguments)`. It holds no stand-in, since it outlives the trace.

    The operands are the contents of the slots, and then `unseen`, which only the rules use.
    """

    def __init__(
        self,
        definition: Definition,
        arguments: tuple[Any, ...],
        results: Any,
        unseen: Sequence[Value] = (),
    ) -> None:
        self.definition, self.arguments, self.results = definition, arguments, results
        self.name, self.is_effectful = definition.name, definition.is_effectful
        own = [slot for x in arguments for slot in slots(x)]
        self.unseen, self.kinds = unseen, [x.kind for x in own] + [x.type.kind for x in unseen]
        self._scalars = [slot for slot in own if slot.kind is not Kind.ARRAY]
        if not any(type(x) is Inner for x in arguments):
            self.plain = definition.body, arguments

    def __call__(self, arrays: list[Array]) -> Sequence[Any]:
        given: list[Any] = arrays.copy()
        for slot in self._scalars:
            x = given[slot.number]
            given[slot.number] = x.item() if slot.kind is Kind.PYTHON else x[()]
        return self.flattened(self._with_trees(given))

    def _with_trees(self, given: list[Any]) -> Any:
        """The body gets new containers, so the caller would miss a change to one."""
        made = []

        def closed(cls: type, children: dict[Any, Any], static: Any) -> Any:
            tree = trees.closed(cls, children, static)
            own = vars(tree) if dataclasses.is_dataclass(cls) and cls.__dictoffset__ else tree
            if isinstance(own, list | dict):
                made.append((own, contents_of(own)))
            return tree

        result = self.definition.body(*(filled(x, given, closed) for x in self.arguments))
        if any(list(map(id, contents_of(x))) != list(map(id, before)) for x, before in made):
            raise RefcompError(
                f"The op {self.name} changes a list, a dict or an object that it is passed.",
                "Return the new values, or write into the arrays.",
            )
        return result

    def flattened(self, result: Any) -> list[Array]:
        if type(result) is np.ndarray and type(self.results) is Slot:
            return [result]
        return self._arrays(result, self.results)

    def _arrays(self, x: Any, like: Any) -> list[Array]:
        if x is None and like is None:
            return []
        if type(like) is Slot and (
            type(x) is np.ndarray or isinstance(x, np.generic | int | float | complex)
        ):
            return [np.asarray(x)]
        if type(like) is Inner and type(x) is like.cls and (found := trees.opened(x)):
            if list(found[1]) == list(like.children):
                self._require_static(found[2], like)
                pairs = zip(found[1].values(), like.children.values())
                return [leaf for pair in pairs for leaf in self._arrays(*pair)]
        declared = "an array" if type(like) is Slot else built(like, _shown, _shown_node)
        raise RefcompError(
            f"The op {self.name} returns a {type(x).__name__} "
            f"where its shape rule says {declared}.",
            "Give it a rule with def_shape, of the same structure and order as its result.",
        )

    def _require_static(self, static: Any, like: Inner) -> None:
        """The program was traced with the rule's."""
        if static is None and like.static is None:
            return
        declared = built(like.static, lambda x: x, trees.closed)
        ours, theirs = map(trees.tree_leaves, (static, declared))
        if len(ours) != len(theirs) or not all(
            x is y or np.array_equal(x, y) for x, y in zip(ours, theirs)
        ):
            raise RefcompError(
                f"The op {self.name} returns a {like.cls.__name__} with {static!r} "
                f"where its shape rule says {declared!r}.",
                "Let the rule give the same for all that is not an array.",
            )

    def pullback(self, node: Node, types: Sequence[Type]) -> Graph:
        from refcomp.capture import op_rules

        return op_rules.pullback(self, node, types)

    def batched(self, node: Node, length: Size, is_batched: Sequence[bool]) -> Graph | None:
        from refcomp.capture import op_rules

        return op_rules.batched(self, node, length, is_batched)


def _shown(x: Any) -> Any:
    return "array" if type(x) is Slot else x


def _shown_node(cls: type, children: dict[Any, Any], static: Any) -> Any:
    return trees.closed(cls, children, None) if cls in (tuple, list, dict) else cls.__name__
