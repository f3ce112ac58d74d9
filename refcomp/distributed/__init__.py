"""Several processes, started by `mpiexec`: collectives, and parameters that they share out.

Without `mpiexec` the world has one rank. With it, importing this waits for all of them.
"""

from refcomp.distributed.collectives import (
    all_gather,
    all_reduce,
    broadcast,
    rank,
    reduce_scatter,
    world_size,
)
from refcomp.distributed.sharded import Sharded
from refcomp.distributed.sharding import fully_shard, unshard
from refcomp.world import world as _world
from refcomp.world.launcher import launch as _launch

if _launch().size > 1:
    _world()

__all__ = [
    "Sharded",
    "all_gather",
    "all_reduce",
    "broadcast",
    "fully_shard",
    "rank",
    "reduce_scatter",
    "unshard",
    "world_size",
]
