"""Runs the pool under ThreadSanitizer, and conformance under AddressSanitizer and UBSan.

    python tests/sanitizers/run.py --no-table --fuzz 100 --control 100 --transforms 100

The arguments are those of `python -m conformance --emitter c`. Each sanitizer must first find a
planted fault. This needs GCC on Linux.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
NATIVE, INCLUDE = ROOT / "emitters/c/native", ROOT / "emitters/c/include"
PATIENCE_SECONDS = 120


def stress(folder, source):
    program = folder / "stress"
    flags = ["-fsanitize=thread", "-g", "-O1", "-pthread", "-D_GNU_SOURCE", f"-I{INCLUDE}"]
    subprocess.run(["gcc", *flags, "-o", program, "-xc", "-"], input=source, text=True, check=True)
    variables = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"}
    return subprocess.run(
        [program], env=variables, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )


def check_threads(folder):
    files = NATIVE / "pool.c", NATIVE / "scratch.c", HERE / "stress.c"
    source = "".join(f'#line 1 "{path}"\n{path.read_text()}' for path in files)
    if (clean := stress(folder, source)).returncode != 0:
        sys.exit(f"The stress of the pool failed with status {clean.returncode}.\n{clean.stderr}")
    print("clean: the pool and scratch memory under ThreadSanitizer", flush=True)
    planted = stress(folder, source.replace("_Atomic i64 back;", "i64 back;"))
    if "ThreadSanitizer: data race" not in planted.stderr:
        sys.exit(f"A planted race was not found.\n{planted.stderr}")
    print("found: a planted race between workers", flush=True)


def check_memory(folder, arguments):
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libubsan.so")
    ]
    variables = {
        "CC": "gcc -fsanitize=address,undefined -fno-sanitize-recover=all -g1",
        "LD_PRELOAD": " ".join(libraries),
        # Python frees little at exit, and a program may ask for more memory than there is.
        "ASAN_OPTIONS": "detect_leaks=0 allocator_may_return_null=1 malloc_context_size=2",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "REFCOMP_CACHE_DIR": str(folder),
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    }
    command = [sys.executable, HERE / "sanitized.py", last := folder / "last.c", *arguments]
    if status := subprocess.run(command, env=os.environ | variables).returncode:
        if last.exists():
            print(f"The last module to be built, which a report calls <stdin>:\n{last.read_text()}")
        sys.exit(f"The run under AddressSanitizer and UBSan failed with status {status}.")
    print("clean: conformance under AddressSanitizer and UBSan")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="refcomp-sanitize-") as name:
        check_threads(Path(name))
        check_memory(Path(name), sys.argv[1:])
