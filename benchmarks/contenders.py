"""Each way to run a program: how it compiles, moves data and waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

import refcomp as rc

PEERS = ("torch", "jax")


@dataclass(frozen=True)
class Prepared:
    """`run` makes one call on arguments already on the device, and returns when it is done."""

    run: Callable[[], object]
    to_numpy: Callable[[object], np.ndarray] = np.asarray


def with_module(function, xp):
    return lambda *arguments: function(xp, *arguments)


def waiting(compiled, arguments, device, synchronize):
    """On the CPU there is nothing to wait for, and asking would count as call overhead."""
    if device == "cpu":
        return lambda: compiled(*arguments)

    def run():
        result = compiled(*arguments)
        synchronize()
        return result

    return run


def prepare_numpy(program, inputs, device):
    return Prepared(lambda: program.function(np, *inputs))


def prepare_refcomp(program, inputs, device):
    compiled = rc.compile(with_module(program.function, np))
    arguments = rc.to_device(inputs, device)
    return Prepared(waiting(compiled, arguments, device, rc.synchronize), rc.to_numpy)


def prepare_torch(program, inputs, device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA device")
    # Programs share the wrapper's code, and would pile up guards on it.
    torch.compiler.reset()
    compiled = torch.compile(with_module(program.function, torch), fullgraph=True, dynamic=False)
    arguments = [torch.from_numpy(array).to(device) for array in inputs]
    run = waiting(compiled, arguments, device, torch.cuda.synchronize)
    return Prepared(run, lambda tensor: tensor.cpu().numpy())


def prepare_jax(program, inputs, device):
    jax = pytest.importorskip("jax")
    try:
        target = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip(f"this JAX has no {device} device")
    jax.config.update("jax_enable_x64", any(array.dtype == np.float64 for array in inputs))
    # The others multiply in full float32, where JAX would use TF32 on a GPU.
    jax.config.update("jax_default_matmul_precision", "highest")
    function = with_module(program.functional or program.function, jax.numpy)
    compiled = jax.jit(function, donate_argnums=range(program.updates))
    arguments = jax.device_put(inputs, target)

    def run():
        result = compiled(*arguments)
        outputs = result if isinstance(result, tuple) else (result,)
        outputs[0].block_until_ready()
        # Donation is JAX's way to update in place, and leaves the old arguments dead.
        arguments[: program.updates] = outputs[: program.updates]
        return result

    return Prepared(run)


CONTENDERS = {
    "numpy": prepare_numpy,
    "refcomp": prepare_refcomp,
    "torch": prepare_torch,
    "jax": prepare_jax,
}
