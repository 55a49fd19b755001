"""Data sets by name, from a stand-in for the Hub."""

import hashlib
import json
import shutil

import pytest
from huggingface_hub import constants
from stand_in import serving
from workspaces import Workspace, smoke_params

from reflectory.errors import ReflectoryError
from reflectory.stages.inputs import _write_files
from reflectory.tasks.data.sources import Source
from reflectory.workspace.config.params import read_params
from reflectory.workspace.dependencies.stage_inputs import Inputs
from reflectory.workspace.scheduling.sweeps import overridden

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
PATTERNS = [{"split": split, "path": f"hard/{split}-*"} for split in ("train", "test")]
CARDS = {
    "starred": {"configs": [{"config_name": "default", "data_files": "*.jsonl"}]},
    "carded": {
        "configs": [{"config_name": "hard", "data_files": PATTERNS}, {"config_name": "easy"}]
    },
}
SHARD = "-00000-of-00001.parquet"
FILES = {
    "sharded": [
        f"data/{name}{SHARD}" for name in ("test", "test_hard", "eval", "train", "train_extra")
    ],
    "cluttered": ["train.jsonl", ".ipynb_checkpoints/train-checkpoint.jsonl", "config.json"],
    "unsplit": ["x.parquet", "config.json", "notes.json"],
    "nested": ["train/a/0.jsonl", "train/b/0.jsonl", "test/0.jsonl"],
    "compressed": ["train.jsonl.zst"],
    "saved": ["dataset_dict.json", "train/data-00000-of-00001.arrow", "train/state.json"],
    "foldered": ["nq/train.jsonl", "nq/dev.jsonl", "test_set/train.jsonl", "docs/corpus.jsonl"],
    "scripted": ["README.md", "scripted.py"],
    "cased": ["Train.jsonl", "Eval.jsonl"],
    "starred": ["rows.jsonl", "test/rows.jsonl"],
    "plain": ["README.md", "plain.py", "train.jsonl", "test.jsonl"],
    "carded": ["hard/train-0.jsonl", "hard/train-1.jsonl", "hard/test-0.jsonl", "easy/train.jsonl"],
}


def hub(request):
    parts = request.path.partition("?")[0].removeprefix("/api").split("/")[3:]
    name, _, revision, *file = [*parts, "", "main"] if len(parts) == 1 else parts
    commit = COMMITS.get(revision, revision)
    if name not in FILES or commit not in COMMITS.values():
        missing = "RevisionNotFound" if name in FILES else "RepoNotFound"
        return 404, {}, {"X-Error-Code": missing}
    if not file:
        siblings = [{"rfilename": path} for path in FILES[name]]
        return (
            200,
            {"id": name, "sha": commit, "siblings": siblings, "cardData": CARDS.get(name, {})},
            {},
        )
    content = json.dumps({"question": "/".join(file), "answer": commit[0]}).encode()
    return 200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}


@pytest.fixture
def load(monkeypatch, tmp_path):
    with serving(hub) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        changes = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in (changes | {"HF_HUB_CACHE": str(tmp_path)}).items():
            monkeypatch.setattr(constants, name, value)
        yield lambda name, for_test=False, **more: [
            (entry.question, entry.answer)
            for entry in Source(hub=f"lab/{name}", **more).load(0, for_test)
        ]


def test_by_name_split_subset_and_revision(load):
    assert load("plain") == [("train.jsonl", "a")]
    assert load("plain", for_test=True, revision="v1") == [("test.jsonl", "b")]
    assert load("carded", subset="hard") == [(f"hard/train-{n}.jsonl", "a") for n in (0, 1)]
    assert load("carded", subset="hard", split="test") == [("hard/test-0.jsonl", "a")]


def test_test_files_never_pass_for_training_data(load):
    assert load("cased") == [("Train.jsonl", "a")]
    assert load("starred") == [("rows.jsonl", "a")]


