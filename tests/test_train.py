"""examples/train.py: it learns, it agrees with JAX, and it refuses bad input in one line."""

import itertools
import re

import numpy as np
import pytest

import refcomp as rc
from examples import train

SMALL = ["--width=32", "--layers=1", "--context=8", "--batch=4"]
RATE = 3e-3


def losses_printed(output):
    return [float(found) for found in re.findall(r"loss (\S+)", output)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_the_text_that_the_user_names(tmp_path, capsys, device):
    path = tmp_path / "text.txt"
    path.write_text("naïve fox; " * 50, "utf-8")
    train.main([str(path), *SMALL, "--steps=110", "--sample=22", f"--device={device}"])
    output = capsys.readouterr().out
    first, *_, last = losses_printed(output)
    assert last < 0.2 * first
    assert "step   110" in output and "naïve fox" in output


def jax_losses(model, batches):
    jax = pytest.importorskip("jax")

    @jax.jit
    def step(model, means, squares, batch, count):
        value, gradients = jax.value_and_grad(train.loss, argnums=1)(jax.numpy, model, batch)
        train.adam(jax.numpy, model, gradients, means, squares, count, RATE)
        return value, (model, means, squares)

    state = model, train.zeros_like(model), train.zeros_like(model)
    with jax.default_device(jax.devices("cpu")[0]):
        for count, batch in enumerate(batches, 1):
            value, state = step(*state, batch, float(count))
            yield float(value)


@pytest.fixture(scope="module")
def reference():
    characters, tokens = train.read_text(None)
    sizes = {"vocabulary": len(characters), "context": 16, "width": 64, "layers": 2}
    batches = list(itertools.islice(train.batches(tokens, 4, sizes["context"]), 50))
    return sizes, batches, list(jax_losses(train.new_model(**sizes), batches))


@pytest.mark.parametrize(
    ("device", "budget"), [("cpu", 1), ("cpu", 0.3), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
def test_fifty_losses_follow_those_of_jax(reference, device, budget):
    sizes, batches, expected = reference
    model = train.new_model(**sizes)
    state = rc.to_device((model, train.zeros_like(model), train.zeros_like(model)), device)
    step = rc.compile(train.step, activation_memory_budget=budget)
    losses = [
        rc.to_numpy(step(*state, rc.to_device(batch, device), float(count), RATE))
        for count, batch in enumerate(batches, 1)
    ]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert losses[-1] < 0.75 * losses[0]
    assert step.stats.compiles == 1


def refusal(*arguments):
    with pytest.raises(SystemExit) as caught:
        train.main(list(map(str, arguments)))
    assert "\n" not in caught.value.code
    return caught.value.code


@pytest.mark.parametrize(
    "flag",
    "--steps=0 --steps=many --batch=-1 --context=0 --layers=1.5 --width=48 --width=0 --rate=nan "
    "--budget=1.5 --budget=nan --sample=-1 --device=tpu --unknown".split(),
)
def test_a_bad_flag_is_named(flag):
    assert flag.partition("=")[0] in refusal(flag)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(None, "No such file"), (b"", "0 characters"), (b"8 bytes.", "8 char"), (b"\xff", "UTF-8")],
)
def test_a_file_that_cannot_be_learnt_is_refused(tmp_path, content, reason):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    assert reason in refusal(path, *SMALL)


def test_a_folder_is_refused(tmp_path):
    assert "directory" in refusal(tmp_path)


def test_a_missing_gpu_is_reported(without_gpu):
    assert "GPU" in refusal("--device=cuda")
