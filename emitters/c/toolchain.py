"""Finds the C compiler, builds shared libraries through the disk cache, and loads them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from emitters.c.cores import at_once, available
from refcomp.errors import RefcompError
from refcomp.runtime import cache

INCLUDE, _NATIVE = (Path(__file__).with_name(name) for name in ("include", "native"))

_USUAL_NAMES = ("cc", "gcc", "clang")

_FLAGS = (
    *("-std=gnu11", "-O2", "-pipe", "-fPIC", "-shared"),
    # Without these two, sqrt is a call and a select is a branch. No result changes.
    *("-fno-math-errno", "-fno-trapping-math"),
    # NumPy's integers wrap, and it rounds after every operation.
    *("-fwrapv", "-ffp-contract=off"),
    # One block of scratch holds arrays of different types, one after another.
    "-fno-strict-aliasing",
    # A short loop that straddles a line of the instruction cache made layer norm 12% slower.
    "-falign-loops=32",
    # Vectors are passed only within a module, so their calling convention does not matter.
    "-Wno-psabi",
    "-Werror=implicit-function-declaration",
)

# Reading libc and libm takes the linker 13 ms of an empty module's 40. The process has them
# loaded already, and their symbols are found there.
_MODULE_LINKING = (
    ("-nostdlib", "-fno-stack-protector", "-lgcc") if sys.platform == "linux" else ("-lm",)
)

# The lines of /proc/cpuinfo that say what "native" means, on x86, Arm, POWER and RISC-V.
_CPU_FIELDS = {
    *("vendor_id", "cpu family", "model", "flags"),
    *("CPU implementer", "CPU part", "Features"),
    *("cpu", "isa"),
}

# What comes before the first of these lines is common to the units after each, which may be
# compiled apart.
NEW_UNIT = "\n/* A unit of compilation. */\n"

# Enough of a compiler's complaints to show the first error in its context.
_DIAGNOSTIC_LINES = 30

_COMPILER_ADVICE = "Install GCC or Clang, or set CC to the command that runs one."

# How GCC, Clang and a shell say that a program of theirs was stopped from outside.
_KILLED = re.compile(r"\b(Killed|Terminated)\b")


@dataclass(frozen=True)
class _Compiler:
    command: tuple[str, ...]
    identity: str
    """Changes whenever the same source could build into something else."""

    def run(self, arguments: Sequence[str], source: str, **environment: str) -> str:
        try:
            result = subprocess.run(
                [*self.command, f"-I{INCLUDE}", *arguments],
                input=source,
                env={**os.environ, "LC_ALL": "C", **environment},
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            cause = f"The C compiler {self.command[0]} could not be started: {error}."
            raise RefcompError(cause, _COMPILER_ADVICE) from None
        if result.returncode != 0:
            raise self._failure(result.returncode, result.stderr)
        return result.stdout

    def _failure(self, status: int, complaints: str) -> RefcompError:
        how = f"failed with status {status}"
        if status < 0 or status - 128 in (signal.SIGKILL, signal.SIGTERM):  # as a shell reports it
            how = f"was stopped by a signal: {signal.strsignal(abs(status) % 128)}"
        lines = complaints.splitlines()[:_DIAGNOSTIC_LINES]
        cause = "\n".join([f"The C compiler {self.command[0]} {how}.", *lines])
        if cache.is_about_space(cause):
            return RefcompError(cause, cache.SPACE_ADVICE)
        if _KILLED.search(cause):
            return RefcompError(cause, "It may have run out of memory. Free some, and call again.")
        return RefcompError(
            cause,
            "Check that CC names a working GCC or Clang. If it does, this is a bug in refcomp.",
        )


def _compiler() -> _Compiler:
    return _find_compiler(os.environ.get("CC", "").strip(), os.environ.get("PATH"))


@functools.cache
def _find_compiler(setting: str, search_path: str | None) -> _Compiler:
    find = functools.partial(shutil.which, path=search_path)
    try:
        words = shlex.split(setting) or [next(filter(find, _USUAL_NAMES), "cc")]
    except ValueError as error:
        raise RefcompError(f"CC={setting} is not a command: {error}.", _COMPILER_ADVICE) from None
    if not (program := find(words[0])):
        raise RefcompError(f"The C compiler {words[0]} was not found.", _COMPILER_ADVICE)
    has_target = any(word.startswith(("-march=", "-mcpu=")) for word in words)
    command = (os.path.abspath(program), *words[1:], *_FLAGS, *(() if has_target else _native()))
    # Asking for the version would cost a process on every cache hit. Every word is tried,
    # because the first may be a launcher such as ccache.
    stamps = [_stamp(path) for path in map(find, words) if path]
    return _Compiler(command, cache.key(*command, *stamps, _describe_cpu(), _hash_headers()))


def identity() -> str:
    return _compiler().identity


def describe() -> dict[str, str]:
    compiler, model = _compiler(), None
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        model = re.search(r"^model name\s*: (.*)", file.read(), re.MULTILINE)
    version = compiler.run(["--version"], "").partition("\n")[0]
    return {
        "compiler": f"{compiler.command[0]}, {version}",
        "CPU": f"{model[1] if model else platform.machine()}, {8 * vector_bytes()}-bit vectors",
    }


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


def _native() -> tuple[str, ...]:
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return ("-march=native",)
    return ("-mcpu=native",) if machine.startswith(("aarch64", "arm64", "ppc")) else ()


@functools.cache
def _describe_cpu() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        first_cpu = itertools.takewhile(str.strip, file)
        if lines := [line for line in first_cpu if line.split(":")[0].strip() in _CPU_FIELDS]:
            return "".join(lines)
    # Nothing is known about the CPU, so share nothing with other machines.
    return f"{platform.machine()} {platform.node()}"


def _hash_headers() -> str:
    headers = sorted(INCLUDE.glob("*.h"))
    return cache.key(*(part for path in headers for part in (path.name, path.read_bytes())))


def vector_bytes() -> int:
    """The width of the registers that this compiler uses on this CPU: 16, 32 or 64."""
    return _vector_bytes(_compiler())


@functools.cache
def _vector_bytes(compiler: _Compiler) -> int:
    # Where base.h's answer is plain, asking would only add a tenth to a first compilation.
    features = set(_describe_cpu().split())
    is_plain = Path(compiler.command[0]).name in _USUAL_NAMES
    if is_plain and compiler.command[1:] == (*_FLAGS, "-march=native") and "avx2" in features:
        return 64 if features >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"} else 32

    def ask() -> bytes:
        output = compiler.run(["-E", "-P", "-x", "c", "-"], '#include "base.h"\nRC_VECTOR_BYTES')
        if not (width := output.strip()[-2:]).isdigit():
            raise RefcompError(f"{compiler.command[0]} is not a C compiler.", _COMPILER_ADVICE)
        return width.encode()

    return int(cache.fetch(f"{compiler.identity}.width", ask).content)


def native_source(names: Iterable[str]) -> str:
    return "".join(f'#line 1 "{name}"\n{(_NATIVE / name).read_text()}' for name in names)


def build(source: str, linking: Sequence[str] = _MODULE_LINKING) -> cache.Entry:
    """The shared library that `source` builds into. A cache hit starts no process."""
    compiler = _compiler()

    def compile_source() -> bytes:
        with cache.workshop() as folder:
            library = Path(folder, "module.so")
            # Its temporary files go with the folder, even if it is killed.
            run = functools.partial(compiler.run, TMPDIR=folder)
            if len(shares := _shares(source)) == 1:
                run(["-o", str(library), "-x", "c", "-", *linking], source)
            else:
                objects = {str(Path(folder, f"{k}.o")): text for k, text in enumerate(shares)}
                at_once(
                    [
                        functools.partial(run, ["-c", "-o", path, "-x", "c", "-"], text)
                        for path, text in objects.items()
                    ]
                )
                run(["-o", str(library), *objects, *linking], "")
            if not library.exists():
                raise RefcompError(f"{compiler.command[0]} built nothing.", _COMPILER_ADVICE)
            if cache.is_cut_short(content := library.read_bytes()):  # a wrapper hid a failure
                cause = f"{compiler.command[0]} wrote only a part of a library."
                raise RefcompError(cause, cache.SPACE_ADVICE)
            return content

    return cache.fetch(f"{cache.key(compiler.identity, *linking, source)}.so", compile_source)


def _shares(source: str) -> list[str]:
    """A source for each core that can be given a unit."""
    common, *units = source.split(NEW_UNIT)
    count = min(available(), len(units)) if units else 1
    return [common + "".join(units[k::count]) for k in range(count)]


def backend() -> Any:
    """cffi's lower half, which imports in 1 ms where cffi and its C parser take 31."""
    try:
        import _cffi_backend
    except ImportError:
        raise RefcompError(
            "The C emitter needs cffi, which is not installed.", "Run: pip install cffi"
        ) from None
    return _cffi_backend


