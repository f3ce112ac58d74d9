import importlib.util
import shutil
import socket
import subprocess
import time

import numpy as np
import pytest

import refcomp as rc
from refcomp.runtime.cache import notices, remote


@pytest.fixture(scope="session")
def with_runtime():
    """Built once in a process, so it would be in the first test's cache and in no other."""
    if importlib.util.find_spec("cffi"):
        rc.compile(lambda x: -x)(np.ones(1))


@pytest.fixture(autouse=True)
def folder(with_runtime, tmp_path, monkeypatch):
    """An empty local cache, and no memory of earlier faults."""
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path / "local"))
    monkeypatch.setattr(notices, "_given", {})
    remote._at.cache_clear()
    return tmp_path / "local"


@pytest.fixture
def move(tmp_path, monkeypatch):
    """To another machine of the team: one with an empty local cache."""
    names = (tmp_path / f"machine{k}" for k in range(99))
    return lambda: monkeypatch.setenv("REFCOMP_CACHE_DIR", str(next(names)))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A Redis of the test's own, on loopback, with a password."""
    redis = pytest.importorskip("redis")
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--bind 127.0.0.1 --port {port} --requirepass hunter2 --appendonly no".split()
    process = subprocess.Popen(["redis-server", *options, "--save", ""], cwd=tmp_path, stdout=-3)
    process.port, address = port, f"redis://:hunter2@127.0.0.1:{port}/3"
    process.client = redis.Redis.from_url(address)
    monkeypatch.setenv("REFCOMP_REMOTE_CACHE", address)
    try:
        for _ in range(1000):
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.01)
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(params=["folder", "redis"])
def store(request, tmp_path, monkeypatch):
    """Each kind of remote store."""
    if request.param == "redis":
        request.getfixturevalue("server")
    else:
        monkeypatch.setenv("REFCOMP_REMOTE_CACHE", (tmp_path / "our team").as_uri())
    return remote.current().store
