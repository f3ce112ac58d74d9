"""Whole jobs under mpiexec: the tests beside this file, training, memory, cores and faults."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from emitters.c import cores

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
START = "import os, signal, sys, time\nimport numpy as np\nimport refcomp as rc\n"
JOINED = START + "dist = rc.distributed\nrank = dist.rank()\n"
IS_MPICH = MPIEXEC and b"HYDRA" in subprocess.check_output([MPIEXEC, "--version"])

pytest.importorskip("mpi4py")
pytestmark = pytest.mark.skipif(not MPIEXEC, reason="needs mpiexec")


def launch(ranks, *arguments, seconds=120, **environment):
    """A job that hangs fails the test. No ranks means no mpiexec."""
    command = [*[MPIEXEC, "-n", str(ranks)] * bool(ranks), sys.executable, *map(str, arguments)]
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {k: x for k, x in os.environ.items() if not k.startswith("PYTEST_")}
    variables |= {"PYTHONPATH": search, **environment}
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, env=variables, text=True, **pipes) as job:
        try:
            output, errors = job.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            job.send_signal(signal.SIGTERM)
            pytest.fail(f"The job hangs: {job.communicate()}")
    return subprocess.CompletedProcess(command, job.returncode, output, errors)


@pytest.fixture
def job(tmp_path):
    def run(ranks, script, **settings):
        (path := tmp_path / "job.py").write_text(script)
        return launch(ranks, path, **settings)

    return run


def output_of(done):
    assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
    return done.stdout


def passing_ranks(ranks, *files):
    command = "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *(HERE / x for x in files)
    return len(re.findall(r"\d+ passed", output_of(launch(ranks, *command, seconds=900))))


def test_the_other_tests_hold_on_three_ranks():
    assert passing_ranks(3, "test_collectives.py", "test_sharding.py") == 3


@pytest.mark.gpu
def test_the_tests_for_a_gpu_hold_on_two_ranks():
    assert passing_ranks(2, "test_nccl.py") == 2


TRAINING = f"""{START}
from examples import train

dist, (characters, tokens) = rc.distributed, train.read_text(None)
stream, rank, ranks = train.batches(tokens, 6, 8), dist.rank(), dist.world_size()
is_sharded = "SHARD" in os.environ
model = train.new_model(len(characters), 8, 32, 2, dist.fully_shard if is_sharded else dict)
state, losses = (model, train.zeros_like(model), train.zeros_like(model)), []
step = rc.compile(train.sharded_step if is_sharded else train.step)
for count in range(1, 21):
    rows = np.array_split(next(stream), ranks)[rank]
    losses.append(float(step(*state, rows, float(count), 3e-3, *[len(rows) / 6] * is_sharded)))
assert ("mpi4py" in sys.modules) == (ranks > 1)
if rank == 0:
    print(losses)
"""


def test_losses_follow_the_single_process_for_twenty_steps(job):
    expected = json.loads(output_of(job(0, TRAINING)))
    assert len(expected) == 20 and expected[-1] < 0.8 * expected[0]
    for ranks in (1, 2, 3, 4):
        found = json.loads(output_of(job(ranks, TRAINING, SHARD="1", seconds=300)))
        np.testing.assert_allclose(found, expected, rtol=1e-5, err_msg=f"{ranks} ranks")


def test_the_example_prints_what_one_process_would():
    small = "examples/train.py", "--width=32", "--context=8", "--batch=6", "--steps=3", "--sample=9"
    alone, together = (
        re.sub(r" +\S+ ms", "", output_of(launch(ranks, *small, *flags)))
        for ranks, *flags in ([0], [2, "--shard"])
    )
    assert together == alone and alone.count("loss") == 2
    refused = launch(2, *small, "--shard", "--batch=1")
    assert refused.returncode and "at least the number of ranks, 2" in refused.stderr


def test_the_manuals_examples(job):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.S)
    assert output_of(job(2, "".join(examples))) == "True (8, 8)\n"


def test_four_ranks_each_hold_a_quarter(job):
    script = f"""{JOINED}
import tracemalloc
from examples import train

tracemalloc.start()
model = train.new_model(101, 64, 256, 6, dist.fully_shard if dist.world_size() > 1 else dict)
state = model, train.zeros_like(model), train.zeros_like(model)
most = dist.all_reduce(np.array(tracemalloc.get_traced_memory()), "max")
if rank == 0:
    print(most.tolist())
