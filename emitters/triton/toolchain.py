"""Running Triton's compiler, in this process or in a worker."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from emitters.triton.source import KernelSource, define
from refcomp.errors import RefcompError
from refcomp.runtime import cache

WARP_SIZE = 32
_ADVICE = 'This is a fault in refcomp or Triton: please report it. backend="c" avoids it.'

# The fields of a Binary that describe its launch, and the cubin or SPIR-V.
Compiled = tuple[dict[str, Any], bytes]

_setting_up = threading.Lock()
_compilations_using_our_folder = 0
_talking_to_worker = threading.Lock()


def run_triton(
    kernel: KernelSource,
    target: tuple[str, Any],
    called: str,
    options: dict[str, Any],
    cache_folder: str,
    replacements: tuple[tuple[str, object], ...] = (),
) -> Any:
    """Triton's compiled kernel for a backend and an architecture, named in errors as `called`."""
    # Triton's modules import each other in cycles, which is not safe from several threads.
    with _setting_up:
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

    try:
        with _setting_up:
            function = define(kernel, replacements)
        source = ASTSource(
            function,
            signature=dict(zip(function.arg_names, kernel.signature, strict=True)),
            attrs={(position,): [["tt.divisibility", 16]] for position in sorted(kernel.aligned)},
        )
        with triton_caching_in(cache_folder):
            return triton.compile(source, GPUTarget(*target, WARP_SIZE), options)
    except Exception as error:
        cause = f"Triton could not compile {kernel.name} for {called}:\n{explain(error)}"
        raise _failure(cause) from error


def compile_here(
    kernel: KernelSource, capability: int, options: dict[str, Any], cache_folder: str
) -> Compiled:
    compiled = run_triton(kernel, ("cuda", capability), f"sm_{capability}", options, cache_folder)
    if cache.is_cut_short(compiled.asm["cubin"]):  # on a full disk, ptxas reports success
        for path in compiled.metadata_group.values():  # or Triton's cache would give it again
            Path(path).unlink(missing_ok=True)
        raise RefcompError(f"ptxas wrote only a part of {kernel.name}.", cache.SPACE_ADVICE)
    metadata = compiled.metadata
    launch = {
        "name": metadata.name,
        "threads": WARP_SIZE * metadata.num_warps,
        "shared_bytes": metadata.shared,
        "scratch_bytes": metadata.global_scratch_size,
    }
    return launch, compiled.asm["cubin"]


def _failure(cause: str) -> RefcompError:
    has_no_room = cache.is_about_space(cause) or f"error code -{signal.SIGXFSZ:d}" in cause
    return RefcompError(cause, cache.SPACE_ADVICE if has_no_room else _ADVICE)


def explain(error: BaseException) -> str:
    """Triton gives the line in one exception, and the reason in its cause."""
    own = f"{type(error).__name__}: {error}"
    return f"{own}\n{explain(error.__cause__)}" if error.__cause__ else own


@contextlib.contextmanager
def triton_caching_in(folder: str) -> Iterator[None]:
    """Set TRITON_CACHE_DIR unless the user has, and only while some thread of ours compiles."""
    global _compilations_using_our_folder
    with _setting_up:
        is_ours = _compilations_using_our_folder > 0 or "TRITON_CACHE_DIR" not in os.environ
        if is_ours:
            os.environ.setdefault("TRITON_CACHE_DIR", folder)
            _compilations_using_our_folder += 1
    try:
        yield
    finally:
        with _setting_up:
            _compilations_using_our_folder -= is_ours
            if is_ours and not _compilations_using_our_folder:
                os.environ.pop("TRITON_CACHE_DIR", None)


def compile_in_worker(
    kernel: KernelSource, capability: int, options: dict[str, Any], cache_folder: str
) -> Compiled:
    """`compile_here`, in a process that has TRITON_INTERPRET off and stays for later kernels."""
    return in_worker(compile_here, kernel, capability, options, cache_folder)


def in_worker(build: Callable[..., Compiled], kernel: KernelSource, *settings: Any) -> Compiled:
    with _talking_to_worker:
        worker = _worker_of(os.getpid())
        assert worker.stdin and worker.stdout
        try:
            pickle.dump((build, kernel, *settings), worker.stdin)
            worker.stdin.flush()
            answer: Compiled | RefcompError = pickle.load(worker.stdout)
        except BaseException as error:
            # After an interrupt too: the answer that is still to come would go to the next kernel.
            _worker_of.cache_clear()
            _stop(worker, os.getpid())
            if isinstance(error, (EOFError, OSError, pickle.UnpicklingError)):
                raise RefcompError(f"Triton crashed compiling {kernel.name}.", _ADVICE) from error
            raise
    if isinstance(answer, RefcompError):
        raise answer
    return answer


@functools.cache
def _worker_of(process: int) -> subprocess.Popen[bytes]:
    worker = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    atexit.register(_stop, worker, process)
    return worker


def _stop(worker: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner and worker.returncode is None:
        worker.kill()
        worker.communicate()


def serve() -> None:
    """The worker's main loop. It answers each request with the result, or with why it failed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Triton prints diagnostics to standard output, where they would corrupt an answer.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(EOFError):
        while True:
            build, *request = pickle.load(sys.stdin.buffer)
            try:
                pickle.dump(build(*request), answers)
            except RefcompError as error:
                pickle.dump(error, answers)
            answers.flush()
