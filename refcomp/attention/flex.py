"""`rc.flex_attention` and its block masks. Outside a compiled function, each compiles its own."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from refcomp.capture.intrinsics import INTRINSICS
from refcomp.runtime.devices import to_device
from refcomp.runtime.transforms import implicitly_compiled

Function = Callable[..., Any]


class BlockMask:
    """Which blocks of the scores a `mask_mod` leaves empty, partly filled or full."""

    def __init__(self, mask_mod: Function, shape: Any, block_size: int, tables: Any) -> None:
        self.mask_mod, self.shape, self.block_size = mask_mod, shape, block_size
        self.tables = tables  # as `ops.attention.Parts` describes them
        self._copies: dict[str, Any] = {}

    def tables_on(self, device: str) -> Any:
        if device not in self._copies:
            self._copies[device] = to_device(self.tables, device)
        return self._copies[device]


def create_block_mask(
    mask_mod: Function, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, block_size: int = 128
) -> BlockMask:
    """`mask_mod(b, h, q, kv)` says whether a query sees a key. None is for any batch size or heads.

    Make it again if an array that `mask_mod` closes over changes.
    """
    shape = B, H, Q_LEN, KV_LEN
    return BlockMask(mask_mod, shape, block_size, block_tables(mask_mod, shape, block_size))


def block_tables(mask_mod: Function, shape: Any, block_size: int) -> Any:
    # No argument says where the mask will be used, and a GPU's user need not have the C back end.
    backend = "triton" if find_spec("triton") and not find_spec("cffi") else "auto"
    return implicitly_compiled(block_tables, mask_mod, backend=backend)(mask_mod, shape, block_size)


def flex_attention(
    q: Any,
    k: Any,
    v: Any,
    score_mod: Function | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
) -> Any:
    """`softmax(score_mod(q @ k.mT * scale, b, h, q, kv)) @ v`, over the keys that the mask keeps.

    Arrays are `[batch, heads, length, head_dim]`. A row that keeps no key gives zeros. With
    `return_lse` it also gives the logarithm of each row's sum of exponentials.
    """
    compiled = implicitly_compiled(flex_attention, score_mod, getattr(block_mask, "mask_mod", None))
    return compiled(q, k, v, score_mod, block_mask, scale, enable_gqa, return_lse)


def paged_attention(*arguments: Any, pages: Any) -> Any:
    """`flex_attention`, where k and v are pools, and `pages[b]` lists a sequence's pages."""
    raise AssertionError("this is only ever traced")


def _traced(name: str) -> Function:
    def intrinsic(*args: Any, **kwargs: Any) -> Any:
        from refcomp.capture import attention  # which most programs need not load

        return getattr(attention, name)(*args, **kwargs)

    return intrinsic


INTRINSICS.update(dict.fromkeys([flex_attention, paged_attention], _traced("flex_attention")))
INTRINSICS[block_tables] = _traced("block_tables")
