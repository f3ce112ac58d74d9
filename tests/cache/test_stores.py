"""The three stores: sharing, switches, caps, trust and the command."""

import logging
import os
import stat
import time

import pytest
from cached import entries, is_hit, outcome, start

import refcomp as rc
from refcomp.__main__ import main
from refcomp.runtime import cache
from refcomp.runtime.cache.stores import Folder

pytestmark = pytest.mark.filterwarnings("error")


def suffixes(store):
    return {item.name.rpartition(".")[2] for item in store.items()}


def test_a_machine_with_an_empty_cache_starts_no_compiler(store, tmp_path):
    hits, compilers, _ = outcome(start(tmp_path / "train.py"))
    assert hits == 0 < compilers
    other = {"REFCOMP_CACHE_DIR": tmp_path / "other"}
    assert outcome(start(tmp_path / "train.py", **other)) == (1, 0, 0)
    assert outcome(start(tmp_path / "train.py", **other, REFCOMP_REMOTE_CACHE="")) == (1, 0, 0)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    "off, left",
    [
        ("programs", {"so", "times"}),
        ("kernels, verdicts", {"program"}),
        ("verdicts", {"program", "so"}),
        ("all", set()),
    ],
)
def test_each_level_can_be_turned_off(tmp_path, folder, monkeypatch, is_remote, off, left):
    monkeypatch.setenv("REFCOMP_REMOTE_CACHE", (tmp_path / "shared").as_uri())
    monkeypatch.setenv("REFCOMP_REMOTE_CACHE_OFF" if is_remote else "REFCOMP_CACHE_OFF", off)
    assert [is_hit(), is_hit()] == [False, True]
    cache.fetch(f"{cache.key()}.times", lambda: b"[1]")
    found = [suffixes(Folder(path)) for path in (folder, tmp_path / "shared")]
    assert (found[is_remote], found[not is_remote]) == (left, {"program", "so", "times"})


def test_a_level_that_is_off_is_not_read(monkeypatch):
    is_hit()
    monkeypatch.setenv("REFCOMP_CACHE_OFF", "all")
    assert not is_hit()


@pytest.mark.parametrize(
    "name, setting",
    [
        ("REFCOMP_CACHE_OFF", "graphs"),
        ("REFCOMP_CACHE_SIZE", "-1"),
        ("REFCOMP_REMOTE_CACHE", "s3://bucket"),
        ("REFCOMP_REMOTE_CACHE", "file://relative"),
        ("REFCOMP_REMOTE_CACHE", "redis://me:1/hunter2@127.0.0.1"),
    ],
)
def test_a_bad_setting(name, setting, monkeypatch):
    monkeypatch.setenv(name, setting)
    with pytest.raises(rc.RefcompError, match=name) as caught:
        is_hit()
    assert "hunter2" not in str(caught.value)


def test_the_oldest_entries_are_evicted(folder, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_SIZE", "50K")
    names = [f"{cache.key(str(k))}.so" for k in range(9)]
    (cache.folder() / "notes.txt").write_bytes(bytes(99_999))
    for k, name in enumerate(names):
        os.utime(cache.fetch(name, lambda: bytes(10_000)).path, (k + 1, k + 1))
        assert cache.find(names[0])
    assert {path.name for path in entries(folder)} == {names[0], *names[-3:], "notes.txt"}


def test_a_remote_store_is_capped(store, monkeypatch):
    monkeypatch.setenv("REFCOMP_REMOTE_CACHE_SIZE", "50K")
    monkeypatch.setattr(cache.remote, "_TRIMMING", 60)
    names = [f"{cache.key(str(k))}.so" for k in range(9)]
    for name in names:
        cache.fetch(name, lambda: time.sleep(0.02) or bytes(10_000))
    assert {item.name for item in store.items()} == set(names[-4:])


def test_a_cap_smaller_than_a_program(monkeypatch, folder):
    monkeypatch.setenv("REFCOMP_CACHE_SIZE", "1K")
    assert not is_hit() and not entries(folder)


def test_the_local_folder_is_private(folder):
    is_hit()
    assert {stat.S_IMODE(x.stat().st_mode) for x in (folder, *entries(folder))} == {0o700, 0o600}


@pytest.mark.parametrize("flaw", [0o777, 0o770, 0o1703, "owner"])
def test_a_folder_that_others_can_write_is_not_used(folder, flaw, monkeypatch):
    is_hit()
    before = {path: path.stat().st_ino for path in entries(folder)}
    if flaw != "owner":
        folder.chmod(flaw)
    elif os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: 54321)
    else:
        os.chown(folder, 54321, -1)
    with pytest.warns(UserWarning, match="does not use the cache folder") as caught:
        assert not is_hit()
    assert len(caught) == 1 and before == {path: path.stat().st_ino for path in entries(folder)}


