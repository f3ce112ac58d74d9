"""A kernel as text, and how that text becomes a Triton function."""

from __future__ import annotations

import functools
import importlib.util
import linecache
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refcomp.errors import RefcompError
from refcomp.runtime import cache
from refcomp.runtime.cuda.driver import INSTALL_THE_EXTRA

# The character that `struct` and NumPy both use for each type of scalar parameter.
_SCALAR_FORMATS = {
    "i1": "?", "u1": "?",
    "i8": "b", "i16": "h", "i32": "i", "i64": "q",
    "u8": "B", "u16": "H", "u32": "I", "u64": "Q",
    "fp16": "e", "fp32": "f", "fp64": "d",
}  # fmt: skip


@dataclass(frozen=True)
class KernelSource:
    """`text` defines the `@triton.jit` function `name`, with no imports or constexpr parameters.

    `signature` has Triton's type for each parameter, such as "*bf16" or "i64", and `aligned` the
    positions of those that are always divisible by 16.
    """

    name: str
    text: str
    signature: tuple[str, ...]
    aligned: frozenset[int]
    num_warps: int = 4
    num_stages: int = 1
    most_registers: int | None = None  # for each thread


def parameter_format(kind: str) -> str:
    if kind.startswith("*"):
        return "q"  # an empty array is at address 0, and a reversed view of it starts below that
    if kind not in _SCALAR_FORMATS:
        raise ValueError(f"A scalar parameter cannot be {kind}; pass a wider type and convert it")
    return _SCALAR_FORMATS[kind]


def stating_multiple(name: str, multiple: int) -> str:
    """A line that changes nothing, and from which Triton learns what divides the variable."""
    return f"{name} = {name} // {multiple} * {multiple}"


def interpreter_is_chosen() -> bool:
    """Whether TRITON_INTERPRET is on, by Triton's own reading of it."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def find_triton() -> Path:
    """The folder of the installed Triton, without importing it."""
    try:
        spec = importlib.util.find_spec("triton")
    except ImportError:
        spec = None
    if spec is None or spec.origin is None:
        raise RefcompError(
            'The "triton" backend needs the package triton, which is not installed.',
            f'{INSTALL_THE_EXTRA} Or use backend="c" with NumPy arrays.',
        )
    return Path(spec.origin).parent


def triton_is_intels() -> bool:
    """Whether the installed Triton is triton-xpu, which takes the same name."""
    try:
        return (find_triton() / "backends" / "intel").is_dir()
    except RefcompError:
        return False


@functools.cache
def prelude_text() -> str:
    return Path(__file__).with_name("prelude.py").read_text(encoding="utf-8")


def define(kernel: KernelSource, replacements: tuple[tuple[str, object], ...] = ()) -> Any:
    """The kernel's function. `replacements` rebind global names, for it and for the prelude."""
    namespace = {name: value for name, value in _prelude(replacements).items() if name[0] != "_"}
    _execute(kernel.text, kernel.name, namespace)
    return namespace[kernel.name]


@functools.cache
def _prelude(replacements: tuple[tuple[str, object], ...]) -> dict[str, Any]:
    namespace: dict[str, Any] = {}
    _execute(prelude_text(), "prelude", namespace)
    namespace.update(replacements)
    return namespace


def _execute(text: str, name: str, namespace: dict[str, Any]) -> None:
    # Triton reads a function's source through linecache, which keeps entries that have no date.
    file = f"<refcomp {name} {cache.key(text)[:12]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace["__name__"] = f"refcomp_{name}"
    exec(compile(text, file, "exec", dont_inherit=True), namespace)
