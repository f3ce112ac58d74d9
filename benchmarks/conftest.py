"""The benchmarks' options, and the table of ratios that ends a run."""

import os
import statistics

import pytest
from contenders import PEERS

MEDIANS = pytest.StashKey[dict[str, dict[str, float]]]()
PAIRS = pytest.StashKey[dict[str, dict[str, float]]]()

# JAX would otherwise take most of the GPU's memory from the others.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where to run")
    parser.addoption("--scale", type=float, default=1.0, help="multiplies the number of rows")


@pytest.fixture
def record_median(pytestconfig):
    def record(program, contender, seconds):
        pytestconfig.stash.setdefault(MEDIANS, {}).setdefault(program, {})[contender] = seconds

    return record


@pytest.fixture
def record_pair(pytestconfig):
    def record(row, contender, seconds):
        pytestconfig.stash.setdefault(PAIRS, {}).setdefault(row, {})[contender] = seconds

    return record


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    summarise_programs(terminalreporter, config)
    if pairs := config.stash.get(PAIRS, {}):
        terminalreporter.section("refcomp's ms, and how many times faster that is than the other")
    for row, seconds in pairs.items():
        if ours := seconds.pop("refcomp", None):
            others = "".join(f"{theirs / ours:10.2f}x  {name}" for name, theirs in seconds.items())
            terminalreporter.line(f"{row:32}{1000 * ours:10.3f}{others}")


def summarise_programs(terminalreporter, config):
    timed = {name: row for name, row in config.stash.get(MEDIANS, {}).items() if "refcomp" in row}
    if not timed:
        return

    def write(name, time, over_numpy, over_peer, peer=""):
        ratios = "".join(f"{f'{x:.2f}x' if x else '-':>12}" for x in (over_numpy, over_peer))
        terminalreporter.line(f"{name:20}{time:>12}{ratios}  {peer}".rstrip())

    terminalreporter.section("how many times faster refcomp is, by medians")
    terminalreporter.line(f"{'program':20}{'refcomp ms':>12}{'NumPy':>12}{'faster peer':>12}")
    rows = []
    for name, seconds in timed.items():
        peer = min((peer for peer in PEERS if peer in seconds), key=seconds.get, default="")
        rows.append([seconds.get(other, 0) / seconds["refcomp"] for other in ("numpy", peer)])
        write(name, f"{1000 * seconds['refcomp']:.4f}", *rows[-1], peer)
    # A mean over only some of the programs would not be comparable with the other.
    means = [all(column) and statistics.geometric_mean(column) for column in zip(*rows)]
    write("geometric mean", "", *means)