def test_a_shared_folder_lends_its_readers_to_the_entries(tmp_path, monkeypatch):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o770)
    monkeypatch.setenv("REFCOMP_REMOTE_CACHE", shared.as_uri())
    is_hit()
    assert {stat.S_IMODE(x.stat().st_mode) for x in entries(shared)} == {0o660}


@pytest.mark.parametrize("theirs", ["", "another key"])
def test_with_a_key_only_what_it_signed_is_used(store, move, monkeypatch, theirs):
    monkeypatch.setenv("REFCOMP_CACHE_KEY", theirs)
    is_hit()
    move()
    monkeypatch.setenv("REFCOMP_CACHE_KEY", "ours")
    with pytest.warns(UserWarning, match="not signed") as caught:
        assert not is_hit()
    move()
    assert is_hit() and len(caught) == 1
    assert not any(b"ours" in store.get(item.name)[-64:] for item in store.items())


@pytest.mark.parametrize(
    "address", ["redis://:{}@127.0.0.1:{}/3", "redis://127.0.0.1:{1}?password={0}"]
)
@pytest.mark.parametrize("password", ["hunter2", "hunter3"])
def test_no_password_is_shown(
    server, move, monkeypatch, caplog, capsys, recwarn, tmp_path, address, password
):
    monkeypatch.setenv("REFCOMP_REMOTE_CACHE", address.format(password, server.port))
    monkeypatch.setenv("REFCOMP_TRACE", str(tmp_path / "trace"))
    caplog.set_level(logging.DEBUG)
    is_hit()
    move()
    assert is_hit() == (password == "hunter2") == (main(["cache", "info"]) == 0)
    told = [caplog.text, *capsys.readouterr(), (tmp_path / "trace").read_text()]
    told = "".join([*told, *(str(each.message) for each in recwarn)])
    assert f"127.0.0.1:{server.port}" in told and "hunter" not in told


def test_info_and_clear(store, folder, capsys):
    def said(*words):
        assert main(["cache", *words]) == 0
        return " ".join(capsys.readouterr().out.split())

    is_hit()
    (folder / "notes.txt").touch()
    assert said("info").count("programs 1 entry") == 2
    assert "2 entries" in said("clear") and entries(folder) == [folder / "notes.txt"]
    assert len(store.items()) == 2
    assert "2 entries" in said("clear", "--remote") and said("info").count("in all 0 entries") == 2


def test_the_doctor(capsys, folder, monkeypatch):
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert all(x in said for x in ("compiler", "CPU", "GPU", "compiles and runs", str(folder)))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main(["doctor"]) == 1 and "no-such-compiler was not found" in capsys.readouterr().out


def test_the_doctor_is_not_fooled_by_a_cache(tmp_path, monkeypatch, capsys):
    (compiler := tmp_path / "compiler").write_text(
        f'#!/bin/sh\n[ "$1" != --version -a -e {tmp_path}/broken ] && exit 1\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    assert main(["doctor"]) == 0
    (tmp_path / "broken").touch()
    assert main(["doctor"]) == 1
    monkeypatch.delenv("CC")
    monkeypatch.setenv("REFCOMP_REMOTE_CACHE", (compiler / "shared").as_uri())
    assert main(["doctor"]) == 1 and "cannot be used" in capsys.readouterr().out
