import os

import pytest

from refcomp.runtime import cache


def test_an_entry_that_cannot_be_replaced_is_built_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    (tmp_path / "entry").mkdir()
    with pytest.warns(UserWarning, match="REFCOMP_CACHE_DIR"):
        assert cache.fetch("entry", lambda: b"built").path.read_bytes().startswith(b"built")


def test_a_read_only_cache_is_still_read(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    cache.fetch("entry", lambda: b"first")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root can write anywhere
    assert cache.fetch("entry", lambda: b"second").content == b"first"
