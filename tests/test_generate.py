"""examples/generate.py on small random models, and on real ones beside transformers."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
safetensors = pytest.importorskip("safetensors.numpy")
tokenizers = pytest.importorskip("tokenizers")
generate, language_models = map(pytest.importorskip, ["generate", "language_models"])

WORDS = [f"w{k}" for k in range(50)]
LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 90,
    "vocab_size": len(WORDS),
}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 90}


def llama_shapes():
    layer = {f"self_attn.{x}_proj": (n, 32) for x, n in zip("qkvo", (32, 16, 16, 32))}
    layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {f"model.layers.{k}.{name}": x for k in range(2) for name, x in layer.items()}
    shapes |= {"model.embed_tokens": (50, 32), "model.norm": (32,), "lm_head": (50, 32)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def gpt2_shapes():
    layer = {"ln_1": (32,), "ln_2": (32,), "attn.c_attn": (32, 96), "attn.c_proj": (32, 32)}
    layer |= {"mlp.c_fc": (32, 128), "mlp.c_proj": (128, 32)}
    shapes = {f"h.{k}.{name}": x for k in range(2) for name, x in layer.items()} | {"ln_f": (32,)}
    found = {f"{name}.bias": shape[-1:] for name, shape in shapes.items()}
    return found | {
        f"{k}.weight": x for k, x in (shapes | {"wte": (50, 32), "wpe": (90, 32)}).items()
    }


def save(folder, config, **changes):
    random = np.random.default_rng(0)
    shapes = llama_shapes() if config is LLAMA else gpt2_shapes()
    tensors = {name: random.standard_normal(x, np.float32) / 3 for name, x in shapes.items()}
    safetensors.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: k for k, x in enumerate(WORDS)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def plain_logits(model, tokens):
    """With no compiler and no cache."""

    def attend(layer, q, k, v):
        k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        scores = np.where(np.tri(len(tokens), dtype=bool), q @ k.mT / q.shape[3] ** 0.5, -np.inf)
        weights = np.exp(scores - scores.max(3, keepdims=True))
        return (weights / weights.sum(3, keepdims=True) @ v).astype(q.dtype)

    return model(np.array([tokens]), np.arange(len(tokens))[None], attend)[0]


def plain_continuation(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(plain_logits(model, tokens).argmax()))
    return tokens[len(prompt) :]


def printed(capsys, folder, *options):
    generate.main(["--model", folder, *options])
    out, err = capsys.readouterr()
    assert "tokens a second" in err
    return [[WORDS.index(word) for word in line.split()] for line in out.splitlines()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_several_prompts_continue_as_in_numpy(tmp_path, capsys, config, device):
    folder, prompts = save(tmp_path, config), [[3, 9, 4], [7], list(range(20, 40))]
    options = [x for prompt in prompts for x in ("--prompt", " ".join(WORDS[k] for k in prompt))]
    found = printed(capsys, folder, *options, "--tokens", "70", "--device", device)
    assert found == [plain_continuation(language_models.load(folder), x, 70) for x in prompts]


def test_a_growing_context_compiles_nothing(tmp_path):
    generator = generate.Generator(language_models.load(save(tmp_path, LLAMA)), 1, 90)
    pool = generator.cache.keys[1]
    assert len(list(generator.tokens([[1, 2]], 88))) == 88
    assert generator.prefill.stats.compiles == generator.decode.stats.compiles == 1
    assert generator.cache.keys[1] is pool and pool[1, :, 24].all()
    assert generator.decode.explain(np.array([[1]]), np.array([5])).peak_bytes < pool.nbytes / 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype, int8", [("bfloat16", False), ("float16", True), ("float32", True)])
def test_narrower_weights_stay_close(tmp_path, dtype, int8, device):
    folder, prompt, seen = save(tmp_path, LLAMA), list(range(12)), []
    model = language_models.load(folder, np.dtype(dtype), device, int8)
    assert model.head.weight.dtype == np.dtype("int8" if int8 else dtype)
    generator = generate.Generator(model, 1, 20, device)
    list(generator.tokens([prompt], 2, lambda logits: seen.append(logits[0]) or np.array([5])))
    for found, tokens in zip(seen, [prompt, [*prompt, 5]], strict=True):
        wanted = plain_logits(language_models.load(folder), tokens)
        assert np.linalg.norm(found.astype(float) - wanted) < 0.05 * np.linalg.norm(wanted)


def test_sampling_and_the_end_of_a_text(tmp_path, capsys):
    def text(*options, **changes):
        folder = save(tmp_path, LLAMA, **changes)
        return printed(capsys, folder, "--prompt", "w1 w2", "--tokens", "12", *options)[0]

    greedy, sampled = text(), text("--temperature", "2", "--seed", "1")
    assert greedy != sampled == text("--temperature", "2", "--seed", "1")
    assert text("--temperature", "2", "--top-k", "1") == greedy
    assert text(eos_token_id=[greedy[4]]) == greedy[: greedy.index(greedy[4])]


def test_samples_follow_the_softmax():
    logits = np.tile(np.log([1.0, 4.0, 9.0, 0.5]), (20_000, 1))
    counts = np.bincount(generate.sampler(2.0, 3, 0)(logits), minlength=4)
    np.testing.assert_allclose(counts / 20_000, [1 / 6, 2 / 6, 3 / 6, 0], atol=0.015)


@pytest.mark.parametrize(
    "changes, damaged, options, words",
    [
        ({}, None, ["--tokens", "90"], "a context of 91 tokens is past its limit of 90"),
        ({}, None, ["--prompt", ""], "a prompt has no tokens"),
        ({"model_type": "bert"}, None, [], "the architecture 'bert', and not gpt2 or llama"),
        ({"hidden_act": "gelu"}, None, [], "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, None, [], "'yarn' are not supported"),
        ({"num_hidden_layers": 3}, None, [], "no tensor layers.2"),
        ({}, "config.json", [], "config.json of .* cannot be read"),
        ({}, "tokenizer.json", [], "tokenizer.json of .* cannot be read"),
        ({}, "model.safetensors", [], "weights of .* cannot be read"),
    ],
)
def test_bad_input(tmp_path, changes, damaged, options, words):
    folder = save(tmp_path, LLAMA, **changes)
    if damaged:
        (tmp_path / damaged).write_bytes((tmp_path / damaged).read_bytes()[:40])
    with pytest.raises(SystemExit, match=words):
        generate.main(["--model", folder, "--prompt", "w1", *options])


def continued_by_transformers(name, prompt, count):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()


def continued(name, prompt, count):
    generator = generate.Generator(language_models.load(name), 1, len(prompt) + count)
    return [token for (token,) in generator.tokens([prompt], count)]


@pytest.mark.parametrize("kind", ["linear", "llama3"])
def test_stretched_rotations_beside_transformers(tmp_path, kind):
    rope = {"rope_type": kind, "factor": 4.0}
    if kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope |= {"original_max_position_embeddings": 70}
    folder = save(tmp_path, LLAMA, rope_scaling=rope)
    assert continued_by_transformers(folder, [4, 8], 60) == continued(folder, [4, 8], 60)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_beside_transformers(name):
    """It fetches 800 MB, and so runs only where the bench extra has brought transformers."""
    pytest.importorskip("transformers")
    prompt = generate.read_tokenizer(name).encode("Far from the coast, the river turns").ids
    assert continued(name, prompt, 70) == continued_by_transformers(name, prompt, 70)
