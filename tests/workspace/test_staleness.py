"""Which edits change what a stage depends on. test_reproducing.py shows DVC acting on it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from workspaces import CHECKOUT, smoke_params

from reflectory.endpoints import Endpoint
from reflectory.tasks.environments.settings import Tool
from reflectory.tasks.graders.dispatch import IN_USE, AnyGrader
from reflectory.workspace.config.params import parse
from reflectory.workspace.dependencies import file_hashes
from reflectory.workspace.dependencies.fingerprints import PACKAGE, SEARCH, TOOLS, code_hashes
from reflectory.workspace.dependencies.stage_inputs import OF_ENDPOINTS, essential
from reflectory.workspace.dependencies.user_files import file_uses, hashes_of, optional_code
from reflectory.workspace.dvc_repo import dvc_hash
from reflectory.workspace.scheduling.sweeps import overridden
from reflectory.workspace.stages.model_stage import use_recipes_judges

SOURCE = "data.train.arithmetic"
JUDGE = {"url": "http://127.0.0.1:9/v1", "name": "judge"}
ON_PATH = "import os, sys\nfrom pathlib import Path\n"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    write({tmp_path / "workspace/.dvc/config": "[core]\nno_scm = true\n"})
    monkeypatch.chdir(tmp_path / "workspace")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def plan(block="graders/train", **changes):
    params = overridden(smoke_params(), changes or {f"{SOURCE}.grader": "graders/main.py:f"})
    return hashes_of(file_uses(params)[block])


@pytest.mark.parametrize(
    ("helper", "code"),
    [
        ("graders/h.py", "def f():\n    from h import V\n    return V"),
        ("h.py", "sys.path.insert(0, str(Path(__file__).parents[1]))\nimport h\nf = lambda: h.V"),
        ("h.py", "sys.path.append(os.getcwd())\nimport h\nf = lambda: h.V"),
        ("lib/h.py", "sys.path.insert(0, 'lib')\nimport h\nf = lambda: h.V"),
        ("a/b/h.py", "def f():\n    sys.path += [f'{chr(97)}/b']\n    import h\n    return h.V"),
        ("../lib/h.py", "sys.path += [os.path.join('..', 'lib')]\nimport h\nf = lambda: h.V"),
        ("../far/h.py", "sys.path += [os.environ['RULES']]\nimport h\nf = lambda: h.V"),
        ("../installed/h.py", "import h\nf = lambda: h.V"),
        ("lib/jinja2.py", "sys.path.insert(0, 'lib')\nimport jinja2\nf = lambda: jinja2.V"),
        ("graders/h.py", "import importlib\nf = lambda: importlib.import_module('h').V"),
        ("graders/h.py", "from importlib import import_module as m\nf = lambda: m('H'.lower()).V"),
        (
            "graders/p/h.py",
            "import importlib\nf = lambda n='h': importlib.import_module(f'p.{n}').V",
        ),
        ("graders/p/h.py", "import importlib\nf = lambda: importlib.import_module('.h', 'p').V"),
        ("graders/p/q/h.py", "f = lambda: __import__('p.q.h').q.h.V"),
        ("graders/p/h.py", "from p import *\nf = lambda: h.V"),
        ("lib/h.py", "import runpy\nf = lambda: runpy.run_path('lib/h.py')['V']"),
        ("lib/h.py", "exec(open(f'lib/{chr(104)}.py').read())\nf = lambda: V"),
    ],
)
def test_a_helper_counts_however_it_is_imported(helper, code, tmp_path, monkeypatch):
    monkeypatch.setenv("RULES", str(tmp_path / "far"))
    write({helper: "V = 1", "graders/main.py": ON_PATH + code})
    write({"graders/p/__init__.py": "__all__ = ['h']", "../installed/other.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "installed")
    run = "import sys; sys.path += ['graders', '../installed']; import main; print(main.f())"
    assert subprocess.check_output([sys.executable, "-SPc", run]) == b"1\n"
    before = plan()
    write({helper: "V = 2"})
    assert plan() != before


def test_what_a_grader_cannot_reach_does_not_count():
    code = "sys.path.insert(0, 'lib')\nimport importlib, numpy, h\nimportlib.import_module('p.a')"
    write({"graders/main.py": ON_PATH + code, "lib/h.py": "", "lib/p/a.py": "from .. import b"})
    write(dict.fromkeys(["lib/b.py", "lib/p/c.py", "graders/d.py", "notes/h.py", "e.py"], ""))
    assert [*plan()] == ["graders/main.py", "lib/b.py", "lib/h.py", "lib/p/a.py"]


@pytest.mark.parametrize(
    ("name", "code", "counts"),
    [
        ("words.json", "import json\nW = json.dumps(json.load(open('words.json', 'rb')))", True),
        ("graders/words.txt", "W = Path(__file__).with_name('words.txt').read_text()", True),
        ("tables/w.csv", "W = (Path(__file__).parents[1] / 'tables' / 'w.csv').read_text()", True),
        ("seen.jsonl", "LOG = 'seen.jsonl'\nf = lambda r: print(r, file=open(LOG, 'a'))", False),
        ("w.json", "import logging\nlogging.basicConfig()\nW = open('w.json').read()", True),
        ("w.txt", "W = Path('w.txt')\nf = lambda r: Path('log').write_text(W.read_text())", True),
        ("w.txt", "W = Path('w.txt')\nT = W.read_text()\nf = Path('log').write_text", True),
        ("c.txt", "C = 'c.txt'\nopen(C).read()\nf = lambda p: open(p, 'w')\nf(C)", False),
        ("log.txt", "LOG = Path('log.txt').write_text('')", False),
        ("seen.txt", "f = lambda r: Path('seen.txt').open(mode='w').write(r)", False),
        ("last.txt", "f = lambda r: Path('last.txt').write_text(r)", False),
        ("params.yaml", "P = open('params.yaml').read()", False),
    ],
)
def test_a_table_that_a_grader_reads_counts_and_its_log_does_not(name, code, counts):
    write({name: "1", "graders/main.py": ON_PATH + code})
    before = plan()
    write({name: "2"})
    assert (plan() != before) == counts


def test_a_linked_grader_imports_from_beside_its_real_file():
    write({"../shared/g.py": "import h", "../shared/h.py": ""})
    Path("graders").mkdir()
    Path("graders/main.py").symlink_to("../../shared/g.py")
    assert [*plan()] == ["../shared/h.py", "graders/main.py"]


@pytest.mark.parametrize(
    ("key", "rest", "counted"),
    [
        ("grader", "", set()),
        ("grader", "sys.path += [os.path.dirname(__file__), Path(__file__).parent]", set()),
        ("grader", "import functools\n@functools.cache\ndef g(): pass", set()),
        ("grader", "PROMPT = f.__doc__", {"docstring"}),
        ("grader", "from pydantic import BaseModel\nclass V(BaseModel): pass", {"docstring"}),
        ("grader", "import inspect\nTEXT = inspect.getsource(f)", {"docstring", "comment"}),
        ("grader", "TEXT = Path(__file__).read_text()", {"docstring", "comment"}),
        ("environment", "", {"docstring"}),
    ],
)
def test_comments_and_docstrings_count_only_where_they_can_be_read(key, rest, counted):
    def hashes(docstring="a", comment="a", code="a"):
        function = f"def f():\n    '''{docstring}'''\n    return '{code}'  # {comment}\n"
        write({"own.py": ON_PATH + function + rest})
        return plan(**{f"{SOURCE}.{key}": "own.py:f"})

    parts = ("docstring", "comment", "code")
    assert {part for part in parts if hashes(**{part: "b"}) != hashes()} == {"code", *counted}


def test_code_that_differs_at_all_has_another_hash():
    sources = ["f(a, b)", "f(b, a)", "f((a, b))", "f(a)(b)", "x = 1", "x = 1.0", "x = '1'"]
    sources += [
        "x = True",
        "x = None",
        "a[1:]",
        "a[:1]",
        "if a:\n  b\nc",
        "if a:\n  b\n  c",
        "def (",
    ]
    hashes = set()
    for source in sources:
        write({"own.py": source})
        hashes |= {*code_hashes(Path("own.py")).values()}
    assert len(hashes) == len(sources)


def test_what_is_remembered_of_code_hides_no_edit_and_may_be_damaged():
    def in_a_new_process():
        code = "from reflectory.workspace.dependencies.fingerprints import *\n"
        code += "print(code_hashes(Path('own.py')))"
        return subprocess.check_output([sys.executable, "-c", code], text=True)

    write({"own.py": "import reflectory.seeding"})
    before, first = Path("own.py").stat(), in_a_new_process()
    assert "seeding.py" in first and in_a_new_process() == first
    outlines = [*Path(".reflectory/outlines").iterdir()]
    assert outlines
    for outline in outlines:
        outline.write_bytes(outline.read_bytes()[:-5])
    assert in_a_new_process() == first
    write({"own.py": "import reflectory.storage"})
    os.utime("own.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "storage.py" in in_a_new_process()


@pytest.mark.parametrize("name", ["rows/test.csv", "rows"])
def test_an_edit_that_keeps_size_and_time_is_noticed(name, monkeypatch):
    monkeypatch.setattr(file_hashes, "SETTLING_SECONDS", -1)
    write({"rows/test.csv": "question,answer\nOne?,1\n"})
    before, known = Path("rows/test.csv").stat(), file_hashes.file_hash(name)
    assert known == dvc_hash(Path(name)) == file_hashes.file_hash(name)
    write({"rows/test.csv": "question,answer\nOne?,2\n"})
    os.utime("rows/test.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file_hashes.file_hash(name) != known == dvc_hash(Path(name))


def test_training_depends_on_no_reader_or_corpus_unless_it_searches():
    for stage in ("distill", "teach"):
        used = " ".join(code_hashes(CHECKOUT / f"stages/{stage}.py"))
        parts = ("reading/", "_corpus", "curation", "sources.py", "/sft", "training/trainer")
        assert [part for part in parts if part in used.replace("resources", "")] == [parts[-1]]
    searching = overridden(smoke_params(), {f"{SOURCE}.environment": {"name": "search"}})
    assert optional_code(searching)["graders/train"] == [SEARCH]
    assert optional_code(searching)["graders/test"] == []
    assert any("reading/" in name for name in code_hashes(SEARCH))


def test_of_the_stages_that_run_a_model_only_imported_traces_depend_on_a_reader():
    for stage in ("prepare", "trace", "mine", "probe", "evaluate"):
        used = code_hashes(CHECKOUT / f"stages/{stage}.py")
        assert [name for name in used if "reading/" in name or "curation" in name] == []
    code = optional_code(overridden(smoke_params(), {"traces.stored": {"file": "stored.jsonl"}}))
    assert code["traces/attempts"] == []
    assert any("reading/" in name for name in code_hashes(*code["traces/stored"]))


@pytest.mark.parametrize(
    "code",
    [
        "from reflectory.api import Method, Opd as Parent",
        "from reflectory.api import *\nParent = Opd",
        "from reflectory import api\nParent = api.Opd",
        "import reflectory.api\nParent = reflectory.api.Opd",
    ],
)
def test_a_users_method_depends_on_the_built_in_code_that_it_uses_and_no_other(code):
    write({"own.py": code})
    used = code_hashes(Path("own.py")).keys() - {"own.py"}
    assert used == code_hashes(PACKAGE / "methods/distillation/opd.py").keys() | {
        "reflectory/methods/distillation/__init__.py"
    }
    assert not [name for name in used if "reading/" in name or "report" in name]


def test_a_name_that_is_computed_may_be_any_in_the_api():
    write({"own.py": "from reflectory import api\nParent = getattr(api, 'O' + 'pd')\napi.View"})
    assert "reflectory/methods/distillation/opd.py" in code_hashes(Path("own.py"))


@pytest.mark.parametrize("world", [{"name": "calculator"}, {"name": "search"}])
def test_the_docstrings_of_built_in_tools_count(world):
    write({"passages.txt": "Some text."})
    options = {"corpus": "passages.txt"} if world["name"] == "search" else {}
    tool = Tool(**world, options=options).function(seconds=1)
    assert PACKAGE.parent / f"{tool.__module__.replace('.', '/')}.py" in TOOLS


@pytest.mark.parametrize(
    ("key", "value", "counts"),
    [
        ("students.direct.compute", {"activation_checkpointing": True, "processes": 2}, False),
        ("students.direct.training.micro_batch_tokens", 64, False),
        ("students.direct.training.batch_rows", 2, False),
        ("models.tiny.warm_start.micro_batch_tokens", 64, False),
        ("traces.own.sampling", {"batch_rows": 2}, False),
        ("traces.own.model", JUDGE | {"concurrency": 1, "retries": 20}, False),
        ("traces.own.model", JUDGE | {"name": "other"}, True),
        ("traces.own.model", JUDGE | {"extra": {"retries": 1}}, True),
        ("students.direct.method.compute", "twice", True),
        ("students.direct.method.batch_rows", 2, True),
        ("students.direct.training.steps", 99, True),
        ("students.direct.adapter", {}, True),
    ],
)
def test_only_settings_that_can_change_a_result_count(key, value, counts):
    params = overridden(smoke_params(), {"traces.own": {"model": JUDGE}})
    entry = ".".join(key.split(".")[:2])
    edited = overridden(params, {key: value})
    assert (essential(edited, entry) != essential(params, entry)) == counts


@pytest.mark.parametrize("block", ["evaluation", "probe"])
def test_the_batches_of_tests_and_probes_do_not_count(block):
    assert essential({block: {"batch_rows": 2}}, block) == essential({}, block)
    assert essential({block: {"max_new_tokens": 2}}, block) != essential({}, block)
    assert essential({"probe": False}, "probe") is False


def test_of_a_back_end_only_its_name_scorers_and_arguments_count():
    def counted(backend):
        return essential({"backend": backend}, "backend")

    assert essential({}, "backend") is None
    assert [counted(local) for local in (None, "local", {"name": "local"})] == [None] * 3
    placed = {"name": "vllm", "urls": [JUDGE["url"]], "gpus": 2, "scorers": [], "arguments": []}
    assert counted("vllm") == counted(placed) == {"name": "vllm"}
    for more in ({"scorers": ["weak"]}, {"arguments": ["--quantization", "fp8"]}):
        assert counted(placed | more) == {"name": "vllm", **more}


def test_a_judges_pace_is_not_in_the_problems_but_reaches_grading(monkeypatch):
    assert OF_ENDPOINTS == Endpoint.DELIVERY
    stored = parse(AnyGrader, {"endpoint": JUDGE}).stored
    monkeypatch.setitem(IN_USE, stored, None)
    gentle = {"endpoint": JUDGE | {"concurrency": 1}}
    use_recipes_judges(overridden(smoke_params(), {f"{SOURCE}.grader": gentle}))
    assert IN_USE[stored].endpoint.concurrency == 1
