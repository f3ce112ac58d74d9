"""GPT-2 and Llama in plain NumPy. Each turns tokens into the logits of the one that follows."""

import json
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy the bfloat16 in which weights are stored)
import numpy as np

import refcomp as rc

Array = Any
Config = Mapping[str, Any]
Attend = Callable[[int, Array, Array, Array], Array]  # of a layer's number, q, k and v


class UnusableModel(ValueError):
    pass


@dataclass
class Storage:
    """Where the weights come from, and how they are kept."""

    tensors: Mapping[str, Array]
    dtype: Any = np.float32
    device: str = "cpu"
    int8: bool = False

    def __getitem__(self, name: str) -> Array:
        if name not in self.tensors:
            raise UnusableModel(f"the model's files have no tensor {name}")
        return self.tensors[name]

    def keep(self, x: Array, dtype: Any = None) -> Array:
        x = np.ascontiguousarray(x, dtype or self.dtype)
        return x if self.device == "cpu" else rc.to_device(x, self.device)


class Linear:
    """Several that share their input are one product."""

    def __init__(self, storage: Storage, *names: str, is_transposed: bool = False) -> None:
        parts = [storage[f"{name}.weight"] for name in names]
        weight = np.concatenate([x.T if is_transposed else x for x in parts])
        self.scale = self.bias = None
        if storage.int8:
            weight = weight.astype(np.float32)
            scale = np.maximum(np.abs(weight).max(axis=1), 1e-12) / 127
            weight, self.scale = np.rint(weight / scale[:, None]), storage.keep(scale, np.float32)
        self.weight = storage.keep(weight, np.int8 if storage.int8 else None)
        if f"{names[0]}.bias" in storage.tensors:
            self.bias = storage.keep(np.concatenate([storage[f"{name}.bias"] for name in names]))

    def __call__(self, x: Array) -> Array:
        y = x @ self.weight.T.astype(x.dtype, copy=False)
        y = y if self.scale is None else y * self.scale
        return (y if self.bias is None else y + self.bias).astype(x.dtype, copy=False)

    def rows(self, numbers: Array, dtype: Any) -> Array:
        found = self.weight[numbers]
        return (found if self.scale is None else found * self.scale[numbers, None]).astype(dtype)


class Norm:
    """Layer norm if it has a bias, and else RMS norm."""

    def __init__(self, storage: Storage, name: str, epsilon: float) -> None:
        self.weight, self.epsilon = storage.keep(storage[f"{name}.weight"]), epsilon
        bias = storage.tensors.get(f"{name}.bias")
        self.bias = None if bias is None else storage.keep(bias)

    def __call__(self, x: Array) -> Array:
        y = x.astype(np.float32)
        y = y if self.bias is None else y - y.mean(axis=-1, keepdims=True)
        y = y / np.sqrt((y * y).mean(axis=-1, keepdims=True) + self.epsilon)
        y = y.astype(x.dtype) * self.weight
        return y if self.bias is None else y + self.bias


def split_heads(x: Array, head_size: int) -> Array:
    return x.reshape(*x.shape[:2], -1, head_size).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def require(config: Config, **usual: Any) -> None:
    for name, value in usual.items():
        if config.get(name, value) != value:
            raise UnusableModel(f"{name} is {config[name]!r}, and only {value!r} is supported")


class GPT2:
    def __init__(self, config: Config, storage: Storage) -> None:
        require(config, activation_function="gelu_new", scale_attn_weights=True)
        require(config, scale_attn_by_inverse_layer_idx=False)
        self.limit, self.key_heads = config["n_positions"], config["n_head"]
        self.head_size, self.dtype = config["n_embd"] // config["n_head"], storage.dtype
        epsilon = config.get("layer_norm_epsilon", 1e-5)
        self.embedding, self.places = Linear(storage, "wte"), storage.keep(storage["wpe.weight"])
        products = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
        self.layers = [
            (
                *(Norm(storage, f"h.{k}.{name}", epsilon) for name in ("ln_1", "ln_2")),
                *(Linear(storage, f"h.{k}.{name}", is_transposed=True) for name in products),
            )
            for k in range(config["n_layer"])
        ]
        self.norm = Norm(storage, "ln_f", epsilon)
        is_tied = config.get("tie_word_embeddings", True)
        self.head = self.embedding if is_tied else Linear(storage, "lm_head")

    def __call__(self, tokens: Array, positions: Array, attend: Attend) -> Array:
        x = self.embedding.rows(tokens, self.dtype) + self.places[positions]
        for number, (first_norm, second_norm, qkv, out, up, down) in enumerate(self.layers):
            q, k, v = np.split(split_heads(qkv(first_norm(x)), self.head_size), 3, axis=1)
            x = x + out(join_heads(attend(number, q, k, v)))
            y = up(second_norm(x)).astype(np.float32)
            y = 0.5 * y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))
            x = x + down(y.astype(x.dtype))
        return self.head(self.norm(x[:, -1]))


