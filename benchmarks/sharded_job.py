"""What test_sharding.py runs under mpiexec, with one thread for each rank. Rank 0 prints JSON."""

import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import refcomp as rc
from examples import train
from refcomp import distributed as dist

RATE = 3e-3
SIZES = {
    "default": {"batch": 16, "context": 64, "width": 128, "layers": 2},
    "long": {"batch": 32, "context": 128, "width": 128, "layers": 2},
    "deep": {"batch": 4, "context": 32, "width": 512, "layers": 24},
}
RANK, RANKS = dist.rank(), dist.world_size()


def start(size, keep=dict):
    (characters, tokens), sizes = train.read_text(None), dict(SIZES[size])
    batch = next(train.batches(tokens, sizes.pop("batch"), sizes["context"]))
    return train.new_model(len(characters), **sizes, keep=keep), batch


def refcomp_step(model, batch, is_sharded):
    state, counts = (model, train.zeros_like(model), train.zeros_like(model)), itertools.count(1.0)
    if not is_sharded:
        step = rc.compile(train.step)
        return lambda: step(*state, batch, next(counts), RATE)
    step, rows = rc.compile(train.sharded_step), np.array_split(batch, RANKS)[RANK]
    return lambda: step(*state, rows, next(counts), RATE, len(rows) / len(batch))


def fsdp_step(model, batch, is_compiled):
    """The same model in PyTorch's own layers, with its fused attention and Adam."""
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.nn import functional

    class Layer(torch.nn.Module):
        def __init__(self, weights):
            super().__init__()
            for name, x in weights.items():
                self.register_parameter(name, torch.nn.Parameter(torch.from_numpy(x.copy())))

        def both(self, name):
            return getattr(self, name), getattr(self, name + "_bias")

        def linear(self, name, x):
            matrix, bias = self.both(name)
            return functional.linear(x, matrix.T, bias)

        def normed(self, name, x):
            return functional.layer_norm(x, x.shape[-1:], *self.both(name))

    class Block(Layer):
        def forward(self, x):
            heads = self.linear("qkv", self.normed("norm1", x))
            q, k, v = heads.unflatten(2, (3, -1, train.HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.linear("mix", mixed.transpose(1, 2).flatten(2))
            up = self.linear("up", self.normed("norm2", x))
            return x + self.linear("down", functional.gelu(up, approximate="tanh"))

    class Model(Layer):
        def __init__(self):
            super().__init__(model[0] | model[-1])
            self.blocks = torch.nn.Sequential(*map(Block, model[1:-1]))

        def forward(self, rows):
            x = self.blocks(self.token[rows[:, :-1]] + self.position)
            logits = self.linear("out", self.normed("norm", x))
            return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    net, mesh = Model(), torch.distributed.init_device_mesh("cpu", (RANKS,))
    for block in net.blocks:
        if is_compiled:
            block.compile()
        fully_shard(block, mesh=mesh)
    fully_shard(net, mesh=mesh)
    decays = train.MEAN_DECAY, train.SQUARE_DECAY
    adam = torch.optim.Adam(net.parameters(), RATE, decays, fused=True)
    rows = torch.from_numpy(np.array_split(batch, RANKS)[RANK])

    def run():
        adam.zero_grad()
        (value := net(rows)).backward()
        adam.step()
        torch.distributed.all_reduce(value := value.detach() / RANKS)
        return value

    return run


def speed(size, folder):
    """The median step of each contender. They take turns, since a machine's speed drifts."""
    import torch

    torch.set_num_threads(1)
    store = torch.distributed.FileStore(f"{folder}/store", RANKS)
    torch.distributed.init_process_group("gloo", store=store, rank=RANK, world_size=RANKS)
    model, batch = start(size)
    runs = {
        "two that send nothing": refcomp_step(model, np.array_split(batch, RANKS)[RANK], False),
        "one process": refcomp_step(*start(size), False) if RANK == 0 else lambda: 0,
        "refcomp": refcomp_step(*start(size, dist.fully_shard), True),
        "FSDP": fsdp_step(*start(size), False),
        "compiled FSDP": fsdp_step(*start(size), True),
    }
    losses = {name: [float(run()) for _ in range(4)] for name, run in runs.items()}
    seconds = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(30 if size == "default" else 10), runs.items()):
        dist.all_reduce(0)
        run()
        begun = time.perf_counter()
        for _ in range(5):
            run()
        seconds[name].append((time.perf_counter() - begun) / 5)
    torch.distributed.destroy_process_group()
    return {"losses": losses, "seconds": {k: statistics.median(x) for k, x in seconds.items()}}


def resident(field="VmRSS"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def memory(size):
    """Resident bytes beyond those at the start, on the rank that has most."""
    before = resident()
    model, batch = start(size, dist.fully_shard if RANKS > 1 else dict)
    state = model, train.zeros_like(model), train.zeros_like(model)
    held = resident() - before
    del state
    run = refcomp_step(model, batch, RANKS > 1)
    first, *_, last = (float(run()) for _ in range(3))
    assert last != first
    most = dist.all_reduce({"state": held, "peak": resident("VmHWM") - before}, "max")
    return {name: int(x) for name, x in most.items()}


if __name__ == "__main__":
    found = {"speed": speed, "memory": memory}[sys.argv[1]](*sys.argv[2:])
    if RANK == 0:
        print(json.dumps(found))
