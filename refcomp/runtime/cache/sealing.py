"""The bytes of an entry: its content, and then what vouches for it.

Loaders ignore what follows a shared library, so one can be opened where it lies. The checksum
covers the entry's name too, so that no entry can pass for another.
"""

from __future__ import annotations

import hashlib
import struct

FORMAT = b"refcomp\x02"  # the last byte is the version

_FACTS = struct.Struct("<d8s")  # the seconds that building took, and the format
_DIGEST = 32  # bytes of the checksum, and of the signature


class Unsound(Exception):
    """Its text completes "The entry is"."""


def seal(name: str, content: bytes, seconds: float, secret: bytes = b"") -> bytes:
    body = content + _FACTS.pack(seconds, FORMAT)
    checksum = _checksum(name, body)
    return body + checksum + (_signature(secret, checksum) if secret else bytes(_DIGEST))


def unseal(name: str, sealed: bytes, secret: bytes = b"") -> tuple[bytes, float]:
    """The content and the seconds. With a secret, it must be signed with that."""
    body, checksum = sealed[: -2 * _DIGEST], sealed[-2 * _DIGEST : -_DIGEST]
    if len(body) < _FACTS.size or not body.endswith(FORMAT) or _checksum(name, body) != checksum:
        raise Unsound("damaged, or of another format")
    if secret:
        import hmac

        if not hmac.compare_digest(sealed[-_DIGEST:], _signature(secret, checksum)):
            raise Unsound("not signed with REFCOMP_CACHE_KEY")
    return body[: -_FACTS.size], _FACTS.unpack(body[-_FACTS.size :])[0]


def _checksum(name: str, body: bytes) -> bytes:
    digest = hashlib.sha256(name.encode() + b"\0")
    digest.update(body)
    return digest.digest()


def _signature(secret: bytes, checksum: bytes) -> bytes:
    import hmac

    return hmac.digest(secret, checksum, "sha256")
