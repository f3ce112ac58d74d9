"""The log, the trace and the line of progress."""

import contextlib
import json
import os
import pty
import sys
import time

import numpy as np
import pytest

import refcomp as rc
from refcomp.events import progress, stage

X = np.ones(5)


def double(x):
    return x * 2


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    "topic, words",
    [
        ("graphs", "multiply(x"),
        ("guards", "x.dtype == float64"),
        ("recompiles", "double compiles again, because this no longer holds: x.shape == (5,)"),
        ("code", "RC_KERNEL double"),
        ("cache", "programs, "),
        ("stages", "compile double took"),
    ],
)
def test_each_topic_is_a_logger(topic, words, caplog, monkeypatch):
    monkeypatch.setenv("REFCOMP_LOG", topic)
    for is_hit in (False, True):
        caplog.clear()
        (compiled := rc.compile(double))(X), compiled(X[1:])
        assert {each.name for each in caplog.records} == {f"refcomp.{topic}"}
        assert words in caplog.text and ("; saved " in caplog.text) >= (is_hit and topic == "cache")
    monkeypatch.delenv("REFCOMP_LOG")
    caplog.clear()
    rc.compile(double)(X)
    assert not caplog.records


def test_the_log_goes_to_standard_error_until_logging_is_set_up(run_python):
    script = """
import logging, sys, numpy as np, refcomp as rc
sys.stderr = sys.stdout
rc.compile(np.sin, backend="numpy")(np.ones(2))
logging.basicConfig(format="mine %(message)s")
rc.compile(np.cos, backend="numpy")(np.ones(2))
"""
    lines = run_python(script, REFCOMP_LOG="cache, gards").splitlines()
    assert "no topic 'gards'" in lines[0]
    assert [x[:20] for x in lines[-2:]] == ["[refcomp.cache] bypa", "mine bypass: cos is "]


def test_the_trace(tmp_path, monkeypatch):
    (path := tmp_path / "trace.json").write_text("an earlier run")
    monkeypatch.setenv("REFCOMP_TRACE", str(path))
    for _ in range(2):
        rc.compile(rc.grad(lambda x: np.sin(x).sum()))(X)
    events = json.loads(path.read_text())["traceEvents"]
    assert {x["name"] for x in events} >= {
        *("trace", "differentiate", "partition", "functionalize", "simplify", "prepare"),
        *("decompose", "schedule", "emit", "build", "load", "cache", "store", "guards"),
    }
    assert all(x["ph"] == "X" and x["dur"] >= 0 and x["pid"] == os.getpid() for x in events)
    cold, warm = (x for x in events if x["name"] == "compile <lambda>")
    assert (cold["args"]["cache"], warm["args"]["cache"]) == ("miss", "hit")
    inside = [x["args"] for x in events if x["name"] == "cache" and x["ts"] > warm["ts"]]
    assert [x["outcome"] for x in inside] == ["hit"] * 3
    assert sum(x["seconds_saved"] for x in inside) == pytest.approx(warm["args"]["seconds_saved"])


def test_processes_share_a_trace(run_python, tmp_path):
    script = """
import multiprocessing, numpy as np, refcomp as rc
def work(n):
    return rc.compile(np.sin, backend="numpy")(np.ones(n)).size
if __name__ == "__main__":
    work(1)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.map(work, range(2, 8))
"""
    run_python(script, REFCOMP_TRACE=str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(x["name"] == "compile sin" for x in events) == 7


def test_a_trace_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_TRACE", str(tmp_path / "absent" / "trace.json"))
    with pytest.warns(UserWarning, match="cannot write the trace") as caught:
        assert rc.compile(double)(X)[0] == 2
    assert len(caught) == 1


@pytest.mark.parametrize("patience", [0, 600])
def test_only_a_long_compilation_shows_progress(monkeypatch, patience):
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    monkeypatch.setattr(progress, "_PATIENCE", patience)
    monkeypatch.setattr(progress, "_TICK", 0.001)
    monkeypatch.setenv("TERM", "xterm")
    with open(terminal, "w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", file)
        rc.compile(double)(X)
        with stage("compile \x1b]0;title"):
            time.sleep(0.1)
    shown = b""
    with contextlib.suppress(OSError):
        while part := os.read(screen, 2**16):
            shown += part
    os.close(screen)
    if patience:
        assert not shown
    else:
        assert b"compile double: build" in shown and shown.endswith(b"\r\x1b[K")
        assert b"\x1b]" not in shown and b"\n" not in shown


def test_no_progress_goes_to_a_file(monkeypatch, capfd):
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    rc.compile(double)(X)
    assert capfd.readouterr() == ("", "")
