import csv
import hashlib
import shlex
import socket
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from typer.testing import CliRunner

from reflectory.errors import ReflectoryError
from reflectory.tasks.data import banking77
from reflectory.workspace.cli.main import app
from reflectory.workspace.config.checks import check_recipe
from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.scaffold import create_workspace

ORIGINALS = {
    "train.csv": 'text,category\n"\nHello, where is my card?",card_arrival\n'
    "Am I too young?,age_limit\nIt came back – £5!,reverted_card_payment?\n",
    "test.csv": "text,category\nI forgot my code.,passcode_forgotten\n",
}


def reflectory(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def rows_in(workspace, file):
    with (Path(workspace) / "data/banking77" / file).open(encoding="utf-8", newline="") as table:
        return [*csv.DictReader(table)]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """The address is a port of this machine on which nothing listens."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(banking77, "URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


@pytest.fixture
def originals(monkeypatch, tmp_path):
    (folder := tmp_path / "clone/banking_data").mkdir(parents=True)
    for file, text in ORIGINALS.items():
        (folder / file).write_bytes(text.replace("\n", "\r\n").encode())
        monkeypatch.setitem(banking77.HASHES, file, hashlib.sha256(text.encode()).hexdigest())
    return folder


@pytest.fixture
def served(originals, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=originals)) as s:
        threading.Thread(target=s.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(banking77, "URL", f"http://127.0.0.1:{s.server_port}")
        yield originals
        s.shutdown()


def test_the_command_that_a_missing_file_names_gets_it(served, monkeypatch, tmp_path):
    create_workspace(workspace := tmp_path / "my runs", "routing")
    monkeypatch.chdir(workspace)
    with pytest.raises(ReflectoryError, match="Get it with `reflectory download") as refusal:
        check_recipe()
    monkeypatch.chdir(tmp_path)
    assert "CC BY 4.0" in reflectory(*shlex.split(str(refusal.value).split("`")[1])[1:])

    monkeypatch.chdir(workspace)
    data = load_recipe().data
    assert {(e.question, e.answer) for e in data.train["messages"].entries()} == {
        ("Hello, where is my card?", "delivery"),
        ("It came back – £5!", "refund"),
    }
    assert rows_in(workspace, "test.csv") == [
        {"question": "I forgot my code.", "answer": "pin", "intent": "passcode_forgotten"}
    ]


def test_a_workspace_can_be_made_around_the_data(served):
    reflectory("download", "banking77", "runs/routing")
    create_workspace(Path("runs/routing"), "routing")
    assert len(rows_in("runs/routing", "train.csv")) == 2


def test_offline_it_says_how_to_bring_the_files():
    with pytest.raises(ReflectoryError, match=r"train.csv could not be reached.*--from FOLDER"):
        reflectory("download", "banking77", "new")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(Path.unlink, "status 404"), (lambda path: path.write_text("<html>"), "wrong hash")],
)
def test_a_bad_download_writes_nothing(served, spoil, cause):
    spoil(served / "test.csv")
    with pytest.raises(ReflectoryError, match=cause):
        reflectory("download", "banking77", "new")
    assert not Path("new").exists()


def test_copies_may_be_in_a_clone_or_renamed_and_saved_again(originals):
    reflectory("download", "banking77", "cloned", "--from", originals.parent)
    Path("saved").mkdir()
    for number, text in enumerate(ORIGINALS.values()):
        Path(f"saved/{number}.csv").write_text(text, encoding="utf-8-sig")
    reflectory("download", "banking77", "renamed", "--from", "saved")
    assert rows_in("cloned", "train.csv") == rows_in("renamed", "train.csv") != []

    Path("saved/1.csv").write_text("text,category\n")
    with pytest.raises(ReflectoryError, match=r"not hold Banking77's test.csv. No hash fits"):
        reflectory("download", "banking77", "other", "--from", "saved")


def test_it_can_be_run_again_but_keeps_an_edited_file(originals):
    for _ in range(2):
        reflectory("download", "banking77", "new", "--from", originals)
    (mine := Path("new/data/banking77/test.csv")).write_text("mine")
    with pytest.raises(ReflectoryError, match="holds something else"):
        reflectory("download", "banking77", "new", "--from", originals)
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["banking", "new"], "Did you mean 'banking77'"),
        (["banking77"], "no params.yaml"),
        (["banking77", "new", "--from", "nowhere"], "nowhere is not a folder"),
        (["banking77", "new", "--from", "."], "no CSV file"),
    ],
)
def test_mistakes_are_named(arguments, cause):
    with pytest.raises(ReflectoryError, match=cause):
        reflectory("download", *arguments)


def test_the_real_files_have_the_pinned_hashes_and_every_intent(public_data):
    if not (folder := public_data / "intents").is_dir():
        pytest.skip(f"Banking77's two files are not in {folder}")
    reflectory("download", "banking77", "new", "--from", folder)
    train, test = rows_in("new", "train.csv"), rows_in("new", "test.csv")
    assert Counter(Counter(row["intent"] for row in test).values()) == {40: 31}
    assert {row["intent"] for row in train} == {row["intent"] for row in test}
    assert {row["answer"] for row in train[:100]} == banking77.TEAMS.keys()