@pytest.mark.parametrize(
    ("name", "more", "files"),
    [
        ("sharded", {}, [f"data/train{SHARD}"]),
        ("sharded", {"split": "test"}, [f"data/test{SHARD}"]),
        ("sharded", {"split": "test_hard"}, [f"data/test_hard{SHARD}"]),
        ("cluttered", {}, ["train.jsonl"]),
        ("unsplit", {}, ["x.parquet"]),
        ("nested", {}, ["train/a/0.jsonl", "train/b/0.jsonl"]),
        ("compressed", {}, ["train.jsonl.zst"]),
        ("saved", {}, ["train/data-00000-of-00001.arrow"]),
        ("foldered", {"subset": "nq", "split": "validation"}, ["nq/dev.jsonl"]),
        ("foldered", {"subset": "nq", "split": "dev"}, ["nq/dev.jsonl"]),
        ("foldered", {"subset": "test_set"}, ["test_set/train.jsonl"]),
        ("foldered", {"subset": "docs", "split": "corpus"}, ["docs/corpus.jsonl"]),
    ],
)
def test_files_are_chosen_as_datasets_chooses_them(name, more, files, load):
    assert [question for question, _ in load(name, **more)] == files


def test_a_new_commit_makes_just_the_stages_that_read_it_stale(load, monkeypatch, tmp_path):
    def fingerprints():
        _write_files(read_params(), {})
        plans = {block: f".plans/inputs/files/{block}.json" for block in blocks}
        return {block: Inputs.declared({"deps": [p]}).fingerprint() for block, p in plans.items()}

    def made_stale(**changes):
        Workspace(tmp_path).write_params(overridden(smoke_params(), changes))
        monkeypatch.setitem(COMMITS, "main", "a" * 40)
        before = fingerprints()
        monkeypatch.setitem(COMMITS, "main", "c" * 40)
        return [block for block, now in fingerprints().items() if now != before[block]]

    monkeypatch.chdir(tmp_path)
    (tmp_path / ".dvc").mkdir()
    blocks, latest = ["data", "graders/train"], {"hub": "lab/plain"}
    assert made_stale(**{"data.train.more": latest}) == ["data"]
    assert made_stale(**{"data.train.more": latest | {"revision": "v1"}}) == []
    assert made_stale(**{"data.train.more": {"hub": "lab/gone", "revision": "d" * 40}}) == []
    (tmp_path / "flights.py").touch()
    own = {"name": "flights.py:Flights", "options": {"hub": "Oslo"}}
    assert made_stale(**{"data.train.arithmetic.environment": own}) == []
    search = {"name": "search", "options": latest}
    assert made_stale(**{"data.train.arithmetic.environment": search}) == blocks
    blocks.append("traces/stored")
    assert made_stale(**{"traces.stored": latest}) == ["traces/stored"]


def test_what_is_cached_needs_no_network(load, monkeypatch, tmp_path):
    pinned = {"subset": "hard", "revision": COMMITS["v1"]}
    expected = load("carded", **pinned), load("plain")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (load("carded", **pinned), load("plain")) == expected
    with pytest.raises(ReflectoryError, match="lab/plain"):
        load("plain", split="test")

    shutil.rmtree(tmp_path / "datasets--lab--plain/reflectory")  # as if `hf download` had cached it
    assert load("plain", revision=COMMITS["main"]) == expected[1]


@pytest.mark.parametrize(
    ("name", "more", "cause"),
    [
        ("gone", {}, "none of that name"),
        ("plain", {"revision": "v9"}, "no revision 'v9'"),
        ("plain", {"split": "dev"}, "no split 'dev'. Choose from: test, train"),
        ("scripted", {}, "refs/convert/parquet"),
        ("foldered", {"subset": "np"}, "no subset 'np'"),
        ("carded", {}, "set `subset`.*easy, hard"),
        ("carded", {"subset": "hard", "split": "tests"}, "Did you mean 'test'"),
    ],
)
def test_what_is_not_there_is_named(name, more, cause, load):
    with pytest.raises(ReflectoryError, match=cause):
        load(name, **more)
