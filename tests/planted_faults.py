"""Plants faults in a copy of the compiler, one at a time, and runs CI's conformance tests on each.

`tox -e faults` runs this. It takes the names of some faults, or else plants them all.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TESTS = "tests/conformance/test_backends_conform.py"


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    backend: str = "c"


FAULTS = {
    "a dropped guard on sizes": Fault(
        "refcomp/capture/symbols.py", "self._outside.require(condition, stage)", "pass"
    ),
    "a dropped guard on overlap": Fault(
        "refcomp/capture/capture.py",
        'guard("{} == {}", found, sharing',
        'guard("{} != [{}]", found, sharing',
    ),
    "an index one past the end": Fault(
        "refcomp/numpy_api/positions.py",
        '[Relation(index, "<", size)',
        '[Relation(index, "<=", size)',
    ),
    "writes lost to an error": Fault(
        "refcomp/passes/functionalize.py",
        "ops.Residence):\n                        self.commit()",
        "ops.Residence):\n                        pass",
    ),
    "views merged whatever their steps": Fault(
        "refcomp/passes/common_subexpressions.py",
        "(node.op, node.operands), node.result)",
        "(node.result.type if node.op.name == 'view' else node.op, node.operands), node.result)",
    ),
    "a check removed as dead": Fault(
        "refcomp/passes/dead_code.py",
        "if wanted or node.op.has_effect:",
        "if wanted or node.op.has_effect and not isinstance(node.op, ops.Check):",
    ),
    "C's % on arrays": Fault(
        "refcomp/passes/decompose_integers.py",
        "np.remainder: lambda a, b: _divmod(a, b)[1]",
        "np.remainder: lambda a, b: _truncated(a, b)[1]",
    ),
    "a wrong derivative": Fault(
        "refcomp/transforms/derivatives.py", "-(g / p(1)) * p(-1)", "(g / p(1)) * p(-1)"
    ),
    "every example reads the first": Fault(
        "refcomp/transforms/vmap_rules.py",
        "return numbers.unsqueeze(range(1, 1 + rank))",
        "return (numbers * 0).unsqueeze(range(1, 1 + rank))",
    ),
    "fusion across a write": Fault(
        "refcomp/schedule/fusion.py", "use.root.position > estimates.deadline[value]", "False"
    ),
    "a store fused with loads that it overwrites": Fault(
        "refcomp/schedule/dependence.py", "if load.buffer is store.buffer", "if False"
    ),
    "an update in place of what is still needed": Fault(
        "refcomp/schedule/ownership.py",
        "return may_write and self.last_read.get(value) is node",
        "return may_write",
    ),
    "a temporary freed at its last step": Fault(
        "refcomp/schedule/memory_plan.py",
        "(position,))[0], last)",
        "(position,))[0], max(last - 1, spans.get(buffer, (position,))[0]))",
    ),
    "a split reduction without its remainder": Fault(
        "refcomp/schedule/split_reductions.py",
        "((0, n // length, length), (n - n % length, 1, n % length))",
        "((0, n // length, length),)",
    ),
    "a wrong tail mask in C": Fault(
        "emitters/c/loops.py", "bits)} < {count})", "bits)} <= {count})"
    ),
    "argmax takes the last of equals": Fault(
        "emitters/c/folds.py",
        "np.less_equal if self.fold.combine is np.maximum else np.greater_equal",
        "np.less if self.fold.combine is np.maximum else np.greater",
    ),
    "maximum drops NaN": Fault(
        "emitters/c/include/floating.h", "SELECT(a != a, a, F(larger)(a, b))", "F(larger)(a, b)"
    ),
    "contraction into fused multiply-adds": Fault(
        "emitters/c/toolchain.py", "-ffp-contract=off", "-ffp-contract=fast"
    ),
    "threads leave out the odd items": Fault(
        "emitters/c/native/pool.c", " + (chunk < longer_chunks ? chunk : longer_chunks)", ""
    ),
    "a wrong tail mask in Triton": Fault(
        "emitters/triton/indexing.py",
        'f"{name} < {self._extent(axis)}"',
        'f"{name} <= {self._extent(axis)}"',
        "triton",
    ),
}


def planted(fault):
    source = (ROOT / fault.file).read_text()
    assert source.count(fault.right) == 1, f"{fault.file} no longer has `{fault.right}` once"
    return source.replace(fault.right, fault.wrong)


def first_failure(fault, copy, cache):
    """The test that catches the fault, or None. A fault may well crash the process."""
    (copy / fault.file).write_text(planted(fault))
    search = os.pathsep.join([str(copy), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "-xv", "--tb=no", TESTS, "-k", _only(fault.backend)],
        cwd=copy,
        env={"REFCOMP_CACHE_DIR": str(cache), **os.environ, "PYTHONPATH": search},
        capture_output=True,
        text=True,
    )
    shutil.copy(ROOT / fault.file, copy / fault.file)
    if done.returncode > 1:
        sys.exit(f"The tests did not run:\n{done.stdout}{done.stderr}")
    return (
        re.findall(rf"(?m)^{TESTS}::(.*\])(?= FAILED| *$)", done.stdout)[-1]
        if done.returncode
        else None
    )


def _only(backend):
    return f"[{backend}] or [{backend}-"


def main(names):
    if unknown := [name for name in names if name not in FAULTS]:
        sys.exit(f"There is no fault called {unknown[0]!r}. There are:\n" + "\n".join(FAULTS))
    names, missed = names or list(FAULTS), 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        for part in ("refcomp", "emitters", "conformance", "tests"):
            shutil.copytree(ROOT / part, copy / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "setup.cfg", copy)
        for name in names:
            test = first_failure(FAULTS[name], copy, Path(folder, "cache"))
            missed += test is None
            print(f"{name}: {test or 'MISSED'}", flush=True)
    print(f"{len(names) - missed} of {len(names)} caught")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
