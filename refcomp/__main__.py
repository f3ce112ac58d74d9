"""`python -m refcomp`: the caches, and a check of what is installed."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

import refcomp as rc
from refcomp.emitter import find_emitter
from refcomp.runtime import cache
from refcomp.runtime.cache import local, remote, settings
from refcomp.runtime.cache.stores import Folder, Item, Store

Rows = Iterator[tuple[str, str]]

_PATIENCE = 30  # seconds, for all the entries of a remote store


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.4g} {['B', 'KB', 'MB', 'GB', 'TB'][power]}"


def _amount(items: Sequence[Item]) -> str:
    count = "1 entry" if len(items) == 1 else f"{len(items):,} entries"
    return f"{count}, {_size(sum(item.nbytes for item in items))}"


def _contents(items: Sequence[Item], is_remote: bool) -> Rows:
    for level in settings.LEVELS:
        own = [item for item in items if settings.level_of(item.name) == level]
        yield f"  {level}", _amount(own) + " (off)" * (level not in settings.levels(is_remote))
    yield "  in all", f"{_amount(items)}, of at most {_size(settings.most_bytes(is_remote))}"


def _ask(far: remote.Remote, request: Callable[[Store], list[Item]]) -> list[Item]:
    try:
        return far.ask(request, _PATIENCE)
    except Exception as error:
        cause = f"The remote cache {far.shown} cannot be used: {remote.reason_for(error)}."
        raise rc.RefcompError(cause) from None


def _local_rows() -> Rows:
    yield "local cache", str(path := settings.local_folder())
    if flaw := local.flaw_of(path):
        raise rc.RefcompError(f"It is not used: {flaw}.", "Make it private with chmod 700.")
    yield from _contents(Folder(path).items(), is_remote=False)


def _remote_rows() -> Rows:
    yield "remote cache", far.shown if (far := remote.current()) else "none"
    if far:
        yield "  signed", "yes" if settings.signing_key() else "no; REFCOMP_CACHE_KEY is not set"
        yield from _contents(_ask(far, lambda store: store.items()), is_remote=True)


def _emptied(store: Store) -> list[Item]:
    items = store.items()
    store.remove([item.name for item in items])
    return items


def _clear(is_remote: bool) -> Rows:
    if not is_remote:
        yield "removed", f"{_amount(_emptied(Folder(path := settings.local_folder())))}, in {path}"
    elif far := remote.current():
        yield "removed", f"{_amount(_ask(far, _emptied))}, in {far.shown}"
    else:
        raise rc.RefcompError("REFCOMP_REMOTE_CACHE is not set.")


def _probe(x: Any) -> Any:
    return x * 2 + 1


def _back_end(name: str) -> Rows:
    yield from find_emitter(name).describe().items()  # type: ignore[attr-defined]
    with mock.patch.dict(os.environ, REFCOMP_CACHE_OFF="all", REFCOMP_REMOTE_CACHE_OFF="all"):
        found = rc.compile(_probe, backend=name)(x := np.arange(99.0))
    if not np.array_equal(found, _probe(x)):
        raise rc.RefcompError("A compiled function gives a wrong result.", "Please report it.")
    yield "  a test", "compiles and runs"


def _round_trip(store: Store) -> list[Item]:
    store.put(name := f"{cache.key(os.urandom(8))}.times", b"")
    store.get(name)
    store.remove([name])
    return []


def _writing() -> Rows:
    if chosen := local.trusted():
        _round_trip(chosen)
    if far := remote.current():
        _ask(far, _round_trip)
    yield "  a test", "each cache takes an entry"


def _versions() -> Rows:
    yield "refcomp", f"{rc.__version__}, Python {platform.python_version()}, NumPy {np.__version__}"


def _show(rows: Rows, subject: str = "error") -> bool:
    """Whether all went well."""
    try:
        for name, text in rows:
            print(f"{name:<14}{text}", flush=True)
    except (rc.RefcompError, OSError) as error:
        text = f"{error.cause} {error.advice}" if isinstance(error, rc.RefcompError) else str(error)
        print(f"{subject:<14}{text}".rstrip())
        return False
    return True


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m refcomp")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="show and test the compiler, CPU, GPU and caches in use")
    actions = commands.add_parser("cache", help="show or empty the caches").add_subparsers(
        dest="action", required=True
    )
    actions.add_parser("info", help="show what each store holds")
    clear = actions.add_parser("clear", help="remove the entries of the local cache")
    clear.add_argument("--remote", action="store_true", help="those of the remote one instead")
    given = parser.parse_args(arguments)
    if given.command == "cache" and given.action == "clear":
        return int(not _show(_clear(given.remote)))
    outcomes = []
    if given.command == "doctor":
        outcomes += [_show(_versions()), _show(_back_end("c"), "compiler")]
        _show(_back_end("triton"), "no GPU")  # which is no fault
    outcomes += [_show(_local_rows()), _show(_remote_rows())]
    if given.command == "doctor" and all(outcomes[-2:]):
        outcomes.append(_show(_writing()))
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
