"""Building, caching and loading modules, and what is said when that cannot be done."""

import gc
import os
import platform
import shutil
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest

import refcomp as rc
from emitters.c import toolchain
from refcomp.errors import RefcompError

SOURCE = "int first(const char *packed) { return packed[0]; }"
CC = os.environ.get("CC", "cc")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path / "cache"))


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def restart():
    """Forgets what a new process would not know."""
    toolchain._find_compiler.cache_clear()
    toolchain._vector_bytes.cache_clear()


def test_a_function_keeps_its_library_loaded():
    function = toolchain.load(toolchain.build(SOURCE), "first")
    gc.collect()
    assert function(b"\x07") == 7


def test_a_cache_hit_starts_no_process(monkeypatch):
    restart()
    width = toolchain.vector_bytes()
    assert not toolchain.build(SOURCE).was_cached
    restart()
    monkeypatch.delattr(subprocess, "Popen")
    assert toolchain.build(SOURCE).was_cached
    assert toolchain.vector_bytes() == width
    assert width in (16, 32, 64)


def test_the_width_of_a_vector_is_the_compilers():
    source = '#include "base.h"\nint width(const char *packed) { return RC_VECTOR_BYTES; }'
    assert toolchain.load(toolchain.build(source), "width")(b"") == toolchain.vector_bytes()


@pytest.mark.parametrize("cores", [1, 2, 3, 8])
def test_the_units_of_a_large_module_are_shared_among_the_cores(cores, monkeypatch, tmp_path):
    def f(x):
        return [np.sin(x[k:] * k).max() * np.exp(x[k:]) for k in range(1, 16)]

    log = tmp_path / "log"
    monkeypatch.setenv("CC", script(tmp_path / "cc", f'echo "$@" >> {log}; exec {CC} "$@"'))
    monkeypatch.setattr(toolchain, "available", lambda: cores)
    monkeypatch.setattr("emitters.c._UNIT_CHARACTERS", 4000)
    x = np.linspace(0, 1, 100)
    compiled = rc.compile(f)
    for found, wanted in zip(compiled(x), f(x), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-14)
    units = compiled.explain(x).source.count(toolchain.NEW_UNIT)
    assert units > 3
    assert log.read_text().count(" -c ") == (min(cores, units) if cores > 1 else 0)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_damaged_entry_is_built_again(kept):
    path = toolchain.build(SOURCE).path
    path.write_bytes(path.read_bytes()[:kept])
    entry = toolchain.build(SOURCE)
    assert not entry.was_cached
    assert toolchain.load(entry, "first")(b"\x05") == 5


def test_arguments_in_cc_are_used_and_keyed(monkeypatch):
    for value in (1, 2):
        monkeypatch.setenv("CC", f"{CC} '-DVALUE=({value} + 0)'")
        entry = toolchain.build("int value(const char *packed) { return VALUE; }")
        assert toolchain.load(entry, "value")(b"") == value


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize(
    ("cpu", "width"), [("x86-64", 16), ("haswell", 32), ("skylake-avx512", 64)]
)
def test_a_target_in_cc_sets_the_vector_width(cpu, width, monkeypatch):
    monkeypatch.setenv("CC", f"{CC} -march={cpu}")
    assert toolchain.vector_bytes() == width


def test_a_changed_compiler_header_or_cpu_is_a_miss(tmp_path, monkeypatch):
    def is_cached():
        restart()
        return toolchain.build(SOURCE).was_cached

    monkeypatch.setenv("CC", script(tmp_path / "compiler", f'exec {CC} "$@"'))
    monkeypatch.setattr(toolchain, "INCLUDE", shutil.copytree(toolchain.INCLUDE, tmp_path / "h"))
    assert [is_cached(), is_cached()] == [False, True]
    script(tmp_path / "compiler", f'exec {CC} -g "$@"')
    assert not is_cached()
    (tmp_path / "h" / "base.h").write_text("")
    assert not is_cached()
    monkeypatch.setattr(toolchain, "_describe_cpu", lambda: "another")
    assert not is_cached()


def test_libm_and_libc_resolve():
    source = """int call(const char *packed) {
        double *x = *(double **)packed;
        x[0] = __builtin_tgamma(x[0]);
        __builtin_memcpy(x + 1, x, (int)x[1]);
        return 0;
    }"""
    x = np.array([5.0, 8.0])
    toolchain.load(toolchain.build(source), "call")(struct.pack("P", x.ctypes.data))
    assert x.tolist() == [24, 24]


def test_integers_wrap_and_products_are_rounded():
    source = """int check(const char *packed) {
        const double *x = (const double *)packed;
        int largest = x[2];
        return x[0] * x[0] - x[1] * x[1] == 0 && largest + 1 < largest;
    }"""
    assert toolchain.load(toolchain.build(source), "check")(struct.pack("3d", 0.1, 0.1, 2**31 - 1))


def test_a_call_releases_the_gil():
    source = """int meet(const char *packed) {
        volatile int *flags = *(int **)packed;
        flags[0] = 1;
        for (long patience = 1L << 34; patience && !flags[1];) patience--;
        return flags[1];
    }"""
    flags = np.zeros(2, np.int32)

    def answer():
        while not flags[0]:
            pass
        flags[1] = 1

    meet = toolchain.load(toolchain.build(source), "meet")
    threading.Thread(target=answer, daemon=True).start()
    assert meet(struct.pack("P", flags.ctypes.data))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("no-such-compiler", "no-such-compiler was not found"),
        ("cc 'unclosed", "is not a command"),
        ("false", "failed with status 1"),
        ("true", "built nothing|is not a C compiler"),
    ],
)
def test_a_bad_compiler_is_explained(setting, message, monkeypatch):
    monkeypatch.setenv("CC", setting)
    for action in (toolchain.vector_bytes, lambda: toolchain.build(SOURCE)):
        with pytest.raises(RefcompError, match=message) as caught:
            action()
        assert "CC" in caught.value.advice


def test_a_machine_without_a_compiler_is_told_to_install_one(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RefcompError, match="Install GCC or Clang"):
        toolchain.build(SOURCE)


def test_a_failed_build_shows_the_diagnostic_and_leaves_nothing(tmp_path):
    with pytest.raises(RefcompError, match="undeclared_name"):
        toolchain.build("int f(void) { return undeclared_name; }")
    assert not list((tmp_path / "cache").iterdir())


def test_missing_cffi_is_explained(monkeypatch):
    entry = toolchain.build(SOURCE)
    monkeypatch.setitem(sys.modules, "_cffi_backend", None)
    with pytest.raises(RefcompError, match="pip install cffi"):
        toolchain.load(entry, "first")


def test_a_fork_waits_for_the_runtime_that_is_being_built(run_python):
    script = """
import os, threading, numpy as np, refcomp as rc
try:
    rc.compile(lambda x: np.linalg.eig(x))(np.ones((2, 2)))
except rc.RefcompError:
    pass
if os.fork() == 0:
    os._exit(0)
print(threading.active_count())
"""
    assert run_python(script) == "1\n"
