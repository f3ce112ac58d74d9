"""Keys and values in pages, for sequences of different lengths in one batch."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from refcomp.attention.flex import create_block_mask, paged_attention
from refcomp.capture.intrinsics import INTRINSICS
from refcomp.capture.parts import lifted
from refcomp.errors import RefcompError
from refcomp.numpy_api.traced import Traced, size_of
from refcomp.runtime.devices import to_device
from refcomp.runtime.transforms import implicitly_compiled

Function = Callable[..., Any]


class PagedKVCache:
    """A pool of pages for each layer, and one table that gives each sequence its pages.

    A sequence is a row of the table. `reserve` and `free` are for plain Python. `write` and
    `attend` are for compiled functions too, and take `rows[b]` as the sequence of batch entry b.
    """

    def __init__(
        self,
        pages: int,
        page_size: int,
        heads: int,
        head_dim: int,
        *,
        sequences: int,
        max_length: int | None = None,
        layers: int = 1,
        dtype: Any = np.float32,
        device: str = "cpu",
    ) -> None:
        max_length = pages * page_size if max_length is None else max_length
        sizes = pages, page_size, heads, head_dim, sequences, max_length, layers
        if min(map(operator.index, sizes)) < 1:
            raise RefcompError("A size of a PagedKVCache is not positive.", "Give sizes from 1.")
        self.page_size, self.max_length, self._device = page_size, max_length, device
        blank = np.zeros((pages, heads, page_size, head_dim), dtype)
        self.keys, self.values = ([self._placed(blank) for _ in range(layers)] for _ in range(2))
        self._free = list(range(pages))[::-1]
        self._owned: list[list[int]] = [[] for _ in range(sequences)]
        self._publish()

    def _placed(self, array: Any) -> Any:
        return array.copy() if self._device == "cpu" else to_device(array, self._device)

    def _publish(self) -> None:
        table = np.zeros((len(self._owned), -(-self.max_length // self.page_size)), np.int32)
        for row, pages in zip(table, self._owned):
            row[: len(pages)] = pages
        room = np.array([min(len(x) * self.page_size, self.max_length) for x in self._owned])
        self.table, self.room = self._placed(table), self._placed(room)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def _pages_of(self, sequence: int) -> list[int]:
        if not 0 <= operator.index(sequence) < len(self._owned):
            raise RefcompError(
                f"There is no sequence {sequence} in a cache of {len(self._owned)}.",
                "Number them from 0.",
            )
        return self._owned[sequence]

    def reserve(self, sequence: int, length: int) -> None:
        """Give the sequence room for `length` positions in all. If that fails, nothing changes."""
        owned = self._pages_of(sequence)
        if length > self.max_length:
            raise RefcompError(
                f"A sequence of {length} is longer than the cache's max_length, {self.max_length}.",
                "Make a cache for longer sequences.",
            )
        if (needed := -(-length // self.page_size) - len(owned)) > len(self._free):
            raise RefcompError(
                f"The page pool is full: sequence {sequence} needs {needed} more pages, and "
                f"{len(self._free)} are free.",
                "Free a sequence, or make a cache with more pages.",
            )
        if needed > 0:
            owned += [self._free.pop() for _ in range(needed)]
            self._publish()

    def free(self, sequence: int) -> None:
        """Give its pages back. They are cleared, since even a masked NaN would spoil a sum."""
        if owned := self._pages_of(sequence):
            for pool in (*self.keys, *self.values):
                implicitly_compiled(_clear)(pool, self._placed(np.array(owned)))
            self._free += owned[::-1]
            owned.clear()
            self._publish()

    def write(self, k: Any, v: Any, starts: Any, rows: Any = None, layer: int = 0) -> None:
        """Store `k[b, :, i]` and `v[b, :, i]` at position `starts[b] + i`."""
        implicitly_compiled(_write)(self, k, v, starts, rows, layer)

    def attend(
        self,
        q: Any,
        starts: Any,
        rows: Any = None,
        layer: int = 0,
        score_mod: Function | None = None,
        mask_mod: Function | None = None,
        scale: float | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Attention of `q[b, :, i]`, at position `starts[b] + i`, to the keys up to the last query.

        The mods get the sequence's number and logical positions. The default mask is causal.
        """
        compiled = implicitly_compiled(_attend, score_mod, mask_mod)
        return compiled(self, q, starts, rows, layer, score_mod, mask_mod, scale, return_lse)


def _clear(pool: Any, pages: Any) -> None:
    pool[pages] = 0


def _as_traced(function: Function) -> Function:
    return lambda tracer, *args, **kwargs: tracer.call(lifted(tracer, function), args, kwargs)


def _shared_by_layers(function: Function) -> Function:
    """For one of integers alone. Tracing it in each layer would double the time of a warm start."""

    def intrinsic(tracer: Any, *args: Any) -> Any:
        recorder = tracer.recorder
        if not all(x is None or isinstance(x, int | Traced) for x in args):
            return _as_traced(function)(tracer, *args)
        parts = (size_of(x) if tracer.type_of(x) is int else (id(x),) for x in args)
        key, memo = (function, recorder.integer_writes, *parts), recorder.regions[-1].memo
        if key not in memo:
            memo[key] = _as_traced(function)(tracer, *args), args  # kept, so no id is reused
        return memo[key][0]

    INTRINSICS[handle := lambda *args: function(*args)] = intrinsic
    return handle


