"""Generated code builds for CPUs other than this one."""

import platform
import shlex
import shutil
import subprocess

import numpy as np
import pytest

import refcomp as rc
from emitters.c import products, toolchain

COMPILERS = {
    "arm": "clang --target=aarch64-linux-gnu -march=armv8-a",
    "avx512": "cc -march=skylake-avx512",
}


def everything(x, y, halves):
    for i in range(1, len(y)):
        y[i, 0] += y[i - 1, 1]
    weights = np.exp(x - x.max(1, keepdims=True))
    chain = np.arcsin(np.sin(y) * np.tanh(np.log(y))) ** y + y.T
    return weights / weights.sum(1, keepdims=True), x.var(0), chain, halves @ halves, x.argmax(1)


@pytest.mark.parametrize("machine", COMPILERS)
def test_kernels_and_products_build(machine, monkeypatch, tmp_path):
    command = shlex.split(COMPILERS[machine])
    if not shutil.which(command[0]) or (machine == "avx512" and platform.machine() != "x86_64"):
        pytest.skip(f"needs {COMPILERS[machine]}")
    monkeypatch.setenv("CC", COMPILERS[machine])
    assert toolchain.vector_bytes() == {"arm": 16, "avx512": 64}[machine]
    arguments = np.ones((200, 1024), "f4"), np.ones((67, 67)), np.ones((40, 40), "f2")
    module = rc.compile(everything).explain(*arguments).source
    for source in (module, products.source(np.dtype("f2")), products.source(np.dtype("f8"))):
        flags = ["-O2", "-Werror=implicit-function-declaration", f"-I{toolchain.INCLUDE}"]
        output = ["-c", "-o", tmp_path / "module.o", "-x", "c", "-"]
        subprocess.run([*command, *flags, *output], input=source, text=True, check=True)
