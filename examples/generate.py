"""Continues prompts with a language model of the GPT-2 or Llama family."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from language_models import Array, Model, UnusableModel, fetch, load, read_config

import refcomp as rc

PAGE_SIZE = 64


class Generator:
    """Two compiled functions over one paged cache: for a prompt, and for one token of each."""

    def __init__(self, model: Model, sequences: int, longest: int, device: str = "cpu") -> None:
        if longest > model.limit:
            raise UnusableModel(f"a context of {longest} tokens is past its limit of {model.limit}")
        sizes = (
            sequences * math.ceil(longest / PAGE_SIZE),
            PAGE_SIZE,
            model.key_heads,
            model.head_size,
        )
        self.device = device
        self.cache = cache = rc.PagedKVCache(
            *sizes,
            sequences=sequences,
            max_length=longest,
            layers=len(model.layers),
            dtype=model.dtype,
            device=device,
        )

        def step(tokens: Array, starts: Array, rows: Array = None) -> tuple[Array, Array, Array]:
            def attend(layer: int, q: Array, k: Array, v: Array) -> Array:
                cache.write(k, v, starts, rows, layer)
                return cache.attend(q, starts, rows, layer)

            logits = model(tokens, starts[:, None] + np.arange(tokens.shape[1]), attend)
            return logits, logits.argmax(axis=1, keepdims=True), starts + tokens.shape[1]

        self.prefill = rc.compile(step, dynamic=True if sequences > 1 else None)
        self.decode = rc.compile(step)

    def _placed(self, x: Any) -> Array:
        return np.asarray(x) if self.device == "cpu" else rc.to_device(np.asarray(x), self.device)

    def tokens(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        sample: Callable[[Array], Array] | None = None,
    ) -> Iterator[list[int]]:
        """The next token of each prompt, `count` times. Without `sample` it is the likeliest."""
        firsts = []
        for row, prompt in enumerate(prompts):
            self.cache.free(row)
            self.cache.reserve(row, len(prompt) + count - 1)
            logits = self.prefill(*map(self._placed, ([prompt], [0], [row])))[0]
            firsts.append(rc.to_numpy(logits)[0])
        logits, starts = np.array(firsts), self._placed([len(prompt) for prompt in prompts])
        tokens = self._placed(logits.argmax(axis=1, keepdims=True))
        for left in reversed(range(count)):
            if sample:
                tokens = self._placed(sample(rc.to_numpy(logits))[:, None])
            yield rc.to_numpy(tokens)[:, 0].tolist()
            if left:
                logits, tokens, starts = self.decode(tokens, starts)


def sampler(temperature: float, top_k: int | None, seed: int) -> Callable[[Array], Array]:
    random = np.random.default_rng(seed)

    def sample(logits: Array) -> Array:
        logits = logits.astype(np.float64)
        if top_k and top_k < logits.shape[1]:
            logits[logits < np.partition(logits, -top_k)[:, -top_k, None]] = -np.inf
        return (logits + temperature * random.gumbel(size=logits.shape)).argmax(axis=1)

    return sample


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a name on the Hugging Face hub, or a folder")
    add("--prompt", required=True, action="append", help="used as it is; may be given many times")
    add("--tokens", type=int, default=64, help="how many to add, unless the model ends the text")
    add("--device", default="cpu", choices=["cpu", "cuda", "xpu"])
    add("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    add("--int8", action="store_true", help="keep the matrices as int8, with a scale for each row")
    add("--temperature", type=float, default=0.0, help="above 0, tokens are sampled")
    add("--top-k", type=int, help="sample among so many of the likeliest")
    add("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.tokens < 1 or (options.top_k is not None and options.top_k < 1):
        parser.error("--tokens and --top-k must be at least 1")
    if not 0 <= options.temperature < math.inf or options.seed < 0:
        parser.error("--temperature and --seed must be finite, and not negative")
    return options


def read_tokenizer(name: str) -> Any:
    from tokenizers import Tokenizer

    path = fetch(name, "tokenizer.json") / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
        # From version 1.0, only a compiled one encodes. transformers still asks for an earlier one.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the library raises nothing narrower
        raise UnusableModel(f"the tokenizer.json of {name} cannot be read: {error}") from error


def run(options: argparse.Namespace) -> None:
    ends = np.ravel(read_config(options.model).get("eos_token_id")).tolist()
    tokenizer = read_tokenizer(options.model)
    prompts = [tokenizer.encode(text).ids for text in options.prompt]
    if not all(prompts):
        raise UnusableModel("a prompt has no tokens")
    model = load(options.model, np.dtype(options.dtype), options.device, options.int8)
    longest = max(map(len, prompts)) + options.tokens
    generator = Generator(model, len(prompts), longest, options.device)
    sample = (
        sampler(options.temperature, options.top_k, options.seed) if options.temperature else None
    )

    texts, going, times = (
        [list[int]() for _ in prompts],
        set(range(len(prompts))),
        [time.perf_counter()],
    )
    for tokens in generator.tokens(prompts, options.tokens, sample):
        times.append(time.perf_counter())
        going = {row for row in going if tokens[row] not in ends}
        for row in going:
            texts[row].append(tokens[row])
        if not going:
            break
    for prompt, text in zip(prompts, texts):  # a space may show only after what precedes it
        print(tokenizer.decode(prompt + text)[len(tokenizer.decode(prompt)) :])
    # The first two tokens each wait for a compilation.
    timed = times[2:] if len(times) > 3 else times
    rate = len(prompts) * (len(timed) - 1) / (timed[-1] - timed[0])
    print(
        f"{rate:.1f} tokens a second, after {timed[0] - times[0]:.1f} s to start", file=sys.stderr
    )


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        run(parse(arguments))
    except (UnusableModel, rc.RefcompError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
