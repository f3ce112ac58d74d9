"""The transforms that the tracer knows, by name. Each takes the tracer, a function and settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refcomp.capture import batching, gradients, markers

RULES: dict[str, Callable[..., Any]] = {
    "grad": gradients.gradient,
    "vjp": gradients.vjp,
    "jvp": gradients.jvp,
    "vmap": batching.vmap,
    "checkpoint": markers.checkpoint,
    "stop_gradient": lambda tracer, _, __, x: markers.stop_gradient(tracer, x),
    "on_grad": lambda tracer, hook, _, x: markers.on_grad(tracer, x, hook),
}
