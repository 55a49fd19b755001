"""A real MLflow database, interrupted, damaged, locked and repaired."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

from reflectory.errors import ReflectoryError
from reflectory.workspace.tracking import store
from reflectory.workspace.tracking.store import is_database, make_ready, sqlite_file, tracking_uri

# Runs its first argument, and is killed just after the statement that holds its second.
KILLED = """
import os, pathlib, sys, mlflow, sqlalchemy
from reflectory.workspace.tracking.store import make_ready

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def die(connection, cursor, statement, *_):
    if sys.argv[2] in statement:
        os.kill(os.getpid(), 9)

exec(sys.argv[1])
"""


def kill_during(code, statement, folder):
    done = subprocess.run([sys.executable, "-c", KILLED, code, statement], cwd=folder)
    assert done.returncode == -signal.SIGKILL


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def kept_aside(path):
    return [kept.read_bytes() for kept in path.parent.glob("*.old")]


@pytest.fixture(scope="module")
def users_store(tmp_path_factory):
    make_ready(path := tmp_path_factory.mktemp("store") / "mlflow.db")
    client = MlflowClient(uri := f"sqlite:///{path}", uri)
    run = client.create_run(client.create_experiment("mine"), tags={"note": "keep me"})
    client.log_metric(run.info.run_id, "by_hand", 0.5)
    client.create_registered_model("best")
    client.create_model_version("best", "file:///weights")
    client.set_registered_model_alias("best", "champion", 1)
    return path


@pytest.fixture
def used(users_store, tmp_path):
    return Path(shutil.copy(users_store, tmp_path))


def assert_has_the_users_work(path):
    client = MlflowClient(uri := f"sqlite:///{path}", uri)
    [run] = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert (run.data.tags["note"], run.data.metrics) == ("keep me", {"by_hand": 0.5})
    assert client.get_model_version_by_alias("best", "champion").source == "file:///weights"


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["CREATE TABLE scorers", "UPDATE alembic_version"])
def test_a_killed_first_start_leaves_no_store_and_two_may_follow_at_once(statement, tmp_path):
    kill_during("make_ready(pathlib.Path('mlflow.db').resolve())", statement, tmp_path)
    assert not (path := tmp_path / "mlflow.db").exists()
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(make_ready, [path, path])) == [False, False]
    assert MlflowClient(f"sqlite:///{path}").create_experiment("works")
    assert sorted(file.name for file in tmp_path.glob("*[!k]")) == ["mlflow.db"]


def test_a_store_that_mlflow_left_half_built_is_replaced_by_the_next_stage(tmp_path):
    kill_during("mlflow.MlflowClient('sqlite:///mlflow.db')", "CREATE TABLE scorers", tmp_path)
    path = tmp_path / "mlflow.db"
    with pytest.raises(Exception, match="scorers already exists"):
        MlflowClient(f"sqlite:///{shutil.copy(path, tmp_path / 'same.db')}")
    make_ready(path)
    assert MlflowClient(f"sqlite:///{path}").create_experiment("works")
    assert len(kept_aside(path)) == 1


def with_an_interrupted_upgrade(path):
    scripts = store.ScriptDirectory(store.MIGRATIONS).walk_revisions()
    [step] = (script for script in scripts if script.path.endswith("_add_scorer_table.py"))
    execute(path, f"UPDATE alembic_version SET version_num = '{step.down_revision}'")


def cut_short(path):
    execute(path, "CREATE TABLE padding AS SELECT zeroblob(900000)")
    path.write_bytes(path.read_bytes()[:-20_000])


@pytest.mark.parametrize(
    "damage",
    [
        with_an_interrupted_upgrade,
        cut_short,
        pytest.param(lambda path: execute(path, "DROP TABLE params"), marks=pytest.mark.slow),
        pytest.param(lambda p: execute(p, "DELETE FROM alembic_version"), marks=pytest.mark.slow),
    ],
)
def test_a_repair_keeps_what_the_user_put_in_the_store(damage, used):
    damage(used)
    before = used.read_bytes()
    with pytest.raises(ReflectoryError, match="`reflectory sync` repairs it"):
        make_ready(used)
    assert used.read_bytes() == before
    assert make_ready(used, repair=True) and not make_ready(used, repair=True)
    assert_has_the_users_work(used)
    assert kept_aside(used) == [before]


@pytest.mark.slow
def test_a_file_that_is_no_database_is_kept_beside_a_new_store(tmp_path):
    (path := tmp_path / "mlflow.db").write_bytes(b"not a database" * 99)
    assert make_ready(path, repair=True)
    assert MlflowClient(f"sqlite:///{path}").create_experiment("works")
    assert kept_aside(path) == [b"not a database" * 99]


def test_a_newer_store_is_left_alone(used):
    execute(used, "UPDATE alembic_version SET version_num = 'of_next_year'; DROP TABLE scorers")
    before = used.read_bytes()
    with pytest.raises(ReflectoryError, match="newer MLflow"):
        make_ready(used, repair=True)
    assert used.read_bytes() == before and not kept_aside(used)


@pytest.mark.parametrize("lock", ["BEGIN EXCLUSIVE", "DROP TABLE params; BEGIN IMMEDIATE"])
def test_a_store_that_another_program_is_writing_is_left_alone(lock, used, monkeypatch):
    monkeypatch.setattr(store, "SECONDS_TO_WAIT_FOR_A_LOCK", 0.01)
    with closing(sqlite3.connect(used)) as other:
        other.executescript(lock)
        with pytest.raises(ReflectoryError, match="locked"):
            make_ready(used, repair=True)
    assert not kept_aside(used)


@pytest.mark.parametrize("name", ["plain", "50%25 done? #1", "größe @home"])
def test_the_store_is_in_the_workspace_whatever_its_name(name, tmp_path, monkeypatch):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    assert sqlite_file(tracking_uri()) == tmp_path / name / ".reflectory/mlflow.db"


def test_every_kind_of_database_is_told_from_a_server():
    databases = ["sqlite:///a", "sqlite+pysqlite:///a", "postgresql://a/b", "mysql+pymysql://a/b"]
    assert all(map(is_database, databases))
    assert not any(map(is_database, ["http://a", "HTTPS://a", "databricks", "azureml://a"]))
