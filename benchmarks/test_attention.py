"""Flex attention beside torch's SDPA and its compiled flex attention, on the CPU or a GPU."""

import functools

import numpy as np
import pytest
from turns import in_turns

import refcomp as rc

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")

MASKS = {
    "causal": lambda b, h, q, kv: q >= kv,
    "window of 256": lambda b, h, q, kv: (q >= kv) & (q - kv < 256),
}
SHAPES = {"cpu": (1, 8, 2048), "cuda": (4, 16, 4096)}


def contenders(name, length, device):
    """Each takes q, k and v."""
    torch.compiler.reset()
    ours = rc.create_block_mask(MASKS[name], None, None, length, length)
    theirs = flex.create_block_mask(MASKS[name], None, None, length, length, device=device)
    found = {
        "refcomp": lambda q, k, v: rc.flex_attention(q, k, v, block_mask=ours),
        "flex": functools.partial(torch.compile(flex.flex_attention), block_mask=theirs),
    }
    if name == "causal":
        sdpa = torch.nn.functional.scaled_dot_product_attention
        found["SDPA"] = functools.partial(sdpa, is_causal=True)
    return found


def tensors(count, width, device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return [torch.randn(*SHAPES[device], width, device=device, dtype=dtype) for _ in range(count)]


def as_ours(given, device):
    return [
        x.detach().numpy() if device == "cpu" else rc.to_device(x.detach(), device) for x in given
    ]


def compare(record_pair, row, runs, device):
    """Each run gives some arrays, which must agree."""
    wanted = runs["SDPA" if "SDPA" in runs else "flex"]()
    for name, run in runs.items():
        for found, each in zip(run(), wanted, strict=True):
            error = torch.from_dlpack(found.detach() if torch.is_tensor(found) else found) - each
            assert (
                error.float().norm() <= (1e-5 if device == "cpu" else 1e-2) * each.float().norm()
            ), name
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for name, seconds in in_turns(runs, 2 if device == "cpu" else 20, 7, wait).items():
        record_pair(row, name, seconds)


@pytest.fixture
def device(pytestconfig):
    return pytestconfig.getoption("device")


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("name", MASKS)
def test_forward(record_pair, device, name, width):
    given, functions = tensors(3, width, device), contenders(name, SHAPES[device][2], device)
    ours, own = rc.compile(functions.pop("refcomp")), as_ours(given, device)
    runs = {key: lambda f=f: [f(*given)] for key, f in functions.items()}
    compare(
        record_pair, f"{name}, heads of {width}", {"refcomp": lambda: [ours(*own)], **runs}, device
    )


@pytest.mark.parametrize("width", [64, 128])
def test_backward(record_pair, device, width):
    """Alone, without the forward pass. On the CPU, torch's flex attention has none."""
    (*given, g), functions = (
        tensors(4, width, device),
        contenders("causal", SHAPES[device][2], device),
    )
    *own, own_g = as_ours([*given, g], device)
    pullback = rc.vjp(functions.pop("refcomp"), *own)[1]
    runs, given = {"refcomp": lambda: pullback(own_g)}, [x.requires_grad_() for x in given]
    with torch._functorch.config.patch(donated_buffer=False):
        for key in functions if device == "cuda" else ["SDPA"]:
            out = functions[key](*given)
            runs[key] = functools.partial(torch.autograd.grad, out, given, g, retain_graph=True)
        compare(record_pair, f"causal backward, heads of {width}", runs, device)


@pytest.mark.parametrize("length", [128, 1024])
def test_by_hand_in_float32(record_pair, device, length):
    def attend(xp, q, k, v):
        scores = q @ k.swapaxes(2, 3) / 8
        e = xp.exp(scores - xp.amax(scores, -1)[..., None])
        return e / e.sum(-1)[..., None] @ v

    given = [torch.randn(SHAPES[device][0], 16, length, 64, device=device) for _ in range(3)]
    ours, own = rc.compile(functools.partial(attend, np)), as_ours(given, device)
    theirs = torch.compile(functools.partial(attend, torch), dynamic=False)
    runs = {
        "refcomp": lambda: [ours(*own)],
        "torch.compile": lambda: [theirs(*given)],
        "SDPA": lambda: [torch.nn.functional.scaled_dot_product_attention(*given)],
    }
    compare(record_pair, f"by hand, length {length}", runs, device)
