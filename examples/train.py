"""Trains a character-level transformer, written in plain NumPy, with Adam on a text file."""

import argparse
import functools
import math
import pydoc_data.topics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import refcomp as rc

# The model takes its array module as `xp`, so that the same text runs on jax.numpy and torch.
Module = Any
Array = Any
Weights = dict[str, Array]
Model = list[Weights]  # The embeddings, each block, and the output layer.

HEAD_WIDTH = 32
MEAN_DECAY, SQUARE_DECAY = 0.9, 0.99


def new_model(
    vocabulary: int, context: int, width: int, layers: int, keep: Callable[[Any], Any] = dict
) -> Model:
    """`keep` is given each layer as it is made, so that a sharded model is never whole."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    def dense(name: str, inputs: int, outputs: int) -> Weights:
        matrix = normal(inputs, outputs) / math.sqrt(inputs)
        return {name: matrix, name + "_bias": np.zeros(outputs, np.float32)}

    def norm(name: str) -> Weights:
        return {name: np.ones(width, np.float32), name + "_bias": np.zeros(width, np.float32)}

    blocks = [
        keep(
            (norm("norm1") | dense("qkv", width, 3 * width) | dense("mix", width, width))
            | (norm("norm2") | dense("up", width, 4 * width) | dense("down", 4 * width, width))
        )
        for _ in range(layers)
    ]
    embeddings = {"token": normal(vocabulary, width), "position": normal(context, width)}
    return [keep(embeddings), *blocks, keep(norm("norm") | dense("out", width, vocabulary))]


def linear(w: Weights, name: str, x: Array) -> Array:
    return x @ w[name] + w[name + "_bias"]


def layer_norm(xp: Module, w: Weights, name: str, x: Array) -> Array:
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + 1e-5) * w[name] + w[name + "_bias"]


def gelu(xp: Module, x: Array) -> Array:
    return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def attention(xp: Module, w: Weights, x: Array) -> Array:
    batch, length, width = x.shape
    heads = linear(w, "qkv", x).reshape(batch, length, 3, width // HEAD_WIDTH, HEAD_WIDTH)
    q, k, v = (heads[:, :, part].swapaxes(1, 2) for part in range(3))
    position = xp.arange(length)
    scores = q @ k.swapaxes(2, 3) / math.sqrt(HEAD_WIDTH)
    scores = xp.where(position[:, None] >= position, scores, -math.inf)
    e = xp.exp(scores - xp.amax(scores, axis=-1, keepdims=True))
    mixed = e / xp.sum(e, axis=-1, keepdims=True) @ v
    return linear(w, "mix", mixed.swapaxes(1, 2).reshape(batch, length, width))


def predict(xp: Module, model: Model, tokens: Array) -> Array:
    """The log-probability of each character to follow each of the `tokens`."""
    first, *blocks, last = model
    x = first["token"][tokens] + first["position"]
    for w in blocks:
        x = x + attention(xp, w, layer_norm(xp, w, "norm1", x))
        x = x + linear(w, "down", gelu(xp, linear(w, "up", layer_norm(xp, w, "norm2", x))))
    logits = linear(last, "out", layer_norm(xp, last, "norm", x))
    logits = logits - xp.amax(logits, axis=-1, keepdims=True)
    return logits - xp.log(xp.sum(xp.exp(logits), axis=-1, keepdims=True))


def loss(xp: Module, model: Model, batch: Array) -> Array:
    """The cross-entropy of each character in the rows of `batch`, given those before it."""
    predicted, targets = predict(xp, model, batch[:, :-1]), batch[:, 1:]
    rows, length = targets.shape
    return -xp.mean(predicted[xp.arange(rows)[:, None], xp.arange(length), targets])


def adam(
    xp: Module, model: Model, gradients: Model, means: Model, squares: Model, count: Any, rate: Any
) -> None:
    """Update the model and Adam's running averages in place. `count` is 1 on the first step."""
    for w, g, m, v in zip(model, gradients, means, squares):
        for name in w:
            m[name] += (1 - MEAN_DECAY) * (g[name] - m[name])
            v[name] += (1 - SQUARE_DECAY) * (g[name] * g[name] - v[name])
            spread = xp.sqrt(v[name] / (1 - SQUARE_DECAY**count)) + 1e-8
            w[name] -= rate / (1 - MEAN_DECAY**count) * m[name] / spread


def step(
    model: Model, means: Model, squares: Model, batch: Array, count: float, rate: float
) -> Array:
    """One step of training. Floats are inputs, so a new `count` or `rate` compiles nothing."""
    value, gradients = rc.value_and_grad(loss, argnums=1)(np, model, batch)
    adam(np, model, gradients, means, squares, count, rate)
    return value


def sharded_step(
    model: Model, means: Model, squares: Model, batch: Array, count: float, rate: float, part: float
) -> Array:
    """The same on shards. `batch` is this rank's rows, which are that `part` of all the rows."""
    value, gradients = rc.value_and_grad(lambda model: part * loss(np, model, batch))(model)
    adam(np, model, gradients, means, squares, count, rate)
    return rc.distributed.all_reduce(value)


