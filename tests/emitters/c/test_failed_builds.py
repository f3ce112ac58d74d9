"""A killed compiler or a full disk gives a clear error, and the next call works."""

import errno
import itertools
import os
import tempfile
import warnings

import numpy as np
import pytest

import refcomp as rc
from emitters.c import toolchain
from refcomp.runtime import cache

CC = os.environ.get("CC", "cc")
X = np.arange(5.0)


def double(x):
    return x * 2


def litter(folder):
    """What a failure left there, other than whole entries."""
    return [path.name for path in folder.iterdir() if not cache.stores.ENTRY.fullmatch(path.name)]


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """An empty cache and an empty temporary folder."""
    for name in ("REFCOMP_CACHE_DIR", "TMPDIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path / "REFCOMP_CACHE_DIR", tmp_path / "TMPDIR"


# What a compiler does after it has written half of its output, and what the user is told.
FAILURES = {
    "killed": ("kill -KILL $$", "stopped by a signal: Killed", "memory"),
    "terminated": ("kill -TERM $$", "stopped by a signal: Terminated", "memory"),
    "killed under a shell": ("exit 137", "stopped by a signal: Killed", "memory"),
    "its child killed": ("echo Killed signal terminated program cc1 >&2; exit 1", "cc1", "memory"),
    "full disk": ("echo ld: No space left on device >&2; exit 1", "No space left", "disk space"),
    "hidden failure": ("exit 0", "only a part", "disk space"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_compiler_that_stops_halfway(failure, folders, tmp_path, monkeypatch):
    ending, cause, advice = FAILURES[failure]
    (trouble := tmp_path / "trouble").touch()
    (wrapper := tmp_path / "compiler").write_text(f"""#!/bin/sh
        {CC} "$@" || exit
        for word; do [ "$before" = -o ] && output=$word; before=$word; done
        [ -e {trouble} ] && [ "$output" ] || exit 0
        truncate -s 5000 "$output"
        touch "$TMPDIR/litter"
        {ending}""")
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", str(wrapper))
    compiled = rc.compile(double, backend="c")
    with pytest.raises(rc.RefcompError, match=cause) as caught:
        compiled(X)
    assert advice in caught.value.advice
    assert caught.value.location.function == "double"
    assert [litter(folder) for folder in folders] == [[], []]
    trouble.unlink()
    assert np.array_equal(compiled(X), double(X))


@pytest.mark.parametrize("stays_full", [False, True])
def test_no_space_at_each_step_that_writes(stays_full, folders, monkeypatch):
    def failing(function):
        def call(*args, **kwargs):
            if (count := next(calls)) == turn or (stays_full and count > turn):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*args, **kwargs)

        return call

    refused = []
    for turn in itertools.count():
        source, calls = f"int value(const char *packed) {{ return {turn}; }}", itertools.count()
        with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
            for owner, name in [(os, "mkdir"), (tempfile, "mkstemp"), (os, "replace")]:
                patch.setattr(owner, name, failing(getattr(owner, name)))
            patch.setattr(cache, "open", failing(open), raising=False)
            try:
                assert toolchain.load(toolchain.build(source), "value")(b"") == turn
            except rc.RefcompError as error:
                refused.append(turn)
                assert "No space left" in error.cause and "disk space" in error.advice
        assert litter(folders[0]) == []
        assert toolchain.load(toolchain.build(source), "value")(b"") == turn
        if next(calls) <= turn:
            break
    # While only the cache is full, an entry that is already built goes to the temporary folder.
    assert len(refused) == turn if stays_full else 0 < len(refused) < turn


LIMITED = """
import resource, warnings
import numpy as np, refcomp as rc
warnings.simplefilter("ignore")
causes = {}

def works_within(size, action):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        action()
    except rc.RefcompError as error:
        assert "disk space" in error.advice, error
        causes[size] = error.cause
        return False
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    return True
"""


def test_files_that_cannot_grow_stop_a_kernel_and_then_the_runtime(folders, run_python):
    script = """
from emitters.c import runtime
def double(x):
    return x * 2
f, x = rc.compile(double, backend="c"), np.arange(5.0)
print([works_within(size, lambda: f(x)) for size in (0, 100, 6000)])
print([works_within(size, lambda: runtime.address()) for size in (0, 16000)])
print(np.array_equal(f(x), double(x)))
"""
    assert run_python(LIMITED + script) == "[False, False, False]\n[False, False]\nTrue\n"
    assert [litter(folder) for folder in folders] == [[], []]


def test_files_that_cannot_grow_stop_triton(folders, run_python, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    script = """
import functools, itertools, os, shutil, subprocess
from emitters.triton.compiler import KernelSource, build
text = "@triton.jit\\ndef example(x):\\n    tl.store(x + tl.arange(0, 64), 1.0)\\n"
kernel, cubins = KernelSource("example", text, ("*fp32",), frozenset()), set()

def is_enough(size):
    shutil.rmtree(os.environ["REFCOMP_CACHE_DIR"])
    answer = works_within(size, lambda: build(kernel, 90))
    cubins.add(build(kernel, 90).cubin)
    return answer

# With SIGXFSZ ignored, the writes of ptxas fail as they do on a full disk.
subprocess.run = functools.partial(subprocess.run, restore_signals=False)
next(filter(is_enough, itertools.chain([0], (300 * 2**k for k in itertools.count()))))
subprocess.run = subprocess.run.func
# Some versions of ptxas then report success, and what they wrote must not come from a cache.
cuts = [size for size, cause in causes.items() if "only a part" in cause]
print(is_enough(cuts[0] if cuts else max(causes)), len(cubins))
"""
    assert run_python(LIMITED + script, TRITON_INTERPRET="0").endswith("False 1\n")
