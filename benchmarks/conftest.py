"""The benchmarks' options, and the figures that a run gathers."""

import os

import pytest
import report

TIMINGS = pytest.StashKey[dict[str, dict[str, report.Timing]]]()
PAIRS = pytest.StashKey[dict[str, dict[str, float]]]()
SIZES = pytest.StashKey[dict[str, dict[int, tuple[float, float]]]]()

# JAX would otherwise take most of the GPU's memory from the others.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where to run")
    parser.addoption("--scale", type=float, default=1.0, help="multiplies the number of rows")
    parser.addoption("--plot", metavar="PATH", help="draw test_speed.py's ratios there")


@pytest.fixture
def record_timing(pytestconfig):
    def record(program, contender, timing):
        pytestconfig.stash.setdefault(TIMINGS, {}).setdefault(program, {})[contender] = timing

    return record


@pytest.fixture
def record_size(pytestconfig):
    def record(program, power, ours, numpy):
        pytestconfig.stash.setdefault(SIZES, {}).setdefault(program, {})[power] = ours, numpy

    return record


@pytest.fixture
def record_pair(pytestconfig):
    def record(row, contender, seconds):
        pytestconfig.stash.setdefault(PAIRS, {}).setdefault(row, {})[contender] = seconds

    return record


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if rows := list(report.rows(config.stash.get(TIMINGS, {}))):
        terminalreporter.section("how many times faster refcomp is, by medians")
        terminalreporter.line("\n".join(report.program_table(rows)))
        if path := config.getoption("plot"):
            report.plot(rows, path)
    if sizes := config.stash.get(SIZES, {}):
        terminalreporter.section("how many times faster than NumPy; * is over 1.1 times plus 2 µs")
        terminalreporter.line("\n".join(report.size_table(sizes)))
    if pairs := config.stash.get(PAIRS, {}):
        terminalreporter.section("refcomp's ms, and how many times faster that is than the other")
    for row, seconds in pairs.items():
        if ours := seconds.pop("refcomp", None):
            others = "".join(f"{theirs / ours:10.2f}x  {name}" for name, theirs in seconds.items())
            terminalreporter.line(f"{row:32}{1000 * ours:10.4f}{others}")