def zeros_like(model: Model) -> Model:
    return [{name: np.zeros_like(x) for name, x in w.items()} for w in model]


def batches(tokens: Array, rows: int, context: int) -> Iterator[Array]:
    random = np.random.default_rng(1)
    while True:
        starts = random.integers(len(tokens) - context, size=(rows, 1))
        yield tokens[starts + np.arange(context + 1)]


def sample(model: Model, prompt: Array, length: int) -> list[int]:
    """Continue the prompt, uncompiled: the model is ordinary NumPy."""
    random, tokens = np.random.default_rng(2), list(prompt)
    for _ in range(length):
        predicted = predict(np, model, np.array([tokens[-len(prompt) :]]))[0, -1]
        tokens.append(np.argmax(predicted + 0.7 * random.gumbel(size=predicted.shape)))
    return tokens[len(prompt) :]


def read_text(path: Path | None) -> tuple[list[str], Array]:
    """The characters of the text, and the text as their numbers."""
    text = path.read_text("utf-8") if path else "".join(pydoc_data.topics.topics.values())
    points, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    return [chr(point) for point in points], tokens


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        sys.exit(f"train.py: {message}")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="UTF-8 (default: Python's own help)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--shard", action="store_true", help="share out the model and each batch, under mpiexec"
    )

    def number(name: str, default: float, holds: Callable[[Any], bool], meaning: str) -> None:
        def convert(text: str) -> float:
            try:
                if holds(value := type(default)(text)):
                    return value
            except ValueError:
                pass
            raise argparse.ArgumentTypeError(f"{text!r} is not {meaning}")

        parser.add_argument(name, type=convert, default=default, help=f"{meaning} ({default})")

    number("--steps", 500, lambda n: n > 0, "a number of steps, 1 or more")
    number("--batch", 16, lambda n: n > 0, "a number of sequences, 1 or more")
    number("--context", 64, lambda n: n > 0, "a sequence's length, 1 or more")
    number("--layers", 2, lambda n: n > 0, "a number of blocks, 1 or more")
    number("--width", 128, lambda n: n > 0 and not n % HEAD_WIDTH, f"a multiple of {HEAD_WIDTH}")
    number("--rate", 3e-3, lambda x: 0 < x < math.inf, "a learning rate above 0")
    number("--budget", 1.0, lambda x: 0 <= x <= 1, "a share of activations to save, 0 to 1")
    number("--sample", 200, lambda n: n >= 0, "a number of characters to write, 0 or more")
    return parser.parse_args(arguments)


def train(options: argparse.Namespace, vocabulary: int, tokens: Array) -> Model:
    rank, ranks = place(options)
    keep = rc.distributed.fully_shard if getattr(options, "shard", False) else dict
    say = functools.partial(print, flush=True) if rank == 0 else lambda line: None
    model = new_model(vocabulary, options.context, options.width, options.layers, keep)
    say(f"{sum(x.size for w in model for x in w.values()):,} weights, {len(tokens):,} characters")
    state = model, zeros_like(model), zeros_like(model)
    model, means, squares = rc.to_device(state, options.device)
    chosen = step if keep is dict else sharded_step
    compiled = rc.compile(chosen, activation_memory_budget=options.budget)
    reported, since = 0, time.perf_counter()
    stream = batches(tokens, options.batch, options.context)
    for count in range(1, options.steps + 1):
        rows = np.array_split(next(stream), ranks)[rank]
        numbers = float(count), options.rate, *[len(rows) / options.batch] * (chosen is not step)
        value = compiled(model, means, squares, rc.to_device(rows, options.device), *numbers)
        if count in (1, options.steps) or count % 25 == 0:
            # Reading the loss waits for the device, so it comes before reading the clock.
            line = f"step {count:5}  loss {float(rc.to_numpy(value)):.4f}"
            each = 1000 * (time.perf_counter() - since) / (count - reported)
            say(f"{line} {each:8.1f} ms {'a step' if reported else 'with compiling'}")
            reported, since = count, time.perf_counter()
    trained: Model = rc.to_numpy(model)
    return trained


def place(options: argparse.Namespace) -> tuple[int, int]:
    """This process's rank, and how many train together."""
    if not getattr(options, "shard", False):
        return 0, 1
    return rc.distributed.rank(), rc.distributed.world_size()


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    rank, ranks = place(options)
    if options.batch < ranks:
        sys.exit(f"train.py: --batch must be at least the number of ranks, {ranks}")
    try:
        characters, tokens = read_text(options.text)
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        sys.exit(f"train.py: cannot read {options.text}: {reason}")
    if len(tokens) <= options.context:
        sys.exit(f"train.py: the text has {len(tokens)} characters; it must be over --context")
    try:
        rc.to_device(tokens[:1], options.device)
    except rc.RefcompError as error:
        sys.exit(f"train.py: {error.cause}")
    model = train(options, len(characters), tokens)
    if options.shard and options.sample:
        model = rc.distributed.unshard(model)
    if rank == 0:
        written = sample(model, tokens[: options.context], options.sample)
        print("".join(characters[k] for k in written))


if __name__ == "__main__":
    main()
