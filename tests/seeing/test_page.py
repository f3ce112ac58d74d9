"""What `explain` finds, and its page in a browser."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import refcomp as rc

W, X = np.ones((64, 64), np.float32), np.ones((256, 64), np.float32)


def loss(w, data):
    y = np.tanh(data["</pre><script>document.title = 'run'</script>"] @ w)  # </pre><b>$title
    e = np.exp(y - y.max(1, keepdims=True))
    return (e / np.sqrt(2)).var()


def explained(backend="c"):
    data = {"</pre><script>document.title = 'run'</script>": X}
    return rc.compile(rc.grad(loss), backend=backend).explain(W, data)


@pytest.mark.parametrize(
    "function, count",
    [
        (lambda x: x / np.sqrt(2), 1),
        (lambda x: x + np.zeros(64), 1),
        (lambda x: x * np.arange(64), 1),
        (lambda x: x @ np.eye(64), 1),
        (lambda x: np.concatenate([x, np.zeros((1, 64))]), 1),
        (lambda x: np.where(x > 0, x, np.ones(64)), 1),
        (rc.grad(lambda x: (x * np.ones(64)).var()), 1),
        (lambda x: x / 2**0.5 + 1, 0),
        (lambda x: x.astype(np.float64) * 2, 0),
        (lambda x: x.sum(dtype=np.float64) * 2, 0),
        (lambda x: np.ones(3) * 2, 0),
    ],
)
def test_accidental_float64(function, count):
    found = rc.compile(function, backend="numpy").explain(X)
    assert len(found.accidental_float64) == count == repr(found).count("becomes float64")


def test_library_calls_and_refused_fusions_have_their_lines():
    found, line = explained(), f"test_page.py:{loss.__code__.co_firstlineno + 1}"
    assert any("f32[256, 64] @ [64, 64]" in x and x.endswith(line) for x in found.library_calls)
    assert any("because a matrix product" in x and x.endswith(line) for x in found.unfused)


def test_the_page_needs_nothing_from_outside(backend, tmp_path):
    (found := explained(backend)).save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert not re.search(r"""(src|href)=(?!"data:)|@import|url\((?!#)|://""", page)
    assert html.unescape(found._repr_html_().split('"')[-2]) == page


# Clicks on the user's line, reads what is lit under each tab, and clicks on a kernel's line.
VISIT = """<script>
const lit = root => all(".lit", root).map(x => x.textContent), seen = {};
all("aside span").find(x => x.textContent.includes("np.exp")).click();
for (const button of buttons) {
  button.click();
  const visible = tabs.filter(x => x.offsetHeight);
  seen[button.textContent] = {lit: lit(shown), text: visible.map(x => x.textContent).join()};
}
buttons[0].click();
seen.boxes = all(".kernel, .library, .bar").map(x => x.getBBox().width);
buttons.find(x => x.textContent == "kernels").click();
all("span[data-line]", shown).find(x => /= (libdevice.)?tanh/.test(x.textContent)).click();
Object.assign(seen, {back: lit(source), title: document.title, source: source.textContent});
document.body.textContent = JSON.stringify(seen);
</script>"""


@pytest.mark.parametrize("emitter", ["c", "triton"])
def test_the_page_in_chromium(emitter, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    explained(emitter).save_html(path := tmp_path / "page.html")
    path.write_text(path.read_text() + VISIT)
    options = "--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"
    command = browser, *options, f"--user-data-dir={tmp_path}", path.as_uri()
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout, re.DOTALL)[1]))
    for tab in ("overview", "captured", "functional", "prepared", "scheduled", "kernels", "module"):
        assert any("exp" in line for line in seen[tab]["lit"]), tab
    assert not any("tanh" in line for line in seen["captured"]["lit"])
    assert len(seen["back"]) == 1 and "np.tanh" in seen["back"][0]
    assert seen["title"].startswith("loss: ") and "# </pre><b>$title" in seen["source"]
    assert len(seen["boxes"]) >= 6 and min(seen["boxes"]) > 0
    for words in ("Accidental float64", "Library calls", "Memory over time", "The fused graph"):
        assert words in seen["overview"]["text"]
    assert "w.shape == (64, 64)" in seen["guards"]["text"] not in seen["overview"]["text"]
    assert "is stored because" in seen["not fused"]["text"]
    assert "recompute " in seen["saved or recomputed"]["text"]
