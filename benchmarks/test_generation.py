"""Decoding: real models beside transformers on the CPU, and Llama-2-7B's shape on a GPU."""

import functools
import statistics
import sys
import time
from pathlib import Path

import limits
import ml_dtypes
import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import generate
import language_models

TOKENS, ROUNDS = 64, 3
PROMPT = "The history of the city begins with"


def median_gap(times):
    return statistics.median(np.diff(times))


def our_turn(generator, prompt, count=TOKENS):
    stamped = [(time.perf_counter(), token) for (token,) in generator.tokens([prompt], count)]
    return [token for _, token in stamped], median_gap([at for at, _ in stamped])


def their_turn(model, prompt, **settings):
    import torch

    times = []

    def stamp(tokens, scores):
        times.append(time.perf_counter())
        return scores

    settings |= {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
    found = model.generate(torch.tensor([prompt]), logits_processor=[stamp], **settings)
    return found[0, len(prompt) :].tolist(), median_gap(times)


def bytes_read(model):
    """For each token: the matrices. The rest is less than a hundredth."""
    parts = [model.head, *(part for layer in model.layers for part in layer)]
    return sum(part.weight.nbytes for part in parts)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_on_the_cpu(record_pair, pytestconfig, name):
    if pytestconfig.getoption("device") != "cpu":
        pytest.skip("is for the CPU")
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    prompt, model = generate.read_tokenizer(name).encode(PROMPT).ids, language_models.load(name)
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    eager, compiled = load(name), load(name)
    compiled.forward = torch.compile(compiled.forward)
    turns = {
        "refcomp": functools.partial(our_turn, generate.Generator(model, 1, 2 * TOKENS)),
        "transformers": functools.partial(their_turn, eager),
        "compiled": functools.partial(their_turn, compiled, cache_implementation="static"),
    }
    found, limit = {key: [] for key in turns}, []
    for _ in range(ROUNDS):
        for key, turn in turns.items():
            found[key].append(turn(prompt))
        limit.append(bytes_read(model) / limits.bytes_per_second(bytes_read(model), 0))
    row = f"a token of {name.partition('/')[2][:12]}"
    for key, results in found.items():
        assert results[-1][0] == found["transformers"][0][0], key
        record_pair(row, key, statistics.median(seconds for _, seconds in results))
    record_pair(row, "reading the weights", statistics.median(limit))


def llama_2_7b():
    """Random, and the same in each layer, though each layer has its own memory on the GPU."""
    width, inner, vocabulary, layers = 4096, 11008, 32000, 32
    random = np.random.default_rng(0)

    @functools.cache
    def normal(*shape):
        line = (random.standard_normal(1_000_003, np.float32) / 64).astype(ml_dtypes.bfloat16)
        return np.resize(line, shape)

    shapes = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    shapes |= {"mlp.down_proj": (width, inner)}
    layer = {name: normal(*shape) for name, shape in shapes.items()}
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], np.ones(width))
    tensors = {f"layers.{k}.{name}": x for k in range(layers) for name, x in layer.items()}
    tensors |= dict.fromkeys(["embed_tokens", "lm_head"], normal(vocabulary, width))
    tensors = {f"{name}.weight": x for name, x in (tensors | {"norm": np.ones(width)}).items()}
    config = {"hidden_size": width, "num_attention_heads": 32, "num_hidden_layers": layers}
    storage = language_models.Storage(tensors, ml_dtypes.bfloat16, "cuda")
    return language_models.Llama(config | {"max_position_embeddings": 4096}, storage)


def test_llama_2_7b_on_a_gpu(record_pair, pytestconfig, monkeypatch, tmp_path):
    if pytestconfig.getoption("device") != "cuda":
        pytest.skip("needs --device cuda")
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    model, prompt = llama_2_7b(), list(range(6))
    generator, start = generate.Generator(model, 1, 1024, "cuda"), time.perf_counter()
    our_turn(generator, prompt, 3)
    record_pair("7B, to compile both steps", "refcomp", time.perf_counter() - start)
    for length in (200, 1000):
        seconds = our_turn(generator, prompt, length)[1]
        record_pair(f"7B, a token of {length}", "refcomp", seconds)
        record_pair(f"7B, a token of {length}", "at 3.35 TB/s", bytes_read(model) / 3.35e12)
    assert generator.decode.stats.compiles == 1
