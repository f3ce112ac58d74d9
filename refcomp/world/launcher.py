"""What `mpiexec` has told this process in its environment. Reading that starts no MPI."""

from __future__ import annotations

import os
import stat
from typing import NamedTuple

# The rank, the size of the world, and the same on this host: of MPICH and its kin, Open MPI, Slurm.
_VARIABLES = (
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", None),
)
_CLAIM = "_REFCOMP_RANK"


class Launch(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # also 1 under Slurm, which gives each task cores of its own


def launch() -> Launch:
    for names in _VARIABLES:
        texts = [os.environ.get(name or "", "") for name in names]
        if texts[0].isdecimal() and texts[1].isdecimal():
            return Launch(*(int(x) if x.isdecimal() else y for x, y in zip(texts, Launch())))
    return Launch()


def is_child_of_a_rank() -> bool:
    """Such a process inherits the variables. The first one to ask is the rank, and says so."""
    if (own := launch()).size == 1:
        return False
    place, _, process = os.environ.get(_CLAIM, "").partition(" is ")
    if place != str(own):
        os.environ[_CLAIM] = f"{own} is {os.getpid()}"
    return place == str(own) and process != str(os.getpid())


def hydra_socket() -> int | None:
    """The line to MPICH's launcher."""
    try:
        descriptor = int(os.environ["PMI_FD"])
        is_socket = stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    except (KeyError, ValueError, OSError):
        return None
    return descriptor if is_socket and "MPI_LOCALNRANKS" in os.environ else None