@_shared_by_layers
def _checked(table: Any, room: Any, batch: int, count: int, starts: Any, rows: Any) -> Any:
    """The starts and the rows, and the pages of each batch entry."""
    starts, rows = np.asarray(starts), np.arange(batch) if rows is None else np.asarray(rows)
    if starts.dtype.kind not in "iu" or rows.dtype.kind not in "iu":
        raise RefcompError("The starts or the rows are not integers.", "Give integers.")
    if rows.ndim > 1 or rows.size != batch:
        raise RefcompError(
            f"The rows have the shape {rows.shape}, and the batch has {batch} entries.",
            "Give the sequence of each.",
        )
    starts = np.broadcast_to(starts.astype(np.int64, copy=False), (batch,))
    rows = rows.astype(np.int64, copy=False).reshape(batch)
    is_known = (rows >= 0) & (rows < len(room))
    room = np.take(room, rows, mode="clip")  # so that one check serves for all the indices
    _require_room((is_known & (starts >= 0) & (starts <= room - count)).all())
    return starts, rows, np.take(table, rows, axis=0, mode="clip")


@_shared_by_layers
def _slots(table: Any, starts: Any, count: int, page_size: int) -> tuple[Any, Any]:
    """The page of each position, and its place in that."""
    at = starts[:, None] + np.arange(count)
    places = np.arange(len(table))[:, None] * table.shape[1] + at // page_size
    return np.take(table, places, mode="clip"), at % page_size


@_shared_by_layers
def _causal(starts: Any, heads: int, count: int, keys: int, page_size: int) -> Any:
    def keep(b: Any, h: Any, i: Any, kv: Any) -> Any:
        return kv <= starts[b] + i

    return create_block_mask(keep, len(starts), heads, count, keys, page_size)


def _require_fit(pool: Any, k: Any, v: Any) -> None:
    """An assignment would broadcast them."""
    if not (k.ndim == 4 and k.shape == v.shape and k.shape[1::2] == pool.shape[1::2]):
        raise RefcompError(
            f"The cache has {pool.shape[1]} heads of {pool.shape[3]}, but k has the shape "
            f"{k.shape} and v {v.shape}.",
            "Each is [batch, heads, length, head_dim].",
        )


def _require_room(fits: Any) -> None:
    raise AssertionError("this is only ever traced")


def _traced_requirement(tracer: Any, fits: Any) -> None:
    message = "a position has no page in the PagedKVCache: check its row, and reserve room for it"
    tracer.recorder.check(fits.term, IndexError, message)


def _write(
    cache: PagedKVCache, k: Any, v: Any, starts: Any, rows: Any = None, layer: int = 0
) -> None:
    _require_fit(cache.keys[layer], k, v)
    starts, _, table = _checked(cache.table, cache.room, len(k), k.shape[2], starts, rows)
    pages, within = _slots(table, starts, k.shape[2], cache.page_size)
    cache.keys[layer][pages, :, within] = k.transpose(0, 2, 1, 3)
    cache.values[layer][pages, :, within] = v.transpose(0, 2, 1, 3)


def _attend(
    cache: PagedKVCache,
    q: Any,
    starts: Any,
    rows: Any = None,
    layer: int = 0,
    score_mod: Any = None,
    mask_mod: Any = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    (batch, heads, count), size = q.shape[:3], cache.page_size
    starts, rows, pages = _checked(cache.table, cache.room, batch, count, starts, rows)

    def keep(b: Any, h: Any, i: Any, kv: Any) -> Any:
        return kv < starts[b] + count and mask_mod(rows[b], h, starts[b] + i, kv)

    def modified(score: Any, b: Any, h: Any, i: Any, kv: Any) -> Any:
        return score_mod(score, rows[b], h, starts[b] + i, kv)

    if mask_mod is None:
        mask = _causal(starts, heads, count, pages.shape[1] * size, size)
    else:
        mask = create_block_mask(keep, batch, heads, count, pages.shape[1] * size, size)
    pools, mod = (cache.keys[layer], cache.values[layer]), None if score_mod is None else modified
    options = {"pages": pages, "is_settled": mask_mod is None and mod is None}
    return paged_attention(q, *pools, mod, mask, scale, True, return_lse, **options)


def _refused(tracer: Any, *args: Any, **kwargs: Any) -> None:
    raise RefcompError(
        "Pages cannot be reserved or freed in a compiled function.", "Do that between its calls."
    )


INTRINSICS[_require_room] = _traced_requirement
INTRINSICS[PagedKVCache.write] = _as_traced(_write)
INTRINSICS[PagedKVCache.attend] = _as_traced(_attend)
INTRINSICS.update(dict.fromkeys([PagedKVCache.reserve, PagedKVCache.free], _refused))