def rotary_frequencies(config: Config, head_size: int) -> Array:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = np.float32(rope.get("rope_theta", config.get("rope_theta", 10_000)))
    plain = 1 / base ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return plain
        case "linear":
            return plain / rope["factor"]
        case "llama3":  # only the slow ones are stretched
            turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            return plain * (kept + (1 - kept) / rope["factor"])
        case other:
            raise UnusableModel(f"rotary embeddings of the type {other!r} are not supported")


class Llama:
    def __init__(self, config: Config, storage: Storage) -> None:
        require(config, hidden_act="silu")
        self.limit, self.heads = config["max_position_embeddings"], config["num_attention_heads"]
        self.key_heads, self.dtype = config.get("num_key_value_heads") or self.heads, storage.dtype
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        self.frequencies = storage.keep(rotary_frequencies(config, self.head_size), np.float32)
        epsilon = config.get("rms_norm_eps", 1e-6)
        self.embedding = Linear(storage, "embed_tokens")
        self.layers = [
            (
                Norm(storage, f"{layer}.input_layernorm", epsilon),
                Norm(storage, f"{layer}.post_attention_layernorm", epsilon),
                Linear(storage, *(f"{layer}.self_attn.{name}_proj" for name in "qkv")),
                Linear(storage, f"{layer}.self_attn.o_proj"),
                Linear(storage, f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                Linear(storage, f"{layer}.mlp.down_proj"),
            )
            for layer in (f"layers.{k}" for k in range(config["num_hidden_layers"]))
        ]
        self.norm = Norm(storage, "norm", epsilon)
        is_tied = config.get("tie_word_embeddings", False)
        self.head = self.embedding if is_tied else Linear(storage, "lm_head")

    def __call__(self, tokens: Array, positions: Array, attend: Attend) -> Array:
        angles = positions[:, None, :, None, None].astype(np.float32) * self.frequencies
        cos, sin = np.cos(angles), np.sin(angles) * np.array([[-1], [1]], np.float32)

        def rotated(x: Array) -> Array:
            halves = x.reshape(*x.shape[:3], 2, -1)
            return (halves * cos + halves[..., ::-1, :] * sin).astype(x.dtype).reshape(x.shape)

        x, cuts = self.embedding.rows(tokens, self.dtype), [self.heads, self.heads + self.key_heads]
        for number, (first_norm, second_norm, qkv, out, up, down) in enumerate(self.layers):
            q, k, v = np.split(split_heads(qkv(first_norm(x)), self.head_size), cuts, axis=1)
            x = x + out(join_heads(attend(number, rotated(q), rotated(k), v)))
            gate, y = np.split(up(second_norm(x)).astype(np.float32), 2, axis=-1)
            x = x + down((gate / (1 + np.exp(-gate)) * y).astype(x.dtype))
        return self.head(self.norm(x[:, -1]))


Model = GPT2 | Llama
FAMILIES: dict[str, Callable[[Config, Storage], Model]] = {"gpt2": GPT2, "llama": Llama}


def fetch(name: str, *patterns: str) -> Path:
    """The folder itself, or one with these files of a model on the hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UnusableModel(
            f"{name} is no folder, and the hub does not give it: {reason}"
        ) from error


def read_config(name: str) -> Config:
    try:
        config = json.loads((fetch(name, "config.json") / "config.json").read_text("utf-8"))
    except (OSError, json.JSONDecodeError, UnicodeError) as error:
        raise UnusableModel(f"the config.json of {name} cannot be read: {error}") from error
    if (kind := isinstance(config, dict) and config.get("model_type")) not in list(FAMILIES):
        raise UnusableModel(f"{name} has the architecture {kind!r}, and not gpt2 or llama")
    return dict(config)


def load(name: str, dtype: Any = np.float32, device: str = "cpu", int8: bool = False) -> Model:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    config, tensors = read_config(name), {}
    try:
        for path in sorted(fetch(name, "model*.safetensors").glob("model*.safetensors")):
            for key, x in load_file(path).items():
                tensors[key.removeprefix("transformer.").removeprefix("model.")] = x
        return FAMILIES[config["model_type"]](config, Storage(tensors, dtype, device, int8))
    except SafetensorError as error:
        raise UnusableModel(f"the weights of {name} cannot be read: {error}") from error
    except KeyError as error:
        raise UnusableModel(f"the config.json of {name} lacks {error}") from error
