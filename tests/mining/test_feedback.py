"""Files of pairs and of thumbs, imported as traces and read by `dpo` and `kto`."""

import csv
import json

import catalogue
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from workspaces import small_params

from reflectory import load_problems
from reflectory.errors import ReflectoryError
from reflectory.methods.baselines.sft import Sft
from reflectory.methods.repair.dpo import Dpo
from reflectory.methods.repair.kto import Kto
from reflectory.mining.importing import ImportedTraces
from reflectory.mining.pairs import Feedback, Pairs, paired, read_pairs
from reflectory.mining.traces import read_attempts, write_traces
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.reading.feedback import replies_in
from reflectory.workspace.config.validation import validated_recipe

ASKED, GOOD, BAD = "Name a tall animal.", "A giraffe.", "A mouse."
USER = {"role": "user", "content": ASKED}


def said(text):
    return {"role": "assistant", "content": text}


def imported(folder, rows, training=(), tested=(), as_table=False, **options):
    """Its counts, and the question and the two replies of all that `dpo` and `kto` would read."""
    with (folder / "rows").open("w", newline="", encoding="utf-8") as file:
        if as_table:
            cells = [[v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in rows]
            csv.writer(file).writerows([rows[0], *cells])
        else:
            file.write("\n".join(map(json.dumps, rows)))
    traces = ImportedTraces(file=str(folder / "rows"), **options)
    counts = traces.run(training, TestProblems(map(Problem, tested)), folder)
    feedback = Dpo(traces="t").feedback(tiny.Setup(None, training, tiny.InMemory(t=folder)))
    return counts, [(one.question, one.solution, one.rejected) for one in feedback]


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"Question": ASKED, "Chosen response": GOOD, "Rejected response": f"{BAD}<|im_end|>"},
        {"prompt": [USER], "chosen": [said(GOOD)], "rejected": [said(BAD)]},
        {"chosen": [USER, said(GOOD)], "rejected": [USER, said(BAD)]},
        {"prompt": ASKED, "chosen": [USER, said(GOOD)], "rejected": [USER, said(BAD)], "score": 1},
        {
            "chosen": f"\n\nHuman: {ASKED}\n\nAssistant: {GOOD}",
            "rejected": f"\n\nHuman: {ASKED}\n\nAssistant: {BAD}",
        },
        {
            "input": {"messages": [USER]},
            "preferred_output": [said(GOOD)],
            "non_preferred_output": [said(BAD)],
        },
        {"prompt": ASKED, "generations": [BAD, "A horse.", GOOD], "chosen": GOOD, "rejected": BAD},
        {"messages": [USER, said(GOOD)], "rejected_response": BAD},
        {"query": ASKED, "response": GOOD, "rejected_response": BAD},
    ],
)
def test_layouts_of_a_pair(row, as_table, tmp_path):
    assert imported(tmp_path, [row], as_table=as_table)[1] == [(ASKED, GOOD, BAD)]


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize("as_messages", [False, True])
@pytest.mark.parametrize(
    "labels", [(True, False), (1, 0), (1, -1), ("Yes", "no"), ("thumbs_up", "Down"), ("👍", "👎")]
)
def test_layouts_of_a_thumb(labels, as_messages, as_table, tmp_path):
    rows = [
        {"prompt": [USER], "completion": [said(text)], "label": label}
        if as_messages
        else {"prompt": ASKED, "completion": text, "label": label}
        for text, label in zip((GOOD, BAD), labels, strict=True)
    ]
    expected = [(ASKED, GOOD, None), (ASKED, None, BAD)]
    assert imported(tmp_path, rows, as_table=as_table)[1] == expected


@pytest.mark.parametrize("key", ["label", "feedback"])
@pytest.mark.parametrize("reply_key", ["response", "messages"])
def test_a_thumb_is_never_taken_for_the_answer(reply_key, key, tmp_path):
    """Not even where the same file gives the training problems."""
    rows = [
        {"prompt": ASKED, "response": text, key: label}
        if reply_key == "response"
        else {"messages": [USER, said(text)], key: label}
        for text, label in ((GOOD, "up"), (BAD, "down"))
    ]
    expected = [(ASKED, GOOD, None), (ASKED, None, BAD)]
    assert imported(tmp_path, rows, load_problems(rows))[1] == expected


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize("label", [True, None])
@pytest.mark.parametrize(
    "reply", [{"text": "Al"}, {"from": "Al", "text": "Hi"}, ["Al", "Bo"], [{"name": "Al"}]]
)
def test_a_reply_in_json_is_one_attempt(reply, label, as_table, tmp_path):
    row = {"prompt": ASKED, "response": json.dumps(reply)} | ({"label": label} if label else {})
    imported(tmp_path, [row], as_table=as_table)
    assert [(a.response, a.correct) for a in read_attempts(tmp_path)] == [(row["response"], label)]


def test_a_thumb_counts_before_a_reward(tmp_path):
    row = {"prompt": ASKED, "completion": BAD, "label": False, "reward": 1}
    assert imported(tmp_path, [row])[1] == [(ASKED, None, BAD)]


