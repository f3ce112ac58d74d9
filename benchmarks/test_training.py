"""A step of examples/train.py beside its peers, and under each activation memory budget."""

import functools
import itertools
import statistics
import timeit

import numpy as np
import pytest

import refcomp as rc
from examples import train

RATE = 3e-3
BUDGETS = 0, 0.25, 0.5, 0.75, 1
# The example's defaults are too small to fill a GPU.
SIZES = {
    "default": {"batch": 16, "context": 64, "width": 128, "layers": 2},
    "large": {"batch": 32, "context": 256, "width": 512, "layers": 4},
}


def start(size):
    """The model, Adam's two averages, and a batch."""
    (characters, tokens), sizes = train.read_text(None), dict(SIZES[size])
    batch = next(train.batches(tokens, sizes.pop("batch"), sizes["context"]))
    model = train.new_model(len(characters), **sizes)
    return model, train.zeros_like(model), train.zeros_like(model), batch


# Each of these gives a function that takes one step, waits for all of it, and returns the loss.


def refcomp_step(inputs, device, budget=1.0):
    compiled = rc.compile(train.step, activation_memory_budget=budget)
    arguments, counts = rc.to_device(inputs, device), itertools.count(1.0)

    def run():
        value = compiled(*arguments, next(counts), RATE)
        if device == "cuda":
            rc.synchronize()
        return value

    return run


def torch_step(inputs, device, mode=None):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA device")

    class OnDevice:
        """torch, but with its ranges made where the model is."""

        amax, exp, log, mean, sqrt = torch.amax, torch.exp, torch.log, torch.mean, torch.sqrt
        sum, tanh, where = torch.sum, torch.tanh, torch.where
        arange = functools.partial(torch.arange, device=device)

    def step(model, means, squares, batch, count):
        gradients, value = torch.func.grad_and_value(lambda m: train.loss(OnDevice, m, batch))(
            model
        )
        # As in torch's own capturable Adam: a Python number would be compiled in.
        count += 1
        train.adam(torch, model, gradients, means, squares, count, RATE)
        return value

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=False, mode=mode)
    arguments = torch.utils._pytree.tree_map(lambda x: torch.from_numpy(x).to(device), inputs)
    count = torch.zeros((), device=device)
    if mode:
        if device != "cuda":
            pytest.skip("this mode is for CUDA graphs")
        # Otherwise torch records no graph of a step that writes to its arguments.
        for tensor in torch.utils._pytree.tree_leaves([arguments, count]):
            torch._dynamo.mark_static_address(tensor)

    def run():
        value = compiled(*arguments, count)
        if device == "cuda":
            torch.cuda.synchronize()
        return value

    return run


def jax_step(inputs, device):
    jax = pytest.importorskip("jax")
    try:
        target = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip(f"this JAX has no {device} device")
    jax.config.update("jax_enable_x64", False)
    # The others multiply in full float32, where JAX would use TF32 on a GPU.
    jax.config.update("jax_default_matmul_precision", "highest")

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, batch, count):
        model, means, squares = state
        value, gradients = jax.value_and_grad(train.loss, argnums=1)(jax.numpy, model, batch)
        train.adam(jax.numpy, model, gradients, means, squares, count, RATE)
        return value, state

    *state, batch = jax.device_put(inputs, target)
    counts = itertools.count(1.0)

    def run():
        value, state[:] = step(state, batch, next(counts))
        # All the results of a call become ready together.
        return value.block_until_ready()

    return run


STEPS = {
    "refcomp": refcomp_step,
    "torch.compile": torch_step,
    "reduce-overhead": functools.partial(torch_step, mode="reduce-overhead"),
    "jax.jit": jax_step,
}


@pytest.fixture
def device(pytestconfig):
    return pytestconfig.getoption("device")


@pytest.fixture(params=SIZES)
def size(request, device):
    if (request.param, device) == ("large", "cpu"):
        pytest.skip("a step would take many seconds")
    return request.param


def median_step(benchmark, group, run, size):
    """Time `run`, once its first loss is seen to be NumPy's and its later ones to be lower."""
    model, _, _, batch = start(size)
    first, *_, last = (float(rc.to_numpy(run())) for _ in range(20))
    np.testing.assert_allclose(first, train.loss(np, model, batch), rtol=1e-5)
    assert last < first
    benchmark.group = group
    # A fixed count, so that each contender has learnt the batch equally well.
    benchmark.pedantic(run, rounds=60)
    return benchmark.stats["median"] if benchmark.stats else None


@pytest.mark.parametrize("contender", STEPS)
def test_step(benchmark, record_pair, device, size, contender):
    row = f"training step, {size}"
    if seconds := median_step(benchmark, row, STEPS[contender](start(size), device), size):
        record_pair(row, contender, seconds)


@pytest.mark.parametrize("budget", BUDGETS)
def test_budget(benchmark, record_pair, device, size, budget):
    model, *_, batch = arguments = rc.to_device(start(size), device)
    loss = rc.compile(lambda model: train.loss(np, model, batch), activation_memory_budget=budget)
    saved = rc.vjp(loss, model)[1].saved_bytes
    step = rc.compile(train.step, activation_memory_budget=budget)
    peak = step.explain(*arguments, 1.0, RATE).peak_bytes
    benchmark.extra_info.update(saved_bytes=saved, peak_bytes=peak)
    run = refcomp_step(start(size), device, budget)
    if seconds := median_step(benchmark, f"budgets, {size}", run, size):
        row = (
            f"{size}, budget {budget:4.2f}: saved {saved / 1e6:7.1f} MB, peak {peak / 1e6:7.1f} MB"
        )
        record_pair(row, "refcomp", seconds)


def test_budgets_in_turn(record_pair, device, size):
    """A machine's speed drifts by more than budgets differ, so here their steps alternate."""
    runs = [refcomp_step(start(size), device, budget) for budget in BUDGETS]
    rounds = [[timeit.timeit(run, number=1) for run in runs] for _ in range(100)]
    for budget, seconds in zip(BUDGETS, zip(*rounds[1:])):
        record_pair(f"{size}, budget {budget:4.2f}, in turn", "refcomp", statistics.median(seconds))
