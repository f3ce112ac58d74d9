"""Kernels to SPIR-V, through the disk cache. Nothing here needs a device."""

from __future__ import annotations

import functools
import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from emitters.triton import toolchain
from emitters.triton.compiler import triton_version
from emitters.triton.source import KernelSource, prelude_text
from emitters.triton.xpu import cpu_runtime, translation
from refcomp.runtime import cache


@dataclass(frozen=True)
class Features:
    """What Triton asks about a device, under its names, and one thing of our own."""

    sub_group_sizes: tuple[int, ...]
    has_subgroup_matrix_multiply_accumulate: bool = False
    has_subgroup_2d_block_io: bool = False
    has_bfloat16_conversions: bool = False
    is_cpu: bool = False


@dataclass(frozen=True)
class Binary:
    """A SPIR-V module, and the threads and shared memory that each program needs."""

    spirv: bytes
    name: str
    threads: int
    shared_bytes: int
    uses_sub_groups: bool
    was_cached: bool


def build(kernel: KernelSource, features: Features) -> Binary:
    """The kernel for a device with these features. This process never imports Triton."""
    launch = kernel.name, kernel.signature, sorted(kernel.aligned), kernel.num_warps
    key = cache.key(
        kernel.text,
        prelude_text(),
        _own_text(),
        repr((launch, kernel.num_stages, features)),
        triton_version(),
    )

    def compile_kernel() -> bytes:
        folder = str(cache.folder() / "triton")
        launch, spirv = toolchain.in_worker(_compile, kernel, features, folder)
        return json.dumps(launch).encode() + b"\n" + spirv

    entry = cache.fetch(f"{key}.spirv", compile_kernel)
    header, _, spirv = entry.content.partition(b"\n")
    return Binary(spirv, **json.loads(header), was_cached=entry.was_cached)


@functools.cache
def _own_text() -> str:
    """How Triton is set up decides the result too."""
    names = "compiler.py", "corrections.py", "cpu_runtime.py", "translation.py"
    return "".join(Path(__file__).with_name(name).read_text("utf-8") for name in names)


def _compile(kernel: KernelSource, features: Features, cache_folder: str) -> toolchain.Compiled:
    """In the worker, so that the changes to Triton do not reach the user's own kernels."""
    from emitters.triton.xpu.corrections import IN_THE_PRELUDE

    translate = _set_up_triton()
    options = {
        "num_warps": kernel.num_warps,
        "num_stages": kernel.num_stages,
        "enable_fp_fusion": False,
    }
    target = "xpu", asdict(features)
    compiled = toolchain.run_triton(kernel, target, "an XPU", options, cache_folder, IN_THE_PRELUDE)
    metadata = compiled.metadata
    threads = metadata.threads_per_warp * metadata.num_warps
    module = translation.prepared(compiled.asm["llir"])
    if features.is_cpu:
        module = cpu_runtime.adapted(module, threads)
    spirv, name = translate(module)
    launch = {
        "name": name,
        "threads": threads,
        "shared_bytes": metadata.shared,
        "uses_sub_groups": cpu_runtime.uses_sub_groups(module),
    }
    return launch, spirv


@functools.cache
def _set_up_triton() -> Callable[[str], tuple[bytes, str]]:
    """Make Triton stop at LLVM IR, and give its function from that to SPIR-V and a name."""
    # Its debug information is not valid SPIR-V.
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    # Its own cache would not notice what is changed here.
    os.environ["TRITON_ALWAYS_COMPILE"] = "1"
    from triton._C.libtriton import intel, llvm
    from triton.backends import backends

    from emitters.triton.xpu import corrections

    corrections.install()
    # It would drop the rounding of a 16-bit float that is widened again, whatever the options say.
    intel.set_fast_math = lambda _: None

    # It would build a C++ module against SYCL's headers, only to name the architecture. Given no
    # name, it believes the features that it is told.
    nameless = SimpleNamespace(parse_device_arch=lambda _: "")
    backend = backends["intel"].compiler
    backend.__init__.__globals__["compile_module_from_src"] = lambda *_: nameless
    backend.make_llir = staticmethod(functools.partial(_lower_with_barriers, backend.make_llir))
    llvm.link_extern_libs = functools.partial(_link_if_needed, llvm.link_extern_libs)
    translate: Callable[[str], tuple[bytes, str]] = intel.translate_to_spirv
    intel.translate_to_spirv = lambda _: (b"", "")
    return translate


def _lower_with_barriers(lower: Callable[..., str], module: Any, *settings: Any) -> str:
    """A change of layout can overwrite shared memory that a reduction is still being read from."""
    from triton._C.libtriton import ir

    conversion = re.compile(r"^.* = ttg\.convert_layout .*$", re.MULTILINE)
    text, count = conversion.subn(r"gpu.barrier\n\g<0>\ngpu.barrier", str(module))
    if not count:
        return lower(module, *settings)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".ttgir") as file:
        print(text, file=file, flush=True)
        fenced = ir.parse_mlir_module(file.name, module.context)
    fenced.context = module.context
    return lower(fenced, *settings)


def _link_if_needed(link: Callable[..., None], module: object, libraries: list[str]) -> None:
    """Reading the math library takes 75 ms, more than all the rest of a small kernel."""
    if re.search(r"^declare .*@__", str(module), re.MULTILINE):
        link(module, libraries)
