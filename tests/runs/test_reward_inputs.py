"""Which of the files and modules that a reward uses make a call a different one."""

from pathlib import Path

import pytest

from reflectory.runs.hashing import value_hash
from reflectory.runs.user_files import hashes_of_files

NAMED = 'from pathlib import Path\nWORDS = Path("words.txt")\n'


def changes_with(file, source):
    """Whether the reward `f` differs after an edit, as a function and as `FILE.py:NAME`."""
    Path("rules.py").write_text(source)
    found = []
    for content in ("WORD = 'one'", "WORD = 'another'"):
        Path(file).write_text(content)
        exec(source, variables := {"__name__": "__main__"})
        found.append((value_hash(variables["f"]), hashes_of_files(["rules.py:f"])))
    return [before != after for before, after in zip(*found, strict=True)]


@pytest.mark.parametrize(
    "source",
    [
        'def f(response): return response in open("words.txt").read()',
        'def f(response, words="words.txt"): return response in open(words).read()',
        NAMED + "def f(response): return response in WORDS.read_text()",
        'def read(name): return open(name).read()\ndef f(response): return read("words.txt")',
    ],
)
def test_a_table_that_it_reads_counts(source):
    assert changes_with("words.txt", source) == [True, True]


@pytest.mark.parametrize(
    "source",
    [
        'def f(response): print(response, file=open("words.txt", "a"))',
        NAMED + "def f(response): WORDS.write_text(WORDS.read_text() + response)",
        'def log(name): return open(name, "a")\ndef f(response): log("words.txt")',
        'def f(response): mode = "a" if response else "w"; open("words.txt", mode)',
        NAMED + "def load(): return WORDS.read_text()\ndef store(text): WORDS.write_text(text)\n"
        "def f(response): store(load() + response)",
        'class Log:\n def __init__(self, name="words.txt"): self.name = name\n'
        ' def __call__(self, response): open(self.name, "a")\nf = Log()',
    ],
)
def test_its_own_log_does_not(source):
    assert changes_with("words.txt", source) == [False, False]


@pytest.mark.parametrize(
    "body", ["import own_words; return own_words.WORD", "from own_words import WORD; return WORD"]
)
def test_a_module_that_its_body_imports_counts(body, monkeypatch, tmp_path):
    Path("own_words.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert changes_with("own_words.py", f"def f(response): {body}") == [True, True]
