"""Routines that stay NumPy's own, and are called from the compiled code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refcomp.custom import Definition
from refcomp.numpy_api.composing import Namespace

Function = Callable[..., Any]


def routine(name: str, body: Function, shape: Function, vjp: Function | None = None) -> Function:
    """A function of `xp` and the arguments. The rules are those of a custom op."""
    definition = Definition(name, body, None, frozenset(), False, shape, vjp)

    def call(xp: Namespace, *args: Any) -> Any:
        return xp.recorder.call_library(definition, *args)

    return call