@functools.cache
def _share_libm() -> object:
    """Modules look for libm among the global symbols, where an embedded Python has not put it."""
    with contextlib.suppress(OSError):
        return backend().load_library("libm.so.6", os.RTLD_NOW | os.RTLD_GLOBAL)
    return None


def load(entry: cache.Entry, name: str, for_good: bool = False) -> Callable[[bytes], int]:
    """The library's `int name(const char *packed_arguments)`. Calling it releases the GIL."""
    cffi = backend()
    _share_libm()
    flags = os.RTLD_NOW | os.RTLD_LOCAL | (os.RTLD_NODELETE if for_good else 0)
    try:
        try:
            library = cffi.load_library(str(entry.path), flags)
        except OSError:  # another process may have evicted it just now
            library = cffi.load_library(str(entry.path), flags)
    except OSError as error:
        raise RefcompError(
            f"A compiled module could not be loaded: {error}",
            "Set REFCOMP_CACHE_DIR to a folder on a file system that allows programs to run.",
        ) from None
    text = cffi.new_pointer_type(cffi.new_primitive_type("char"))
    signature = cffi.new_function_type((text,), cffi.new_primitive_type("int"))
    # The finaliser does nothing but hold the library, which unloads with its last function.
    function = cffi.gcp(library.load_function(signature, name), lambda _: library)
    return cast(Callable[[bytes], int], function)


def address(function: Any) -> int:
    """Of a function from `load`, which must be kept for as long as this is used."""
    cffi = backend()
    return int(cffi.cast(cffi.new_primitive_type("uintptr_t"), function))
