"""Retrieval by BM25."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("first", ["", "import jax.lax"])
def test_it_never_starts_jax_which_would_take_the_gpus_memory(first, tmp_path):
    (jax := tmp_path / "jax").mkdir()
    (jax / "__init__.py").touch()
    (jax / "lax.py").write_text("calls = []\ntop_k = lambda *given: calls.append(given)")
    script = f"""{first}
from reflectory.tasks.bm25 import Index
found = Index(["red hen", "grey fox"]).best("a fox", 2)
import jax.lax
print(found, jax.lax.calls)"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "[1] []\n"
