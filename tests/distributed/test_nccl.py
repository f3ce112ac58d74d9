"""Collectives on device arrays. Ranks that share a GPU go through the host instead of NCCL."""

import logging

import ml_dtypes
import numpy as np
import pytest
from ranks import RANK, SIZE, close, of_all, of_rank
from test_collectives import DTYPES, everything, expected_of
from test_sharding import each_checkpointed, new_model, plain, rows_of, summed_over_ranks

import refcomp as rc
from examples import train
from refcomp import distributed as dist
from refcomp.runtime.cuda import nccl
from refcomp.trees import tree_map
from refcomp.world.exchange import Exchange, Part, Pattern

pytestmark = pytest.mark.filterwarnings("ignore:Collectives copy device arrays.*share a GPU")

DTYPE_OF = {0: "i1", 1: "u1", 2: "i4", 3: "u4", 4: "i8", 5: "u8", 6: "f2", 7: "f4", 8: "f8"}
DTYPE_OF[9] = ml_dtypes.bfloat16


def as_nccl_documents(calls, memories):
    """One call of each rank, on addresses in that rank's bytes."""
    (name, *_, count, code, last), ranks = (*calls[0][:5], calls[0][-1]), len(calls)
    assert len({(call[0], *call[3:]) for call in calls}) == 1
    dtype = np.dtype(DTYPE_OF[code])

    def at(rank, which, length):
        start = calls[rank][which]
        return memories[rank][start : start + length * dtype.itemsize].view(dtype)

    for rank in range(ranks):
        if name == "ncclBroadcast":
            at(rank, 2, count)[:] = at(last, 1, count)
        elif name == "ncclAllGather":
            at(rank, 2, count * ranks)[:] = np.concatenate([at(k, 1, count) for k in range(ranks)])
        elif name == "ncclReduceScatter":
            at(rank, 2, count)[:] = np.split(
                sum(at(k, 1, count * ranks) for k in range(ranks)), ranks
            )[rank]
        elif name == "ncclAllReduce" or (name, rank) == ("ncclReduce", last):
            at(rank, 2, count)[:] = sum(at(k, 1, count) for k in range(ranks))


@pytest.mark.parametrize("pattern", Pattern)
@pytest.mark.parametrize("rows", [0, 2, 8, 9])
@pytest.mark.parametrize("dtype", ["f4", "i8", ml_dtypes.bfloat16])
def test_the_calls_for_four_gpus_in_a_model_of_nccl(pattern, rows, dtype):
    exchange = Exchange(pattern, "", (Part("", np.dtype(dtype), (rows, 3)),), root=2)
    given = [of_rank(k, exchange.shapes(k, 4)[0][0], dtype) for k in range(4)]
    memories = [np.zeros(1024, np.uint8) for _ in given]
    for memory, x in zip(memories, given):
        memory[8 : 8 + x.nbytes] = x.ravel().view(np.uint8)
    for call in nccl.calls(exchange, [8], [512], 4):
        as_nccl_documents([call] * 4, memories)
    for rank, memory in enumerate(memories):
        expected = {
            Pattern.ALL_REDUCE: lambda _: sum(given),
            Pattern.ALL_GATHER: lambda _: np.concatenate(given),
            Pattern.REDUCE_SCATTER: lambda rank: np.array_split(sum(given), 4)[rank],
            Pattern.BROADCAST: lambda _: given[2],
        }[pattern](rank)
        np.testing.assert_array_equal(memory[512:].view(dtype)[: expected.size], expected.ravel())
        assert not memory[512 + expected.nbytes :].any()


@pytest.mark.gpu
def test_nccl_serves_a_world_of_one(caplog, monkeypatch):
    called, call = [], nccl._call
    monkeypatch.setattr(nccl, "_call", lambda name, *x: (called.append(name), call(name, *x)))
    nccl._communicator.cache_clear()
    with caplog.at_level(logging.DEBUG, "refcomp.collectives"):
        found = rc.compile(everything)(rc.to_device(of_rank(RANK, (5, 2)), "cuda"))
    assert all(x.device == "cuda" for x in found)
    tree_map(close, rc.to_numpy(found), expected_of(of_all((5, 2))))
    if SIZE == 1:
        assert "NCCL serves rank 0 of 1" in caplog.text
        assert {"ncclAllReduce", "ncclAllGather", "ncclReduceScatter", "ncclBroadcast"} < {*called}


@pytest.mark.gpu
@pytest.mark.skipif(SIZE > 1, reason="forces the calls for uneven shares")
@pytest.mark.parametrize("pattern", [Pattern.ALL_GATHER, Pattern.REDUCE_SCATTER])
def test_nccl_takes_the_calls_for_uneven_shares(pattern):
    source, target = rc.to_device((np.arange(7.0), np.zeros(7)), "cuda")
    part = Part("", source.dtype, (7,))
    nccl._communicator().queue(
        nccl.share_by_share(pattern, part, source.pointer, target.pointer, 1)
    )()
    close(rc.to_numpy(target), np.arange(7.0))


@pytest.mark.gpu
def test_every_dtype_outside_a_compiled_function():
    dtypes = [each for each in DTYPES if np.dtype(each).kind != "c"]
    arrays = rc.to_device([of_rank(RANK, (3,), each) for each in dtypes], "cuda")
    found = rc.to_numpy((dist.all_reduce(arrays), dist.all_gather(arrays)))
    for dtype, total, whole in zip(dtypes, *found):
        stack = of_all((3,), dtype)
        expected = stack.sum(0, dtype=None if dtype is bool else dtype)
        np.testing.assert_array_equal(total, expected, strict=True)
        np.testing.assert_array_equal(whole, stack.ravel(), strict=True)


@pytest.mark.gpu
def test_kernels_and_collectives_wait_for_each_other():
    """The arrays are so large that a missing wait would read old values."""

    def f(x):
        for _ in range(4):
            x = dist.all_reduce(np.sqrt(x * x) + 1, "mean")[::-1] + 1
        return x

    compiled, x = (
        rc.compile(f),
        rc.to_device(np.zeros(1 << (26 if SIZE == 1 else 16), "f4"), "cuda"),
    )
    for _ in range(5):
        x = compiled(x)
    assert (rc.to_numpy(x) == 40).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("loss", "budget"), [(plain, 0), (each_checkpointed, 1)])
def test_gradients_of_shards(loss, budget):
    model = dist.fully_shard(rc.to_device(new_model(), "cuda"))
    found = rc.compile(rc.grad(loss), activation_memory_budget=budget)(
        model, rc.to_device(rows_of(RANK), "cuda")
    )
    assert found[0]["w"].shard.device == "cuda"
    tree_map(close, dist.unshard(found), summed_over_ranks(loss))


@pytest.mark.gpu
def test_twenty_losses_follow_those_of_the_whole_model():
    characters, tokens = train.read_text(None)
    models = [train.new_model(len(characters), 8, 32, 2, keep) for keep in (dict, dist.fully_shard)]
    whole, shards = (
        rc.to_device((x, train.zeros_like(x), train.zeros_like(x)), "cuda") for x in models
    )
    step, sharded_step = rc.compile(train.step), rc.compile(train.sharded_step)
    for count, batch in zip(np.arange(1.0, 21).tolist(), train.batches(tokens, 6, 8)):
        batch, rows = rc.to_device((batch, np.array_split(batch, SIZE)[RANK]), "cuda")
        found = sharded_step(*shards, rows, count, 3e-3, len(rows) / 6)
        np.testing.assert_allclose(float(found), float(step(*whole, batch, count, 3e-3)), rtol=1e-5)
