"""Sharded training under mpiexec, beside one process and PyTorch's FSDP."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent


def job(ranks, *arguments):
    pytest.importorskip("mpi4py")
    variables = {"REFCOMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables["PYTHONPATH"] = f"{HERE.parent}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    command = "mpiexec", "-n", str(ranks), sys.executable, HERE / "sharded_job.py", *arguments
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("size", ["default", "long"])
def test_two_ranks(record_pair, tmp_path, size):
    pytest.importorskip("torch")
    found = job(2, "speed", size, tmp_path)
    losses = found["losses"]
    for name in ("refcomp", "FSDP", "compiled FSDP"):
        np.testing.assert_allclose(losses[name], losses["one process"], rtol=1e-4, err_msg=name)
    for name, seconds in found["seconds"].items():
        record_pair(f"two ranks, {size}", name, seconds)


def test_memory_on_four_ranks(capsys):
    alone, shared = (job(ranks, "memory", "deep") for ranks in (1, 4))
    with capsys.disabled():
        for name, nbytes in shared.items():
            share = nbytes / alone[name]
            print(f"\n{name}: {nbytes / 1e6:.0f} of {alone[name] / 1e6:.0f} MB, {share:.1%}")
    assert shared["state"] <= 0.35 * alone["state"]
