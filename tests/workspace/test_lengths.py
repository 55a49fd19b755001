import json
from contextlib import nullcontext

import pytest
import tiny

from reflectory.engine.chat.context_length import UNLIMITED, demonstrations_that_fit
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.pretrained import save_model
from reflectory.errors import ReflectoryError
from reflectory.tables import read_table
from reflectory.tasks.data.curation import Dropped, curate
from reflectory.tasks.data.splits import DROPPED, read_benchmarks, read_split
from reflectory.tasks.problems import Problem
from reflectory.workspace.config.checks import require_readable_data
from reflectory.workspace.config.lengths import Lengths
from reflectory.workspace.config.limits import length_limits
from reflectory.workspace.config.starting_models import StartingModel
from reflectory.workspace.config.validation import validated_recipe

CONTEXT = 128
NEW = {"config": {"model_type": "llama", **tiny.SHAPE, "max_position_embeddings": CONTEXT}}


def row(digits, solution="It is 1."):
    """Each digit is a token."""
    return {"question": "7" * digits, "answer": "1", "solution": solution}


def arm(method, tokens=16, **more):
    training = {"steps": 1, "max_new_tokens": tokens}
    return {"start": "small", "method": method, "training": training, **more}


@pytest.fixture
def curated(tmp_path):
    def run(train, test=None, data=None, **params):
        sources = {}
        for name, rows in {"train": train, "test": test or [row(1)]}.items():
            (file := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
            sources[name] = {"a": {"file": str(file)}}
        empty = {key: {} for key in ("chat", "teachers", "traces", "mined", "students", "probe")}
        usual = {"seeds": [0], "models": {"small": NEW}, "evaluation": {"max_new_tokens": 16}}
        recipe = validated_recipe(empty | usual | params | {"data": sources | (data or {})})
        curate(recipe.data, tmp_path, Lengths(json.loads(json.dumps(length_limits(recipe)))))
        return read_table(tmp_path / DROPPED, Dropped)

    return run


def lengths(dropped):
    assert all(row.reason == "too_long" for row in dropped)
    return sorted(len(row.question) for row in dropped)


@pytest.mark.parametrize("origin", ["config", "folder"])
def test_exactly_the_rows_that_leave_no_room_for_the_reply_are_dropped(curated, origin, tmp_path):
    model = NEW
    if origin == "folder":
        save_model(tiny.model(max_position_embeddings=CONTEXT), tmp_path / "model")
        model = {"folder": str(tmp_path / "model")}
    # The template adds three tokens.
    dropped = curated(
        [row(5), row(93), row(94)],
        [row(109), row(110)],
        models={"small": model},
        students={"a": arm("grpo", 32), "b": arm("grpo", 8)},
    )
    assert {(d.place.rpartition("/")[2], d.other) for d in dropped} == {
        (place, f"its prompt takes {n} tokens and the reply (max_new_tokens) {reply}, but the "
         "context of small is 128")
        for place, n, reply in [("train.jsonl, line 3", 97, 32), ("test.jsonl, line 2", 113, 16)]
    }  # fmt: skip
    assert (len(read_split(tmp_path, "train")), len(read_benchmarks(tmp_path)["a"])) == (2, 1)


def test_the_system_prompt_wordings_teachers_and_traces_all_count(curated):
    train, grpo = [row(n) for n in (5, 60, 100)], {"a": arm("grpo")}
    assert lengths(curated(train, students=grpo)) == []
    assert lengths(curated(train, students=grpo, chat={"system": "3" * 20})) == [100]
    worded = {"name": "step_opsd", "prompt": "{question} {success} " + "3" * 20}
    assert lengths(curated(train, students={"a": arm(worded)})) == [100]
    models = {"small": NEW, "short": {"config": NEW["config"] | {"max_position_embeddings": 64}}}
    assert lengths(curated(train, students=grpo, models=models)) == []
    taught = {"a": arm({"name": "opd", "teacher": "short"})}
    assert lengths(curated(train, students=taught, models=models)) == [60, 100]
    traces = {"t": {"model": "small", "sampling": {"max_new_tokens": 90}}}
    assert lengths(curated(train, traces=traces)) == [60, 100]


def test_a_solution_counts_only_where_it_is_imitated(curated):
    train = [row(5), row(6, "3" * 200), row(100)]
    assert lengths(curated(train, students={"a": arm("grpo")})) == []
    assert lengths(curated(train, students={"a": arm("sft", 100)})) == [6]
    assert lengths(curated(train, models={"small": NEW | {"warm_start": {"steps": 1}}})) == [6]


def test_validation_has_its_own_reply_length(curated, tmp_path):
    train, data = [row(n) for n in range(60, 80)], {"validation_problems": 10}
    students = {"a": arm("grpo", validation={"max_new_tokens": 55})}
    assert min(lengths(curated(train, data=data, students=students))) > 70
    assert max(len(p.question) for p in read_split(tmp_path, "validation")) <= 70
    assert len(read_split(tmp_path, "train")) == 10


def test_rows_fit_under_the_tokenizer_that_is_learnt_without_the_dropped_ones(curated, tmp_path):
    # The second is short only for a tokenizer that has learnt its word from the first.
    word = "qzjxkvbw"
    rows = [{"question": q} for q in (word * 500 + "7" * 200, f"{word * 17} {'3' * 100}", "Why?")]
    models = {"small": NEW | {"vocabulary": 272}}
    curated(rows, models=models, students={"a": arm("grpo", 8)})
    train = read_split(tmp_path, "train")
    chat = Chat(StartingModel(**models["small"]).tokenizer(train), ChatSettings())
    assert all(len(chat.prompt(p.question, UNLIMITED)) + 8 <= CONTEXT for p in train)


def test_a_test_row_or_an_arm_that_drops_no_training_row_leaves_that_file_alone(curated, tmp_path):
    train, test, files = [row(5), row(200)], [row(1), row(100)], set()
    for students, reply in [({}, 8), ({"b": arm("sft"), "c": arm("rloo", 40)}, 64)]:
        students["a"], evaluation = arm("grpo"), {"max_new_tokens": reply}
        curated(train, test, students=students, evaluation=evaluation)
        files.add((tmp_path / "train.parquet").read_bytes())
    assert len(files) == 1


def test_a_split_that_is_left_empty_is_refused_with_the_cause(curated):
    with pytest.raises(ReflectoryError, match=r"test.jsonl, line 1: its prompt takes 303 tokens"):
        curated([row(5)], [row(300)])


def test_demonstrations_that_are_made_after_curation_are_measured_too():
    solved = [Problem("7", solution="3" * digits) for digits in (10, 123, 124)]
    assert demonstrations_that_fit(solved, tiny.model().chat, CONTEXT) == solved[:2]


def test_earlier_turns_count(curated):
    train = [row(5), row(6) | {"history": [["8" * 60, "9" * 60]]}]
    assert lengths(curated(train, students={"a": arm("grpo")})) == [6]


def labelled(first):
    """The longer label takes five tokens, and one more to stop."""
    return [{"text": "7" * (first + n), "label": ["§§.", "x"][n % 2]} for n in range(4)]


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"students": {"a": arm("grpo", 5), "b": arm("grpo", 40)}}, "an arm's training .* is 5"),
        ({"evaluation": {"max_new_tokens": 5}}, "evaluation.max_new_tokens is 5"),
        ({"students": {"a": arm("grpo", 6), "b": arm("sft", 1)}}, None),
    ],
)
def test_a_label_that_no_reply_has_room_for_is_refused(curated, params, cause):
    with (
        pytest.raises(ReflectoryError, match=f"{cause}.* needs 6 tokens")
        if cause
        else nullcontext()
    ):
        assert curated(labelled(1), labelled(10), **params) == []


def test_check_finds_labels_that_do_not_fit_or_are_not_named(tmp_path, capsys):
    save_model(tiny.model(), tmp_path / "model")
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, labelled(1))))

    def check(tokens, system):
        models, data = (
            {"small": {"folder": str(tmp_path / "model")}},
            {"test": {"a": {"file": str(file)}}},
        )
        params = {"chat": {"system": system}, "evaluation": {"max_new_tokens": tokens}}
        require_readable_data(
            validated_recipe({"seeds": [0], "models": models, "data": data} | params)
        )
        return capsys.readouterr().err

    assert "does not name 1 of its 2 labels, such as '§§.'" in check(6, "Say X or y.")
    assert "does not name" not in check(6, "Say X or §§")
    with pytest.raises(ReflectoryError, match=r"data.test.a: .* raise it to 6 or more"):
        check(5, "Say X or §§")
