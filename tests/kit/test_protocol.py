"""How an emitter is found, and what its author is told when it is broken."""

import numpy as np
import pytest
from comparing import numbers, refusal, same

import refcomp as rc
from refcomp.errors import UnsupportedError

ORACLE = "from emitters.numpy import emit\n"
PLAIN = ORACLE + "DEVICES = ('cpu',)\n"
EXAMPLE = "import numpy as np\nfrom refcomp import kit\nfrom refcomp_scalar_c import *\n"


def backend_with(arguments):
    defaults = "dict(dtypes=TYPES, preamble=PREAMBLE, write=write, load=load)"
    return f"{EXAMPLE}EMITTER = kit.Backend(**{defaults} | dict({arguments}))"


def test_a_module_with_two_names_is_an_emitter(install):
    same(lambda x: x.T @ x, (numbers(3, 4),), backend=install(PLAIN))


def test_an_unknown_name_is_refused_with_those_that_are_installed(install):
    name = install(PLAIN)
    with pytest.raises(rc.RefcompError, match=f"no back end called 'absent'.\n.*{name}"):
        rc.compile(np.sin, backend="absent")


def test_two_emitters_with_one_name_are_refused(install):
    name = install(PLAIN, name=install(PLAIN))
    with pytest.raises(rc.RefcompError, match=f"Several back ends are called '{name}'"):
        rc.compile(np.sin, backend=name)


@pytest.mark.parametrize(
    ("source", "attribute", "message"),
    [
        ("import no_such_module", "", "raised ModuleNotFoundError.*no_such_module"),
        ("def emit(:", "", "raised SyntaxError"),
        (PLAIN, ":EMITTER", "raised AttributeError.*EMITTER"),
        ("DEVICES = ('cpu',)", "", "no function `emit`"),
        (ORACLE, "", "must have DEVICES"),
        (ORACLE + "DEVICES = 'cpu'", "", "must have DEVICES.*not 'cpu'"),
        (ORACLE + "DEVICES = ('gpu',)", "", "must have DEVICES"),
        (PLAIN + "DYNAMIC = 'no'", "", "True or False for DYNAMIC"),
        (backend_with("dtypes=['float32']"), ":EMITTER", "dtypes must have bool, int32, int64"),
        (backend_with("dtypes='float32'"), ":EMITTER", "dtypes must be a list"),
        (backend_with("dtypes=[*TYPES, 'flaot']"), ":EMITTER", "flaot"),
        (backend_with("dtypes=[*TYPES, complex]"), ":EMITTER", "dtypes has complex128"),
        (backend_with("functions=['exp']"), ":EMITTER", "functions has 'exp'. Choose from.*np.exp"),
        (backend_with("functions=[np.isnan]"), ":EMITTER", "functions has <ufunc 'isnan'>"),
        (backend_with("matmul={'float16': print}"), ":EMITTER", "matmul has float16"),
        (backend_with("matmul={'float32': True}"), ":EMITTER", "must be functions"),
        (backend_with("preamble=None"), ":EMITTER", "preamble must be a string"),
        (backend_with("machine='gpu'"), ":EMITTER", "machine must have allocate"),
        (backend_with("dynamic='no'"), ":EMITTER", "True or False for DYNAMIC"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_broken_emitter_is_refused_before_any_call(install, source, attribute, message):
    name = install(source, attribute)
    with pytest.raises(rc.RefcompError, match=f"The {name} back end is broken.*{message}") as error:
        rc.compile(np.sin, backend=name)
    assert not isinstance(error.value, UnsupportedError)


@pytest.mark.parametrize(
    ("source", "attribute", "message"),
    [
        (PLAIN + "emit = lambda graph, options: ''", "", "`emit` returned a str, not a Module"),
        (backend_with("write=lambda function: None"), ":EMITTER", "`write` must return a string"),
        (backend_with("load=lambda source, functions: []"), ":EMITTER", "`load` must return"),
        (backend_with("load=lambda source, functions: None"), ":EMITTER", "`load` must return"),
    ],
    ids=lambda text: text[-30:],
)
def test_an_emitter_that_returns_nonsense_is_refused(install, source, attribute, message):
    error = refusal(lambda x: x + 1, numbers(3), backend=install(source, attribute))
    assert message in error.cause and not isinstance(error, UnsupportedError)


def masks(x):
    return x[x > 0]  # here


def branches(x):
    if x.sum() > 0:  # here
        x[0] = 1


def converges(x):
    while x.max() > 1:  # here
        x = x / 2
    return x


def counts(x):
    return rc.fori_loop(0, x.argmax(), lambda i, y: (y + 1,), (x,))  # here


def scans(x):
    return rc.associative_scan(np.maximum, x)  # here


def runs_long(x):
    for _ in range(10**6):
        x = x + 1  # here
    return x


@pytest.mark.parametrize("function", [masks, branches, converges, counts, scans, runs_long])
def test_what_needs_dynamic_is_unsupported_without_it(install, function, monkeypatch):
    monkeypatch.setattr("refcomp.numpy_api.recorder.MAX_NODES", 2000)
    name = install(PLAIN)
    error = refusal(function, numbers(4), backend=name)
    assert isinstance(error, UnsupportedError)
    assert error.cause.startswith(f"The {name} back end cannot run this. It lacks")
    assert error.location.text.endswith("# here")


def test_a_backend_that_is_not_dynamic_is_specialised(install):
    name = install(backend_with("dynamic=False"), ":EMITTER")
    compiled = same(lambda x: x.sum(), *[(numbers(n),) for n in (5, 6, 7)], backend=name)
    assert compiled.stats.compiles == 3
    assert isinstance(refusal(masks, numbers(4), backend=name), UnsupportedError)
