"""Data sets by name, from a stand-in for the Hub."""

import hashlib
import json

import pytest
from huggingface_hub import constants
from stand_in import serving

from reflectory.errors import ReflectoryError
from reflectory.tasks.sources import Source

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
PATTERNS = [{"split": split, "path": f"hard/{split}-*"} for split in ("train", "test")]
CARDS = {
    "plain": {},
    "cased": {},
    "starred": {"configs": [{"config_name": "default", "data_files": "*.jsonl"}]},
    "carded": {
        "configs": [{"config_name": "hard", "data_files": PATTERNS}, {"config_name": "easy"}]
    },
}
FILES = {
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
        return 200, {"id": name, "sha": commit, "siblings": siblings, "cardData": CARDS[name]}, {}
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
    ("name", "more", "cause"),
    [
        ("gone", {}, "none of that name"),
        ("plain", {"revision": "v9"}, "no revision 'v9'"),
        ("plain", {"split": "dev"}, "none of its data files is of the split 'dev'"),
        ("carded", {}, "set `subset`.*easy, hard"),
        ("carded", {"subset": "hard", "split": "tests"}, "Did you mean 'test'"),
    ],
)
def test_what_is_not_there_is_named(name, more, cause, load):
    with pytest.raises(ReflectoryError, match=cause):
        load(name, **more)
