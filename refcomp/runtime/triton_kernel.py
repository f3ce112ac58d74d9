"""`rc.triton_kernel`. Outside a compiled function, each launch is compiled by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from refcomp.capture import kernel_calls
from refcomp.capture.intrinsics import INTRINSICS
from refcomp.emitter import Options
from refcomp.runtime.compiled import Compiled
from refcomp.user_kernels import KernelDefinition


class TritonKernel:
    def __init__(self, kernel: Any, mutates: Iterable[str]) -> None:
        self._launch, again = (
            Compiled(f, "triton", Options(), is_implicit=True) for f in (launch, relaunch)
        )
        self.definition = KernelDefinition.of(kernel, mutates, again)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(launch, self, grid)


def triton_kernel(kernel: Any = None, /, *, mutates: Iterable[str] = ()) -> Any:
    """A `@triton.jit` kernel, perhaps autotuned, to be launched as `kernel[grid](*arguments)`.

    It may write to the arrays that `mutates` names.
    """
    names = (mutates,) if isinstance(mutates, str) else tuple(mutates)
    if kernel is None:
        return functools.partial(triton_kernel, mutates=names)
    return TritonKernel(kernel, names)


def launch(kernel: TritonKernel, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    kernel._launch(kernel, grid, *args, **kwargs)


def relaunch(callee: kernel_calls.UserKernel, given: Any, numbers: Any) -> None:
    raise AssertionError("this is only ever traced")


INTRINSICS.update({launch: kernel_calls.launch, relaunch: kernel_calls.relaunch})
