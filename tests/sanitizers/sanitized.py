"""The process that run.py starts with the sanitizers loaded: planted faults, then conformance."""

import functools
import os
import struct
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np

import refcomp as rc
from conformance.__main__ import main
from emitters.c import runtime, toolchain
from emitters.c.launches import LaunchWriter
from refcomp.schedule.loops import Role

FAULTS = """
#include "runtime.h"
int shift(const char *packed) { return 1 << packed[0]; }
int overrun(const rc_runtime **runtime) {
    (*runtime)->release((*runtime)->allocate(50000));
    return ((char *)(*runtime)->allocate(40000))[40000];
}
"""


def two_temporaries(x):
    return np.cumsum(x)[::-1] * np.cumsum(x[::-1] + 1)


def move_pointers(role, function):
    """Kernels get the first buffer of this role one element on. Its last vector is a part one."""
    original, moved = LaunchWriter._pointer, []

    def pointer(self, buffer, offset):
        moved.extend([buffer] * (buffer.role is role))
        return original(self, buffer, offset + (buffer in moved[:1]))

    LaunchWriter._pointer = pointer
    rc.compile(function, backend="c")(np.ones(101))


def call(name, packed):
    toolchain.load(toolchain.build(FAULTS), name)(packed)


def require_found(fault, report, action):
    with tempfile.TemporaryFile("w+") as log:
        if not (child := os.fork()):
            os.dup2(log.fileno(), 2)
            try:
                action()
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        _, status = os.waitpid(child, 0)
        log.seek(0)
        if report not in (text := log.read()) or not status:
            sys.exit(f"A planted {fault} was not found.\n{text}")
    print(f"found: a planted {fault}", flush=True)


def plant_faults():
    address = struct.pack("P", runtime.address())
    for role, function in [
        (Role.INPUT, lambda x: x + 1),
        (Role.OUTPUT, lambda x: x + 1),
        (Role.TEMPORARY, two_temporaries),
    ]:
        action = functools.partial(move_pointers, role, function)
        require_found(f"overrun of one {role.value}", "heap-buffer-overflow", action)
    require_found("overrun of a reused block", "use-after-poison", lambda: call("overrun", address))
    require_found("shift by too much", "shift exponent 40", lambda: call("shift", bytes([40])))


def keep_each_source(path):
    original = toolchain.build

    def build(source, *rest):
        path.write_text(source)
        return original(source, *rest)

    toolchain.build = build


if __name__ == "__main__":
    del os.environ["LD_PRELOAD"]  # or the compiler would run under it too
    toolchain._FLAGS += ("-Og",)  # fewer accesses are optimised away, and it builds twice as fast
    plant_faults()
    keep_each_source(Path(sys.argv[1]))
    sys.exit(main(["--emitter", "c", *sys.argv[2:]]))
