"""A store in Redis. Each use renews an entry's lease, so what is left of that tells its age."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from refcomp.runtime.cache.stores import ENTRY, Item

_PREFIX = "refcomp:"
_LEASE = 30 * 24 * 3600


class Redis:
    def __init__(self, address: str, patience: float) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        self._client: Any = redis.Redis.from_url(
            address,
            socket_timeout=patience,
            socket_connect_timeout=patience,
            retry=Retry(NoBackoff(), 0),
        )

    def get(self, name: str) -> bytes | None:
        batch = self._client.pipeline(transaction=False)
        # A user who may only read cannot renew the lease.
        data, _ = batch.get(_PREFIX + name).expire(_PREFIX + name, _LEASE).execute(False)
        if not isinstance(data, Exception):
            return data  # type: ignore[no-any-return]
        if "WRONGTYPE" not in str(data):
            raise data
        return b""

    def put(self, name: str, data: bytes) -> None:
        self._client.set(_PREFIX + name, data, ex=_LEASE)

    def items(self) -> list[Item]:
        keys = {key.decode("latin-1") for key in self._client.scan_iter(f"{_PREFIX}*", 1000)}
        names = list(filter(ENTRY.fullmatch, (key.removeprefix(_PREFIX) for key in keys)))
        batch = self._client.pipeline(transaction=False)
        for name in names:
            batch.pttl(_PREFIX + name).strlen(_PREFIX + name)
        answers, start = batch.execute(False), time.time() - _LEASE
        return [
            Item(start + left / 1e3, name, size if isinstance(size, int) else 0)
            for name, left, size in zip(names, answers[::2], answers[1::2])
        ]

    def remove(self, names: Sequence[str]) -> None:
        if names:
            self._client.delete(*(_PREFIX + name for name in names))