def test_a_cell_with_a_list_of_attempts_still_holds_several(tmp_path):
    row = {"prompt": ASKED, "response": [GOOD, BAD], "score": [True, False]}
    assert imported(tmp_path, [row], as_table=True)[1] == [(ASKED, GOOD, None), (ASKED, None, BAD)]


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize("key", ["score", "correctness"])
def test_the_lowest_ratings_of_a_scale_are_no_thumbs(key, as_table, tmp_path):
    rated = {GOOD: 4, BAD: 1, "An ant.": 0}
    rows = [{"prompt": ASKED, "response": text, key: stars} for text, stars in rated.items()]
    assert imported(tmp_path, rows, as_table=as_table)[1] == []
    with pytest.raises(ReflectoryError, match=f"'{key}' holds ratings such as 4"):
        imported(tmp_path, rows, columns={"correct": key})
    labelled = [row | {"label": row["response"] == GOOD} for row in rows]
    expected = [(ASKED, GOOD, None), (ASKED, None, BAD), (ASKED, None, "An ant.")]
    assert imported(tmp_path, labelled, as_table=as_table)[1] == expected


@given(
    st.lists(st.sampled_from(["yes", "0", "A.", '[{"text": "a"}]', "é"]), min_size=2, unique=True)
)
def test_any_two_texts_make_a_pair(texts):
    row = {"prompt": ASKED, "chosen": texts[0], "rejected": texts[1]}
    assert replies_in(row) == tuple(texts[:2])


@pytest.mark.parametrize(("answers", "wrong"), [(["0", "1", "7"], "9"), (["yes", "no"], "maybe")])
def test_a_label_that_is_the_answer_is_still_graded_against(answers, wrong, tmp_path):
    rows = [
        {"prompt": f"Case {answer}?", "completion": text, "label": answer}
        for answer in answers
        for text in (answer, f"{answer}.", wrong)
    ]
    imported(tmp_path, rows)
    assert [a.correct for a in read_attempts(tmp_path)] == [True, True, False] * len(answers)


def test_a_files_pairs_stay_as_they_are_whatever_the_grader_says(tmp_path):
    """The middle reply loses once and wins once, and the grader would pass all three."""
    best, fair, poor = "It is 12.", "3 * 4 = 12", "12"
    rows = [
        {"prompt": "3 times 4?", "chosen": chosen, "rejected": rejected}
        for chosen, rejected in ((best, fair), (fair, poor))
    ]
    expected = [("3 times 4?", best, fair), ("3 times 4?", fair, poor)]
    assert imported(tmp_path, rows, [Problem("3 times 4?", "12")])[1] == expected
    Pairs(kind="pairs", traces="t").run(tiny.InMemory(t=tmp_path), tmp_path / "mined")
    mined = read_pairs(tmp_path / "mined")
    assert [(pair.question, pair.solution, pair.rejected) for pair in mined] == expected


def test_rows_that_cannot_be_used_are_dropped_with_their_reason(tmp_path):
    tested = "What is the capital of Australia?"
    rows = [
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"prompt": tested, "chosen": "Canberra.", "rejected": "Sydney."},
        {"prompt": f"Be brief. {tested}", "chosen": "Canberra.", "rejected": "Perth."},
        {"prompt": "Same?", "chosen": GOOD, "rejected": GOOD},
        {"prompt": "Half?", "chosen": GOOD, "rejected": ""},
        {"chosen": [USER, said(GOOD)], "rejected": [USER | {"content": "Other?"}, said(BAD)]},
    ]
    counts, feedback = imported(tmp_path, rows, tested=[tested])
    assert feedback == [(ASKED, GOOD, BAD)]
    reasons = "in_test_set", "near_test_problem", "same_replies", "no_reply", "different_prompts"
    assert [counts[f"dropped/{reason}"] for reason in reasons] == [1] * 5
    with pytest.raises(ReflectoryError, match=r"dropped as same_replies: .*line 1"):
        imported(tmp_path, rows[3:4])


@pytest.mark.parametrize("method", [Dpo(traces="t"), Sft(demonstrations="t")])
def test_a_row_that_matches_a_weighted_source_is_drawn_no_more_often(method, tmp_path):
    questions = [ASKED, "Why?", "Who?", "When?"]
    training = [Problem(ASKED, source="zoo", weight=9)]
    imported(
        tmp_path, [{"prompt": q, "chosen": GOOD, "rejected": BAD} for q in questions], training
    )
    objective = method.objective(tiny.Setup(tiny.model(), training, tiny.InMemory(t=tmp_path)))
    drawn = objective.prompt_sampler.choose(tiny.step_for(tiny.model(), prompts_per_step=4), 0)
    assert sorted(problem.question for problem in drawn) == sorted(questions)


