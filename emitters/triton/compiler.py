"""Kernels to cubins, through the disk cache. Nothing here needs a GPU."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from emitters.triton import toolchain
from emitters.triton.source import KernelSource, find_triton, interpreter_is_chosen, prelude_text
from refcomp.runtime import cache

__all__ = ["Binary", "KernelSource", "build", "build_all"]

# Eight threads compile 2.7 times as fast as one. Triton's front end holds the GIL.
_MOST_THREADS = 8

# NumPy rounds a product before adding to it, and keeps subnormal numbers.
_EXACT_ARITHMETIC = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


@dataclass(frozen=True)
class Binary:
    """A cubin, and what a launch must provide: shared and global scratch memory per program."""

    cubin: bytes
    name: str
    threads: int
    shared_bytes: int
    scratch_bytes: int
    was_cached: bool


def build(kernel: KernelSource, capability: int) -> Binary:
    """The kernel for a compute capability such as 90. A cache hit does not import Triton."""
    options = {"num_warps": kernel.num_warps, "num_stages": kernel.num_stages, **_EXACT_ARITHMETIC}
    if kernel.most_registers:
        options["maxnreg"] = kernel.most_registers
    key = cache.key(
        kernel.text,
        prelude_text(),
        repr((kernel.name, kernel.signature, sorted(kernel.aligned), options, capability)),
        triton_version(),
        os.environ.get("TRITON_PTXAS_PATH", ""),
    )

    def compile_kernel() -> bytes:
        # Triton cannot compile where it interprets: its library is then defined another way, and
        # a running kernel patches the language's modules.
        interprets = interpreter_is_chosen() or "triton.runtime.interpreter" in sys.modules
        run = toolchain.compile_in_worker if interprets else toolchain.compile_here
        launch, cubin = run(kernel, capability, options, str(cache.folder() / "triton"))
        return json.dumps(launch).encode() + b"\n" + cubin

    entry = cache.fetch(f"{key}.kernel", compile_kernel)
    header, _, cubin = entry.content.partition(b"\n")
    return Binary(cubin, **json.loads(header), was_cached=entry.was_cached)


def build_all(kernels: Sequence[KernelSource], capability: int) -> list[Binary]:
    """`build` for each kernel, in parallel threads."""
    distinct = list(dict.fromkeys(kernels))
    if len(distinct) <= 1:
        binaries = [build(kernel, capability) for kernel in distinct]
    else:
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
            binaries = list(pool.map(lambda kernel: build(kernel, capability), distinct))
    built = dict(zip(distinct, binaries))
    return [built[kernel] for kernel in kernels]


@functools.cache
def triton_version() -> str:
    # __init__.py holds the version, and the library's size tells builds of one version apart.
    folder = find_triton()
    sizes = sorted(path.stat().st_size for path in folder.glob("_C/libtriton*"))
    return cache.key((folder / "__init__.py").read_bytes(), repr(sizes))
