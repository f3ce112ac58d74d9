"""The first call in a new process, with the cache that an earlier one has filled.

Run as a script, with a program and a contender, this is that process.
"""

import functools
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
CONTENDERS = "refcomp", "torch.compile", "jax.jit"
WIDTH, HEADS, LAYERS, CONTEXT, POSITION, TOKEN = 768, 12, 12, 128, 5, 42


def training_step(contender):
    import test_training

    return test_training.STEPS[contender](test_training.start("default"), "cpu")


def gpt2_weights():
    """Random, in GPT-2's shapes."""
    line = np.random.default_rng(0).standard_normal(1_000_003, np.float32) / 16
    layer = {"ln_1": (WIDTH,), "ln_2": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH)}
    layer |= {"attn.c_proj": (WIDTH, WIDTH), "mlp.c_fc": (WIDTH, 4 * WIDTH)}
    layer |= {"mlp.c_proj": (4 * WIDTH, WIDTH)}
    shapes = {f"h.{k}.{name}": x for k in range(LAYERS) for name, x in layer.items()}
    shapes["ln_f"] = (WIDTH,)
    found = {f"{name}.bias": np.resize(line, x[-1:]) for name, x in shapes.items()}
    shapes |= {"wte": (50257, WIDTH), "wpe": (1024, WIDTH)}
    return found | {f"{name}.weight": np.resize(line, x) for name, x in shapes.items()}


def peers_decoding(xp, store, weights, cache, token, at, places):
    """With a dense cache, which is less for them to trace than pages would be."""

    def norm(x, name):
        x = x - x.mean()
        x = x / xp.sqrt((x * x).mean() + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][token] + weights["wpe.weight"][at]
    for k in range(LAYERS):
        q, *new = linear(norm(x, f"h.{k}.ln_1"), f"h.{k}.attn.c_attn").reshape(3, HEADS, 1, -1)
        cache[k] = keys, values = [store(old, at, each) for old, each in zip(cache[k], new)]
        scores = xp.where(places <= at, q @ keys.swapaxes(1, 2) / 8, -math.inf)
        e = xp.exp(scores - xp.amax(scores, -1)[..., None])
        x = x + linear((e / e.sum(-1)[..., None] @ values).reshape(1, -1), f"h.{k}.attn.c_proj")
        y = linear(norm(x, f"h.{k}.ln_2"), f"h.{k}.mlp.c_fc")
        y = 0.5 * y * (1 + xp.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))
        x = x + linear(y, f"h.{k}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T, cache


def gpt2_decoding_step(contender):
    weights, token, at = gpt2_weights(), np.array([TOKEN]), np.array([POSITION])
    if contender == "refcomp":
        import generate
        import language_models

        config = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": 1024}
        model = language_models.GPT2(config, language_models.Storage(weights))
        generator = generate.Generator(model, 1, CONTEXT)
        generator.cache.reserve(0, CONTEXT)
        return lambda: generator.decode(token[None], at)[0].max()
    shape = HEADS, CONTEXT, WIDTH // HEADS
    cache = [[np.zeros(shape, np.float32) for _ in range(2)] for _ in range(LAYERS)]
    given = weights, cache, token, at, np.arange(CONTEXT)
    if contender == "jax.jit":
        import jax

        step = functools.partial(peers_decoding, jax.numpy, lambda x, at, y: x.at[:, at].set(y))
        compiled = jax.jit(step, donate_argnums=1)
        given = jax.block_until_ready(jax.device_put(given))
    else:
        import torch

        step = functools.partial(peers_decoding, torch, lambda x, at, y: x.index_copy_(1, at, y))
        compiled = torch.compile(step, fullgraph=True, dynamic=False)
        given = torch.utils._pytree.tree_map(torch.from_numpy, given)
    return lambda: np.asarray(compiled(*given)[0]).max()


PROGRAMS = {"training step": training_step, "GPT-2 decoding": gpt2_decoding_step}


@pytest.mark.parametrize("program", PROGRAMS)
def test_first_call(record_pair, pytestconfig, tmp_path, program):
    if pytestconfig.getoption("device") != "cpu":
        pytest.skip("is for the CPU")
    pytest.importorskip("torch"), pytest.importorskip("jax")
    folders = "REFCOMP_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"
    variables = {name: str(tmp_path / name) for name in folders} | {
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "examples"])),
    }

    def first_call(contender):
        command = sys.executable, __file__, program, contender
        return [*map(float, subprocess.check_output(command, env=os.environ | variables).split())]

    cold, *warm = ([first_call(each) for each in CONTENDERS] for _ in range(4))
    for k, contender in enumerate(CONTENDERS):
        assert [each[k][0] for each in warm] == pytest.approx([cold[1][0]] * len(warm), rel=1e-3)
        record_pair(f"{program}, cold", contender, cold[k][1])
        record_pair(f"{program}, warm", contender, statistics.median(x[k][1] for x in warm))


if __name__ == "__main__":
    run = PROGRAMS[sys.argv[1]](sys.argv[2])
    start = time.perf_counter()
    print(float(run()), time.perf_counter() - start)
