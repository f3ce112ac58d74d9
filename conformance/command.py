"""The table's part of the command line: its flags, what is checked first, and the run."""

import argparse
import os
import textwrap
from pathlib import Path

from conformance import coverage
from conformance.matrix import Matrix, failures
from conformance.ops import Depth
from conformance.suite import ENTRIES, SECTIONS, Engines, Suite
from conformance.workers import Workers
from emitters.triton import machines
from refcomp.errors import RefcompError
from refcomp.runtime.xpu.queue import xpu


class CannotRun(Exception):
    """Its message is one line."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, depths = parser.add_argument, [depth.value for depth in Depth]
    add("--depth", choices=depths, default="full", help="how many dtypes and layouts each op gets")
    add("--device", choices=["cuda", "xpu"], help="where triton's kernels must run")
    add("--every", type=int, default=1, metavar="N", help="a sample: only every Nth entry")
    add("--jobs", type=int, default=0, metavar="N", help="run the table in N other processes")
    add("--json", type=Path, metavar="PATH", help="also write the matrix as JSON")
    add("--markdown", type=Path, metavar="PATH", help="also write the matrix as Markdown")


def run_table(options: argparse.Namespace, engines: Engines) -> Matrix | None:
    """Check that the run can be made, and then make it, unless there is `--no-table`."""
    chosen = [
        (section, op)
        for section, entries in SECTIONS.items()
        for op in entries
        if options.k in op.label or options.k == section
    ]
    if not chosen and not (options.fuzz or options.control or options.transforms):
        raise CannotRun(f"no op contains {options.k!r}")
    if options.jobs < 0:
        raise CannotRun("--jobs cannot be negative")
    if options.every < 1:
        raise CannotRun("--every must be positive")
    if options.device:
        _require_device(options.emitter, options.device)
    chosen = [] if options.no_table else chosen[:: options.every]
    _require_writable([path for path in (options.json, options.markdown) if path], bool(chosen))
    suite, rows = Suite(engines, Depth(options.depth), options.dynamic), []
    with Workers(min(options.jobs, len(chosen))) as workers:
        if obstacle := suite.obstacle(workers):
            raise CannotRun(obstacle)
        for row in suite.rows(chosen, workers):
            rows.append(row)
            for dtypes, detail in failures(row):
                shown = textwrap.indent(detail, "    ")
                print(f"FAILED {row.op.label} for {dtypes}\n{shown}\n", flush=True)
    if not rows:
        return None
    missing = None if options.k or options.every > 1 else coverage.missing(ENTRIES.values())
    matrix = Matrix(options.emitter, options.depth, options.dynamic, rows, missing)
    print(matrix.as_text(), flush=True)
    for path, render in ((options.json, matrix.as_json), (options.markdown, matrix.as_markdown)):
        try:
            if path:
                path.write_text(render(), "utf-8", "backslashreplace")
        except OSError as error:
            raise _unwritable(path, error) from None
    return matrix


def _require_device(emitter: str, device: str) -> None:
    """The installed Triton decides where host arrays go. A run must not pass somewhere else."""
    if emitter != "triton":
        raise CannotRun("--device is for --emitter triton")
    try:
        machines.current([device])
    except RefcompError as error:
        raise CannotRun(" ".join(f"{error.cause} {error.advice}".split())) from None
    if device == "xpu":
        print(f"The XPU is {xpu()}.", flush=True)


def _require_writable(paths: list[Path], has_table: bool) -> None:
    """An earlier report stays as it is until there is a new one."""
    if paths and not has_table:
        raise CannotRun("--json and --markdown are for the table, and none of it would run")
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise CannotRun("--json and --markdown name the same file")
    for path in paths:
        existed = os.path.lexists(path)
        try:
            path.open("a").close()
        except OSError as error:
            raise _unwritable(path, error) from None
        if not existed:
            path.unlink()


def _unwritable(path: Path, error: OSError) -> CannotRun:
    return CannotRun(f"cannot write {str(path)!r}: {error.strerror}")
