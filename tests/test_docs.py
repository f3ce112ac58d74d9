"""The examples in the README and the manual run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_example(run_python):
    pytest.importorskip("cffi")
    assert "RC_KERNEL step_" in run_python(examples("README.md")[0])


def test_the_example_of_recompiling(run_python):
    pytest.importorskip("cffi")
    assert run_python(examples("docs/usage.md")[0] + "print(scale.stats.compiles)") == "2\n"


@pytest.mark.gpu
def test_the_example_for_the_gpu(run_python):
    assert "779.8" in run_python(examples("docs/gpu.md")[0])


def test_the_examples_of_sizes_and_control_flow(run_python):
    pytest.importorskip("cffi")
    assert run_python("".join(examples("docs/dynamic.md")) + "print('ran')") == "ran\n"


def test_the_examples_of_gradients(run_python):
    pytest.importorskip("cffi")
    assert "bytes are saved" in run_python("".join(examples("docs/gradients.md")))


def test_the_examples_of_custom_ops_and_effects(run_python):
    pytest.importorskip("cffi")
    printed = run_python("".join(examples("docs/extending.md")))
    assert printed.startswith("[0. 1. 0.]\n[[4 2]\n [2 4]]\nlargest 1.50\nlargest 0.75\nresult [")


def test_the_examples_of_state_and_random_numbers(run_python):
    pytest.importorskip("cffi")
    assert run_python("".join(examples("docs/state.md"))) == "10 10 2\n[0. 2. 2. 2.]\n"


def test_the_examples_of_attention(run_python):
    pytest.importorskip("cffi")
    printed = run_python("".join(examples("docs/attention.md"))).splitlines()
    assert printed[::2] == ["(1, 4, 512, 64)", "(2, 2, 1, 64)"]


def test_the_example_of_seeing(run_python):
    pytest.importorskip("cffi")
    printed = run_python(examples("docs/seeing.md")[0])
    assert "becomes float64" in printed and "GB/s" in printed