"""
    alone, shared = (np.array(json.loads(output_of(job(ranks, script)))) for ranks in (0, 4))
    assert alone[0] > 50e6 and (shared <= 0.35 * alone).all()


@pytest.mark.parametrize(
    ("own", "launchers", "expected"), [(7, 7, [3, 2, 2]), (2, 8, [2, 2, 2]), (2, 2, [1, 1, 1])]
)
def test_the_ranks_of_a_host_divide_its_cores(monkeypatch, tmp_path, own, launchers, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda other: range(launchers if other else own))
    for name, value in {"PMI_RANK": "4", "PMI_SIZE": "6", "MPI_LOCALNRANKS": "3"}.items():
        monkeypatch.setenv(name, value)
    for rank, count in enumerate(expected):
        monkeypatch.setenv("MPI_LOCALRANKID", str(rank))
        assert cores.available(tmp_path) == count


@pytest.mark.skipif(not IS_MPICH, reason="Open MPI binds each rank")
def test_mpiexec_says_how_many_share_the_host(job):
    script = f"{JOINED}from emitters.c import cores\nprint(dist.all_reduce(cores.available()))"
    assert "".join(output_of(job(2, script)).split()) == str(max(cores.available(), 2)) * 2


STEP = "rc.compile(lambda x: dist.all_reduce(x[np.array([x.size * bad])]))(np.ones(4))"
DIED = r"rank 1 \(process \d+ .* died" if IS_MPICH else "process rank 1 with PID"
FAULTS = {
    "exception": ("if bad: 1 / 0", "ZeroDivisionError", "rank 1 has raised ZeroDivisionError"),
    "compiled": (STEP, "rank 1 has raised IndexError"),
    "killed": ("if bad: os.kill(os.getpid(), signal.SIGKILL)", DIED),
    "os._exit": ("if bad: os._exit(0)", DIED),
    "sys.exit": ("if bad: sys.exit()", "rank 1: the end of its program"),
    "shape": (
        "dist.all_gather({'a': np.ones(2), 'b': np.ones((2, 3 + bad))})",
        r"rank 1: all_gather\(axis=0\) with \['b'\] float64\[\d, 4\], at job.py:7",
        r"rank 0, rank 2: all_gather\(axis=0\) with \['b'\] float64\[\d, 3\], at job.py:7",
    ),
    "compiled shape": (
        "rc.compile(lambda x: dist.all_reduce(x) * 2)(np.ones((2, 3) if bad else (3, 2)))",
        r"rank 1: all_reduce\(op='sum'\) with float64\[2, 3\], at job.py:7",
    ),
    "root": ("dist.broadcast(1.0, root=bad)", r"rank 1: broadcast\(root=1\)"),
    "parameter": (
        "np.asarray(dist.fully_shard([np.ones(9), np.ones(9)])[bad])",
        r"rank 1: a gather of parameters with shards0\[1\]",
    ),
    "branch": (
        "rc.compile(lambda w, x: abs(w) if x else w)(dist.fully_shard(np.ones(3)), np.array(bad))",
        "rank 1: the end of its work on shards at line 7",
    ),
    "swallowed": (
        "try: dist.all_reduce(np.ones(1, 'f' if bad else 'i'))\nexcept Exception: sys.exit()",
        r"rank 1: all_reduce\(op='sum'\) with float32\[1\]",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_the_job_and_names_the_rank(job, fault):
    code, *messages = FAULTS[fault]
    done = job(3, f"{JOINED}bad = int(rank == 1)\n{code}\ndist.all_reduce(1.0)\nprint('went on')")
    assert done.returncode != 0 and "went on" not in done.stdout
    assert [x for x in messages if not re.search(x, done.stderr)] == [], done.stderr
    assert not re.search("rank [02] .* died", done.stderr)


@pytest.mark.parametrize(
    ("code", "message"),
    [("1 / 0", "rank 1 has raised ZeroDivisionError"), ("sys.exit()", "rank 0 has waited 5 s")],
)
@pytest.mark.skipif(not IS_MPICH, reason="other launchers report this themselves")
def test_a_rank_that_never_joins(job, code, message):
    script = f"{START}if os.environ['PMI_RANK'] == '1': {code}\nrc.distributed.rank()"
    done = job(2, script, REFCOMP_JOIN_SECONDS="60" if "raised" in message else "5")
    assert done.returncode != 0 and message in done.stderr


def test_a_job_without_mpi4py_does_not_run_as_several_worlds_of_one(job):
    done = job(2, f"{START}sys.modules['mpi4py'] = None\nprint(rc.distributed.world_size())")
    assert (
        done.returncode != 0 and "Install the mpi extra" in done.stderr and "1" != done.stdout[:1]
    )


def test_a_rank_may_spawn_workers_that_import_its_program(job):
    script = f"""{JOINED}
import multiprocessing


def work():
    try:
        dist.all_reduce(1.0)
    except rc.RefcompError as error:
        return dist.rank() if "is no rank" in str(error) else None


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(work) == rank
    print(dist.all_reduce(1))
"""
    assert output_of(job(2, script)).count("2") == 2


def test_ranks_may_fork_use_mpi4py_and_end_at_different_times(job):
    script = f"""{JOINED}
from mpi4py import MPI

import warnings  # MPI has threads, so from 3.12 on Python warns of the next line
warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
if not (child := os.fork()):
    try:
        dist.all_reduce(1.0)
    except rc.RefcompError as error:
        os._exit(7 * ("forked" in str(error)))
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
assert MPI.COMM_WORLD.allreduce(rank) == dist.all_reduce(rank) == 1
time.sleep(rank / 2)
print("done")
"""
    assert output_of(job(2, script)).count("done") == 2
