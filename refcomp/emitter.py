"""The protocol that a back end implements, and the registry that finds one by name."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from refcomp.errors import RefcompError, UnsupportedError
from refcomp.ir.graph import Graph

BUILT_IN = ("c", "triton", "numpy")
ENTRY_POINT_GROUP = "refcomp.emitters"


@dataclass(frozen=True)
class Options:
    """What the user asked of the generated code."""

    allow_tf32: bool = False
    cuda_graphs: bool | None = None  # None: where they pay
    freeze: bool = False  # host arrays that the function closes over are constants in the graph
    autotune: bool = False  # time more candidates for each kernel, if the emitter has any


@dataclass(frozen=True)
class KernelText:
    name: str
    source: str


@dataclass(frozen=True)
class Expected:
    """An aligned `np.ndarray` of this dtype, and of this layout unless a part of that is None."""

    dtype: Any
    is_writeable: bool  # False: it need not be
    shape: tuple[int, ...] | None
    strides: tuple[int, ...] | None


# Makes a function of so many objects, which tells whether each is as expected.
ArrayTest = Callable[[Sequence[Expected]], Callable[..., bool]]


@dataclass(frozen=True)
class Executable:
    """`run(*inputs)` gives the graph's outputs as new arrays, in the layouts that it asks for.

    An input is an array of the stated layout, or a number where its type is a scalar. `run` may
    be called from several threads at once.
    """

    run: Callable[..., Sequence[Any]]
    was_cached: bool = False
    array_test: ArrayTest | None = None  # for guards, if the emitter has a faster one than Python


@dataclass(frozen=True)
class Module:
    """Generated code. Nothing is built, and no compiler or device is needed, until `load`."""

    load: Callable[[], Executable]
    source: str
    kernels: Sequence[KernelText] = ()
    peak_bytes: int = 0
    stages: Mapping[str, object] = field(default_factory=dict)  # each prints, for `explain`
    recipe: Callable[[], object] | None = None  # gives the data that the emitter's `restore` takes
    load_timed: Callable[[Any], Executable] | None = None  # given `Clocks`, for `profile`


class Emitter(Protocol):
    """A module or an object with these two names. `refcomp.kit.Backend` makes one from kernels.

    With a third, `DYNAMIC = True`, it takes symbolic sizes, `Cond`, `Loop` and `AssociativeScan`.
    Without it, sizes are specialised and loops unrolled, and what cannot be is unsupported.
    With `COMPLEX = True` it takes complex values, which otherwise reach it as real ones.
    A function `warm_up`, if there is one, is called before each function is traced.

    Whole programs are cached for one that has `identity(devices)`, a string that changes whenever
    its code for a graph could, and `restore(recipe)`, which gives an `Executable`.
    """

    @property
    def DEVICES(self) -> Sequence[str]:
        """Where the input arrays may be."""

    def emit(self, graph: Graph, options: Options) -> Module:
        """Generate code for a functional graph."""


def find_emitter(name: str) -> Emitter:
    if name in BUILT_IN:
        _require_our_package()
        return importlib.import_module(f"emitters.{name}")
    return _installed(name, tuple(sys.path))


def load_default() -> None:
    """Import the C emitter along with the rest of the compiler, so that no first call does."""
    with contextlib.suppress(RefcompError):  # the first call raises it again, with the user's line
        find_emitter("c")


@functools.cache  # reading every package's metadata takes longer than a small compilation
def _installed(name: str, search_path: tuple[str, ...]) -> Emitter:
    from importlib import metadata  # 55 ms, so only for a name that is not built in

    installed = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise RefcompError(
            f"There is no back end called {name!r}.",
            f"Choose from {', '.join(['auto', *BUILT_IN, *sorted(installed.names)])}.",
        )
    targets = sorted({entry.value for entry in installed.select(name=name)})
    if len(targets) > 1:
        raise RefcompError(
            f"Several back ends are called {name!r}: {', '.join(targets)}.",
            "Uninstall all but one.",
        )
    try:
        emitter: Emitter = installed[name].load()
    except Exception as error:
        raise broken(
            name, f"loading {targets[0]} raised {type(error).__name__}: {error}"
        ) from error
    if flaw := _flaw(emitter):
        raise broken(name, f"{targets[0]} {flaw}")
    return emitter


def _flaw(emitter: object) -> str | None:
    if not callable(getattr(emitter, "emit", None)):
        return "has no function `emit`, and is not a refcomp.kit.Backend"
    devices = getattr(emitter, "DEVICES", None)
    if not isinstance(devices, Collection) or not any(x in ("cpu", "cuda", "xpu") for x in devices):
        return f"must have DEVICES, a tuple such as ('cpu',) or ('cpu', 'cuda'), not {devices!r}"
    if (dynamic := getattr(emitter, "DYNAMIC", None)) not in (None, True, False):
        return f"must have True or False for DYNAMIC, not {dynamic!r}"
    return None


def broken(name: str, flaw: str) -> RefcompError:
    return RefcompError(
        f"The {name} back end is broken: {flaw}.", "Repair its package, or use backend='auto'."
    )


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """An emitter does not know what it is called, so its refusals are given its name here."""
    try:
        yield
    except UnsupportedError as error:
        error.cause = f"The {name} back end cannot run this. {error.cause}"
        raise


def _require_our_package() -> None:
    spec = importlib.util.find_spec("emitters")
    folders = spec.submodule_search_locations or () if spec else ()
    if not any(os.path.exists(os.path.join(folder, "c", "toolchain.py")) for folder in folders):
        raise RefcompError(
            f"A module called 'emitters' ({spec and spec.origin}) hides refcomp's package of "
            "that name.",
            "Rename that module.",
        )
