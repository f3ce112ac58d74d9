"""Runs generated source so that a tracer can find it again, as it would a file's."""

import hashlib
import linecache
from typing import Any

IMPORTS = "import ml_dtypes\nimport numpy as np\n"


def load(source: str) -> dict[str, Any]:
    """Execute `source` as a module and return its globals."""
    name = f"generated_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    file = f"{name}.py"
    # linecache never evicts an entry that has no modification time.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, file, "exec", dont_inherit=True), namespace)
    return namespace