def test_a_grader_that_only_scores_disputes_no_thumb_and_no_reply_is_its_own_reference(tmp_path):
    rows = [{"prompt": ASKED, "completion": t, "label": t == GOOD} for t in (GOOD, BAD)]
    training = load_problems([{"prompt": ASKED, "answer": BAD}], grader="token_f1")
    assert imported(tmp_path, rows, training)[1] == [(ASKED, GOOD, None), (ASKED, None, BAD)]
    imported(tmp_path, [{"prompt": ASKED, "completion": GOOD}], grader="token_f1")
    assert read_attempts(tmp_path)[0].correct is None


@pytest.mark.parametrize(
    ("measure", "scores", "expected"),
    [
        ("win_rate", [0.4, 0.1, 0.6, 0.9], [(3, 1), (2, 0)]),
        ("score", [-3, -1, -2], [(1, 0)]),
        ("score", [2, 5], [(1, 0)]),
        ("score", [0.1, 0.1, 0.1], []),
        ("accuracy", [0.9, 0.1], []),
        ("accuracy", [0.9, 1, 0.1], [(1, 0), (1, 2)]),
    ],
)
def test_scores_of_any_range_make_pairs_by_their_order(measure, scores, expected, tmp_path):
    problem = Problem(ASKED, "")
    attempts = [
        Attempt(problem.id, ASKED, "", str(n), score >= 1, False, 1, score, measure=measure)
        for n, score in enumerate(scores)
    ]
    write_traces(tmp_path, [problem] * len(attempts), attempts, {})
    feedback = Dpo(traces="t").feedback(tiny.Setup(None, [], tiny.InMemory(t=tmp_path)))
    assert [(int(pair.solution), int(pair.rejected)) for pair in paired(feedback)] == expected


def conversation(topic):
    opening = {"role": "user", "content": f"Tell me about {topic}."}
    system = {"role": "system", "content": "You are a pirate."}
    return [system, opening, said("Aye."), {"role": "user", "content": "Go on."}]


@pytest.mark.parametrize("has_prompt", [True, False])
@pytest.mark.parametrize("method", [Dpo(traces="t"), Dpo(pairs="mined"), Kto(traces="t")])
def test_only_the_last_reply_is_learnt_after_its_whole_conversation(method, has_prompt, tmp_path):
    """The two end on the same words, and are different problems."""
    chats = [conversation("whales"), conversation("rum")]
    rows = [
        {"prompt": chat, "chosen": [said(GOOD)], "rejected": [said(BAD)]}
        if has_prompt
        else {"chosen": [*chat, said(GOOD)], "rejected": [*chat, said(BAD)]}
        for chat in chats
    ]
    imported(tmp_path, rows)
    resources = tiny.InMemory(t=tmp_path, mined=tmp_path / "mined")
    Pairs(kind="pairs", traces="t").run(resources, tmp_path / "mined")
    step, made, _ = catalogue.first_step(method, [], resources, tiny.model(), prompts_per_step=4)
    encode = step.policy.chat
    assert {(t.tokens[: t.prompt_length], t.reply) for t in made} == {
        (encode.encode_messages(chat, 999).ids, tuple(encode.reply(text)))
        for chat in chats
        for text in (GOOD, BAD)
    }


def test_a_test_problem_in_an_earlier_turn_drops_the_pair(tmp_path):
    topics = "the deepest trench in the Pacific Ocean", "rum"
    rows = [{"prompt": conversation(t), "chosen": GOOD, "rejected": BAD} for t in topics]
    counts, feedback = imported(tmp_path, rows, tested=[f"Tell me about {topics[0]}."])
    assert counts["dropped/near_test_problem"] == len(feedback) == 1


def test_a_label_that_is_no_thumb_spoils_only_its_own_row(tmp_path):
    labelled = {GOOD: "up", BAD: "down", "An ant.": "down", "A cow.": "unsure", "A pig.": None}
    rows = [{"prompt": ASKED, "completion": text, "label": mark} for text, mark in labelled.items()]
    counts, feedback = imported(tmp_path, rows)
    assert counts["dropped/no_label"] == 2
    assert feedback == [(ASKED, GOOD, None), (ASKED, None, BAD), (ASKED, None, "An ant.")]


def test_dpo_pairs_thumbs_on_one_prompt_and_never_a_reply_with_itself():
    thumbs = [Feedback(ASKED, solution=GOOD), Feedback("Why?", rejected="So.")]
    thumbs += [Feedback(ASKED, rejected=text) for text in (BAD, GOOD, BAD, "An ant.")]
    assert [(p.solution, p.rejected) for p in paired(thumbs)] == [(GOOD, BAD), (GOOD, "An ant.")]
    with pytest.raises(ReflectoryError, match=r"has no pair for this arm's problems.*`kto`"):
        tiny.objective_of(Dpo(), tiny.model(), thumbs[:2])


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_a_recipe_must_say_what_the_method_learns_from(name):
    params = small_params() | {"traces": {"votes": {"file": "votes.jsonl"}}}
    params["students"]["one"]["method"] = name
    with pytest.raises(ReflectoryError, match=r"students\.one\.method\.traces: .*votes"):
        validated_recipe(params)
