"""The examples in the README and the manual run."""

import re
from pathlib import Path

import pytest

from conformance import listing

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


def test_the_guide(run_python):
    pytest.importorskip("cffi")
    printed = run_python("".join(examples("docs/guide.md")))
    assert "np.save is not supported" in printed and "[1. 1. 1. 1. 1. 1. 1. 1.]" in printed


def test_the_page_for_newcomers_from_other_compilers(run_python):
    pytest.importorskip("cffi")
    assert run_python(*examples("docs/coming-from.md")) == "[1. 2. 3.] [4.]\n"


def test_the_tour_shows_what_is_printed(run_python):
    def plain(text):
        """Without comments, and with any width of vectors."""
        return re.sub(r" +# .*|\n +// .*|(?<=f64x)\d+|(?<=i \+= )\d+", "", text)

    pytest.importorskip("cffi")
    printed = plain(run_python(*examples("docs/tour.md")))
    listings = re.findall(r"```text\n(.*?)```", (ROOT / "docs/tour.md").read_text(), re.DOTALL)
    assert len(listings) == 6 and [x for x in listings if plain(x) not in printed] == []


def test_the_example_for_the_gpu_in_the_interpreter(run_python):
    pytest.importorskip("triton")
    code = examples("docs/gpu.md")[0].replace('"cuda"', '"cpu"').replace("1024", "64")
    code = code.replace("@ x)", '@ x, backend="triton")').replace("launches", "scheduled")
    assert "48.74" in run_python(code, TRITON_INTERPRET="1")


def test_the_example_for_intels_gpus_on_the_host(run_python):
    pytest.importorskip("cffi")
    assert run_python(examples("docs/xpu.md")[0].replace('"xpu"', '"cpu"')) == "cpu 0.001\n"


def test_the_examples_of_the_conformance_suite(run_python):
    entry, fuzzing = examples("docs/conformance.md")
    run_python(f"from conformance.table import *\nassert ({entry}) in TRANSCENDENTALS")
    fuzzing = fuzzing.replace('"mine"', '"numpy"').replace(
        "None)", "None, max_examples=3, derandomize=True)"
    )
    assert run_python(fuzzing + "test_my_emitter()\nprint('ran')") == "ran\n"


def test_the_table_of_functions_is_up_to_date():
    page = (ROOT / "docs/support.md").read_text()
    assert listing.with_table(page) == page, "Run: python -m conformance.listing docs/support.md"
