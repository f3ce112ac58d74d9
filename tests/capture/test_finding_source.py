"""A function's source is found whatever surrounds it, and mostly without parsing its file."""

import runpy

import pytest

from refcomp.capture import syntax

FILES = {
    "plain": "import os\nX = 1\n\ndef f(x):\n    y = os.getcwd()\n\n# why\n    return y\nZ = 2\n",
    "decorated": "d = lambda *_: lambda f: f\n@d(\n 1,\n)\n@d()\ndef f(\n x,\n):\n return x",
    "method": "class A:\n    def g(self): pass\n\n    def f(x):\n        return x\nf = A.f\n",
    "text at the margin": 'def f(x):\n    return """\nimport a\ndef g(): pass\n"""\n',
    "in an else": "if not 1:\n    pass\nelse:\n    def f(x):\n        return x\n",
    "an import in a text": '"""\nfrom here on\n"""\ndef f(x):\n    return x\n',
}


@pytest.mark.parametrize("name", FILES)
def test_the_definition_is_found(name, tmp_path, monkeypatch):
    (path := tmp_path / "program.py").write_text(FILES[name] + "\nLAST = 0\n")
    parsed, parse = [], syntax._parse
    monkeypatch.setattr(syntax, "_parse", lambda text: parsed.append(text) or parse(text))
    function = runpy.run_path(str(path))["f"]
    assert syntax.find_definition(function).node.name == "f"
    is_ordinary = name in ("plain", "decorated", "method")
    assert any("LAST" in text for text in parsed) != is_ordinary
