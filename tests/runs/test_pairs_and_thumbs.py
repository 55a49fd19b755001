"""Pairs and thumbs as the `problems` of `train`."""

import json
from pathlib import Path

import pytest
from datasets import Dataset

from reflectory import ReflectoryError, trace, train
from reflectory.api import Dpo, Kto

BRIEF = {"steps": 2, "prompts_per_step": 4, "learning_rate": 1e-3}
PAIRS = [
    {"prompt": "Name a tall animal.", "chosen": "A giraffe.", "rejected": "A mouse."},
    {"prompt": "Which colour is snow?", "chosen": "White.", "rejected": "It is green."},
]
THUMBS = [
    {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
    for row in PAIRS
    for side in ("chosen", "rejected")
]


def saved(rows):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "rows.jsonl"


def as_messages(row):
    roles = {"prompt": "user", **dict.fromkeys(["chosen", "rejected", "completion"], "assistant")}
    return {k: [{"role": roles[k], "content": v}] if k in roles else v for k, v in row.items()}


def weights(trained):
    return Path(trained, "model.safetensors").read_bytes()


@pytest.mark.parametrize("kind", [Dpo, Kto])
def test_pairs_and_thumbs_train_the_same_model_in_every_form(kind, start):
    def run(name, problems, **keys):
        return train(start, problems, method=kind(**keys), output_dir=name, **BRIEF)

    expected = run("list", PAIRS)
    assert expected.history[-1]["preference/margin"] > 0.01
    assert weights(run("file", saved(THUMBS))) == weights(expected)
    assert weights(run("chats", Dataset.from_list([*map(as_messages, PAIRS)]))) == weights(expected)
    traces = trace({"file": saved(PAIRS)}, ["Unrelated?"], output_dir="traces")
    assert weights(run("traced", ["Unrelated?"], traces=traces)) == weights(expected)


def test_a_changed_rejected_reply_is_another_run(start):
    train(start, PAIRS, method="dpo", output_dir="out", **BRIEF)
    with pytest.raises(ReflectoryError, match="problems"):
        train(
            start, [p | {"rejected": "No."} for p in PAIRS], method="dpo", output_dir="out", **BRIEF
        )


@pytest.mark.parametrize("method", ["kto", "sft"])
def test_a_row_on_a_validation_problem_is_left_out(method, start, capsys):
    checked = [{"prompt": PAIRS[1]["prompt"], "answer": "white"}]
    brief = BRIEF | {"max_new_tokens": 2, "method": method}
    guarded = train(start, PAIRS, validation_problems=checked, output_dir="a", **brief)
    assert "1 as in_validation_set" in capsys.readouterr().err
    assert weights(guarded) == weights(train(start, PAIRS[:1], output_dir="b", **brief))


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "One?", "answer": "1"}],
        [{"prompt": "One?", "completion": "It is one.", "score": stars} for stars in (0, 1, 5)],
    ],
)
def test_rows_with_no_feedback_are_refused(rows, start):
    with pytest.raises(ReflectoryError, match="kto finds nothing to learn from in `problems`"):
        train(start, rows, method="kto", output_dir="out", **BRIEF)
