"""Each fault costs a compilation and at most one warning, and the result is right."""

import contextlib
import errno
import os
import pickle
import signal
import socket
import subprocess
import threading
import time

import numpy as np
import pytest
from cached import entries, is_hit, outcome, start

from refcomp.runtime import cache
from refcomp.runtime.cache import remote, sealing, stores


@contextlib.contextmanager
def one_warning(words):
    with pytest.warns(UserWarning, match=words) as caught:
        yield
    assert len(caught) == 1


def other_format(name, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sealing, "FORMAT", b"refcomp\x63")
        return sealing.seal(name, data[:-80], 1.0)


DAMAGE = {
    "truncated": lambda name, data: data[: len(data) // 2],
    "empty": lambda name, data: b"",
    "a bit flipped": lambda name, data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    "a pickle": lambda name, data: pickle.dumps(print),
    "another entry": lambda name, data: sealing.seal("other", data[:-80], 1.0),
    "another format": other_format,
}


def spoil(store, damage):
    for item in store.items():
        store.put(item.name, DAMAGE[damage](item.name, store.get(item.name)))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_local_entry(folder, damage):
    is_hit()
    spoil(stores.Folder(folder), damage)
    with one_warning("ignores the entry"):
        assert [is_hit(), is_hit()] == [False, True]


@pytest.mark.parametrize("damage", ["truncated", "another entry"])
def test_a_bad_remote_entry(store, move, damage):
    is_hit()
    spoil(store, damage)
    with one_warning("ignores the entry"):
        assert [move() or is_hit() for _ in range(2)] == [False, True]


def test_a_whole_entry_that_holds_no_program(folder):
    is_hit()
    (path,) = entries(folder, "*.program")
    path.write_bytes(sealing.seal(path.name, b"[]\n", 1.0))
    with one_warning("cannot read the entry"):
        assert [is_hit(), is_hit()] == [False, True]


def test_a_program_whose_kernels_were_evicted(folder):
    is_hit()
    entries(folder, "*.so")[0].unlink()
    assert [is_hit(), is_hit()] == [False, True]


KILLED = """
import os
from refcomp.runtime.cache import stores
replace = os.replace
def halfway(draft, path):
    if str(path).endswith(".program"):
        os.truncate(draft, 50)
        os.kill(os.getpid(), 9)
    replace(draft, path)
os.replace = halfway
"""


def test_a_process_killed_while_it_writes(tmp_path, folder):
    (killed := start(tmp_path / "killed.py", KILLED)).communicate()
    assert killed.returncode == -signal.SIGKILL
    assert [outcome(start(tmp_path / "next.py"))[::2] for _ in range(2)] == [(0, 0), (1, 0)]
    (draft,) = entries(folder, ".refcomp-draft-*")
    os.utime(draft, (0, 0))
    stores.Cap().trim(stores.Folder(folder), 2**30)
    assert not draft.exists() and entries(folder, "*.program")


@pytest.fixture
def disk(folder):
    """A small file system of the test's own. It gives a function that changes its options."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k,mode=700", "tmpfs", folder]
    if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield lambda options: subprocess.run(["mount", "-o", f"remount,{options}", folder], check=True)
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_disk_that_takes_nothing(disk, folder, fault):
    is_hit()
    if fault == "full":
        with contextlib.suppress(OSError):
            (folder / "filling").write_bytes(bytes(2**20))
    else:
        disk("ro")
    with one_warning("cannot write to its cache folder"):
        assert [is_hit(np.cos), is_hit(np.sin), is_hit()] == [False, False, True]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("call", ["mkdir", "open", "replace"])
def test_a_call_that_fails_in_the_cache_s_folder(folder, monkeypatch, code, call):
    def failing(path, *rest, **options):
        if str(path).startswith(f"{folder}/"):
            raise OSError(code, os.strerror(code))
        return real(path, *rest, **options)

    real = getattr(os, call)
    monkeypatch.setattr(os, call, failing)
    with one_warning("cannot write to its cache folder"):
        assert not is_hit() and not is_hit(np.cos)


def test_a_shared_folder_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REFCOMP_REMOTE_CACHE", (tmp_path / "file" / "shared").as_uri())
    with one_warning("remote cache"):
        assert [is_hit(), is_hit()] == [False, True]


FORKS = """
import os
children = [os.fork() or None]
while children[-1] and len(children) < 15:
    children.append(os.fork() or None)
if children[-1]:
    import atexit
    atexit.register(lambda: [os.waitpid(each, 0) for each in children])
"""


def test_16_processes_fill_one_cache(tmp_path, folder):
    shared = {"REFCOMP_REMOTE_CACHE": (tmp_path / "shared").as_uri()}
    out, err = start(tmp_path / "many.py", FORKS, **shared).communicate()
    assert len(out.splitlines()) == 16 and "Error" not in err and "ignores" not in err
    names = [path.name for path in folder.iterdir()]
    assert len(names) == 4 and all(map(cache.find, names))
    assert outcome(start(tmp_path / "one.py")) == (1, 0, 0)


@pytest.fixture
def waits(monkeypatch):
    """The deadlines of the requests that failed."""

    def ask(self, request, seconds):
        try:
            return real(self, request, seconds)
        except Exception:
            found.append(seconds)
            raise

    real, found = remote.Remote.ask, []
    monkeypatch.setattr(remote.Remote, "ask", ask)
    yield
    assert found and sum(found) < 2


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "stalls"])
@pytest.mark.parametrize("when", ["at first", "between functions", "in a compilation"])
def test_a_redis_that_fails(server, waits, monkeypatch, fault, when):
    def strike():
        os.kill(server.pid, fault)
        os.waitid(os.P_PID, server.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)

    if when == "between functions":
        is_hit(np.tan)
    if when == "in a compilation":
        built = cache._built
        monkeypatch.setattr(cache, "_built", lambda build: strike() or built(build))
    else:
        strike()
    with one_warning("remote cache redis://127.0.0.1"):
        assert [is_hit(), is_hit(np.cos), is_hit()] == [False, False, True]


@pytest.mark.parametrize("fault", ["cuts", "trickles"])
def test_a_reply_that_never_ends(server, waits, move, monkeypatch, fault):
    """Through a relay, which passes on the start of the first long reply."""

    def relay():
        with contextlib.suppress(OSError), listener.accept()[0] as near:
            with socket.create_connection(("127.0.0.1", server.port)) as far:
                threading.Thread(target=forward, args=[near, far], daemon=True).start()
                while 0 < len(reply := far.recv(2**16)) < 999:
                    near.sendall(reply)
                near.sendall(reply[:500])
                while fault == "trickles" and not is_over.wait(0.2):
                    near.sendall(b"x")
                near.shutdown(socket.SHUT_RDWR)

    def forward(near, far):
        with contextlib.suppress(OSError):
            while request := near.recv(2**16):
                far.sendall(request)

    is_hit()
    move()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"redis://:hunter2@127.0.0.1:{listener.getsockname()[1]}/3"
        monkeypatch.setenv("REFCOMP_REMOTE_CACHE", address)
        is_over = threading.Event()
        threading.Thread(target=relay, daemon=True).start()
        with one_warning("remote cache"):
            assert not is_hit()
        is_over.set()


def test_a_redis_that_refuses_writes_is_still_read(server, move):
    is_hit()
    server.client.config_set("maxmemory", 1)
    with one_warning("cannot write to the remote cache"):
        assert not is_hit(np.cos)
        assert move() or is_hit()


def test_many_slow_answers(tmp_path, monkeypatch):
    def slowly(self, name):
        if self._is_shared:
            asked.append(name)
            time.sleep(0.6)
        return get(self, name)

    get, asked = stores.Folder.get, []
    monkeypatch.setenv("REFCOMP_REMOTE_CACHE", (tmp_path / "shared").as_uri())
    monkeypatch.setattr(stores.Folder, "get", slowly)
    with one_warning("TimeoutError"):
        assert not any(map(is_hit, [np.sin, np.cos, np.tan]))
    assert len(asked) <= 3
