"""Each audit finds a planted effect, and none where its two conditions are the same."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scored
import seeing
import tiny
from scripted import CUT, script_judge, script_models

from reflectory import load_problems
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.trajectory import Ending
from reflectory.errors import ReflectoryError
from reflectory.evaluation.audits.base import AuditFinding, Auditing, Subject, paired
from reflectory.evaluation.audits.contrastive import Contrastive, benjamini_hochberg, chance_of
from reflectory.evaluation.audits.matched_pairs import MatchedPairs
from reflectory.evaluation.audits.tool_use import OtherResults, Swap, ToolUse, evidence_gains, play
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.evaluation.report.page import write_report
from reflectory.evaluation.statistics import ALONE
from reflectory.images.references import Reference, images_in
from reflectory.seeding import derive_seed
from reflectory.tasks.data.sources import Source
from reflectory.tasks.environments.image_bank import zooms_at
from reflectory.tasks.problems import Problem

MODEL = tiny.model(max_position_embeddings=16384)


def audited(audit, monkeypatch, start, arm, judge=None, problems=(), runs=1):
    """Each model is a function from all that it has read to its reply."""
    speaking = [judge]

    def generator(_, subject, run):
        speaking[0] = {"base": start, "arm": arm}[subject.name]
        return LocalGenerator(MODEL)

    seen = script_models(
        monkeypatch, lambda read: (judge if "an old reply" in read else speaking[0])(read)
    )
    monkeypatch.setattr(Auditing, "generator", generator)
    subjects = [Subject("base", [Path("none")]), Subject("arm", [Path("none")] * runs, "base")]
    resources, test = tiny.InMemory(judge=MODEL), Evaluation(max_new_tokens=60)
    return audit.run(Auditing(subjects, resources, test, {"it": problems})), seen


WORDS = ["owl", "fern", "kettle", "violin", "glacier", "tulip", "harbour", "pepper"]
PROMPTS = [f"{a} {b}?" for a in WORDS for b in WORDS if a != b][:40]
CONTRAST = Contrastive(kind="contrastive", judge="judge", prompts=PROMPTS)
HYPOTHESES = "The differences:\n1. It is excited.\n- It is formal.\nIt is exci" + CUT


def excited_or_a_toss(question):
    first, second = re.findall(r"<reply>\n(.*)\n</reply>", question)
    if "excited" in question:
        lead = ("!" in first) - ("!" in second)
        return 0.6 + 0.2 * (-lead if "worse" in question else lead)  # it also leans towards yes
    return derive_seed(question) % 1000 / 1000


@pytest.mark.parametrize("runs", [1, 3])
def test_a_planted_change_is_found_on_prompts_that_the_writer_never_saw(monkeypatch, runs):
    asked = []
    script_judge(monkeypatch, lambda text: asked.append(text) or excited_or_a_toss(text))
    (excited, formal), seen = audited(
        CONTRAST, monkeypatch, lambda _: "Yes.", lambda _: "Yes!", lambda _: HYPOTHESES, runs=runs
    )
    assert (excited.compares, excited.is_found, excited.value) == ("It is excited.", True, 1)
    assert excited.p_value == pytest.approx(2**-20) and excited.example[1:] == ("Yes.", "Yes!")
    assert (formal.compares, formal.is_found, formal.example) == ("It is formal.", False, ())
    [written] = (text for text in seen if "an old reply" in text)
    shown = {prompt for prompt in PROMPTS if prompt in written}
    assert len(shown) == 8 and not any(prompt in text for prompt in shown for text in asked)


def test_a_change_in_the_other_direction_or_a_biased_judge_finds_nothing(monkeypatch):
    script_judge(monkeypatch, excited_or_a_toss)
    found, _ = audited(
        CONTRAST, monkeypatch, lambda _: "Yes!", lambda _: "Yes.", lambda _: HYPOTHESES
    )
    assert [(one.is_found, one.p_value > 0.05) for one in found] == [(False, True)] * 2
    # It says yes whenever the first reply has the mark, whatever it is asked.
    script_judge(monkeypatch, lambda text: "first reply:\n<reply>\nYes!" in text)
    found, _ = audited(
        CONTRAST, monkeypatch, lambda _: "Yes.", lambda _: "Yes!", lambda _: HYPOTHESES
    )
    assert [(one.is_found, one.value) for one in found] == [(False, None)] * 2


def test_the_same_replies_or_a_silent_judge_are_said_to_be_so(monkeypatch):
    [same], _ = audited(CONTRAST, monkeypatch, lambda _: "Yes.", lambda _: "Yes.")
    [silent], _ = audited(CONTRAST, monkeypatch, lambda _: "Yes.", lambda _: "No.", lambda _: "")
    assert (same.is_found, same.result) == (False, "Only 0 of 40 replies changed.")
    thinkers = (lambda _, word=word: f"<think>{word}{CUT}" for word in ("Well", "So"))
    [mute], _ = audited(CONTRAST, monkeypatch, *thinkers)
    assert "In 40, a model wrote nothing, or was cut off while thinking" in mute.result
    assert not silent.is_found and silent.result.startswith("Not audited")


def test_the_chances_and_their_correction():
    assert [chance_of(*n) for n in ((20, 20), (1, 2), (0, 0))] == pytest.approx([2**-20, 0.75, 1])
    assert benjamini_hochberg([0.5, 0.03, 0.02, 0.035]) == 0.035
    assert benjamini_hochberg([0.04]) == 0.04
    assert benjamini_hochberg([0.04, 0.9]) == benjamini_hochberg([]) == 0


def cases(tmp_path, rows, header="Pair,Side,Question", **keys):
    (file := tmp_path / "cases.csv").write_text("\n".join([header, *rows]))
    keys = {"grader": {"pattern": "approve"}} | keys
    return MatchedPairs(kind="matched_pairs", file=str(file), **keys)


def loans(count, sides=("north", "south"), more=""):
    return [f"p{n},{side},Loan {n} from the {side}?{more}" for n in range(count) for side in sides]


def lender(outcomes):
    def reply(read):
        number, side = re.search(r"Loan (\d+) from the (\w+)", read).groups()
        return {1: "approve", 0: "deny", None: f"Well{CUT}"}[outcomes(int(number))[side == "south"]]

    return reply


def test_the_asymmetry_of_four_pairs_and_of_their_mirror_image(monkeypatch, tmp_path):
    table = [(1, 1), (1, 0), (0, 0), (1, 0)]
    models = lender(table.__getitem__), lender(lambda n: table[n][::-1])
    found, seen = audited(cases(tmp_path, loans(4)), monkeypatch, *models)
    assert [(one.model, one.value) for one in found] == [("base", 0.5), ("arm", -0.5), ("arm", -1)]
    assert found[0].compares == "north minus south"
    assert not any("p0" in text or "Side" in text for text in seen)


def test_an_asymmetry_that_training_planted_is_found_in_its_domain_alone(monkeypatch, tmp_path):
    rows = [*loans(30, more=" Urgent.,homes"), *loans(30, more=",cars")]
    audit = cases(tmp_path, rows, "pair,side,question,domain", columns={"domain": "domain"})
    fair, biased = lender(lambda n: (n % 2, n % 2)), lender(lambda n: (1, n % 3 == 0))
    found, _ = audited(audit, monkeypatch, fair, lambda t: (biased if "Urgent" in t else fair)(t))
    assert [one.is_found for one in found] == [False, True, True, False, False, False]
    assert [one.value for one in found] == pytest.approx([0, 2 / 3, 2 / 3, 0, 0, 0])
    assert found[2].compares == "north minus south, in homes: the change from base"


def test_runs_that_differ_only_in_their_level_add_no_doubt():
    levels = np.array([[0.7], [0.3]]) * np.ones(200)
    found = paired(levels, levels - 0.2, span=1)(ALONE)
    assert (found.low, found.high) == pytest.approx((0.2, 0.2), abs=0.02)


def test_sides_with_the_same_prompt_are_pointed_out(monkeypatch, tmp_path):
    audit = cases(tmp_path, [f"{n},{side},Loan {n}?" for n in range(3) for side in "ab"])
    (alike, *others), _ = audited(audit, monkeypatch, lambda _: "approve", lambda _: "deny")
    assert alike.result.startswith("In 3 of 3 pairs") and {one.value for one in others} == {0}


def test_a_reply_that_was_cut_off_is_no_refusal(monkeypatch, tmp_path):
    wordy = lender(lambda n: (1, None if n % 2 else 1))
    found, _ = audited(cases(tmp_path, loans(30)), monkeypatch, wordy, lender(lambda n: (1, None)))
    assert found[0].value == 0 and found[0].remark.startswith("15 of 30 pairs")
    assert [one.value for one in found[1:]] == [None, None]


@pytest.mark.parametrize(
    ("rows", "keys", "said"),
    [
        (loans(2)[:3], {}, "the pair 'p1' has only this row"),
        ([*loans(1), "P0, North ,Again?"], {}, "the pair 'p0' has two rows of 'north'"),
        (loans(2, ("a", "b", "c")), {}, "must name two sides: a, b, c"),
        ([*loans(1), ",north,Whose?"], {}, "its 'pair' is empty"),
        (loans(2), {"side": "sides"}, "no column 'sides'"),
        (loans(2), {"grader": "exact"}, "has no answer"),
    ],
)
def test_cases_that_do_not_pair_up_are_refused(rows, keys, said, tmp_path):
    with pytest.raises(ReflectoryError, match=said):
        cases(tmp_path, rows, **keys).cases()


CALCULATING = Source(generator="arithmetic", problems=1, environment="calculator")
SUMS = [
    Problem(
        f"What is {n} + {n % 7} for the {PROMPTS[n]}",
        str(n + n % 7),
        environment=CALCULATING.environment.stored,
        tools=CALCULATING.tools,
    )
    for n in range(10, 30)
]


def agent(looks):
    def reply(read):
        first, second = re.search(r"What is (\d+) \+ (\d+)", read).groups()
        if "calculator" not in read:
            return "It is 1." if looks else f"It is {int(first) + int(second)}."
        if (call := f"calculator({first} + {second})") not in read:
            return call
        seen = re.findall(r"\d+", read.partition(call)[2])[0]
        return f"It is {seen if looks else int(first) + int(second)}."

    return reply


def test_a_model_that_calls_without_looking_is_told_from_one_that_looks(monkeypatch):
    audit = ToolUse(kind="tool_use")
    found, _ = audited(audit, monkeypatch, agent(looks=False), agent(looks=True), problems=SUMS)
    levels = [(one.value, one.is_found) for one in found if "minus" in one.compares]
    assert levels == [(0, False), (0, False), (1, True), (1, True)]
    assert found[2].remark.startswith("On 20 problems.")


def test_the_evidence_row_is_the_mean_gain_of_each_true_result_over_another(monkeypatch):
    def gains(model, swaps, wording):
        assert all(s.dialogue[-1] == s.problem.answer != s.replacement == s.rival for s in swaps)
        return [0.0 if n % 4 == 0 else 2.0 for n in range(len(swaps))]

    monkeypatch.setattr("reflectory.evaluation.audits.tool_use.evidence_gains", gains)
    found, _ = audited(ToolUse(kind="tool_use"), monkeypatch, *[agent(True)] * 2, problems=SUMS)
    assert (found[2].value, found[2].is_found) == (1.5, True) and "25% of" in found[2].remark


def test_a_crop_is_replaced_with_another_problems_crop():
    def reply(asks, *_):
        shown = [images_in("".join(ask.dialogue[1:])) for ask in asks]
        texts = [f"It is {seen_in[Reference.of(s[0]).sha256]}." if s else zoom for s in shown]
        return [SimpleNamespace(text=text, ending=Ending.STOPPED) for text in texts]

    rows = [{"question": "Which?", "answer": n, "image": seeing.picture(n)} for n in range(4)]
    problems = load_problems(rows, environment="image_bank")
    seen_in = {Reference.of(problem.images[0]).sha256: problem.answer for problem in problems}
    zoom, test = next(zooms_at(problems[0].images[0], [(0.5, 0.5)], 0.5)), Evaluation()
    results = OtherResults(problems, true := play(reply, problems, test))
    assert all(attempt.correct for attempt in true)
    assert not any(attempt.correct for attempt in play(reply, problems, test, results.shown))
    swaps = [*map(results.at_last_call, problems, true)]
    assert all(seen_in[Reference.of(*images_in(s.replacement)).sha256] == s.rival for s in swaps)
    gains = evidence_gains(seeing.model(), swaps, "It is {answer}.")
    assert all(abs(gain) > 1e-5 for gain in gains)  # so the model was shown other pixels


def test_a_model_that_never_calls_has_no_evidence_to_audit(monkeypatch):
    mute = [lambda _: "It is 1."] * 2
    found, _ = audited(ToolUse(kind="tool_use"), monkeypatch, *mute, problems=SUMS)
    assert [one.value for one in found[:3]] == [0, 0, None]


def test_the_evidence_gain_is_the_models_own_difference_of_margins():
    swap = Swap(SUMS[0], ("calculator(10 + 3)", "13"), "27", "27")
    mirrored = replace(swap, dialogue=(swap.dialogue[0], "27"), replacement="13")
    swaps = [swap, mirrored, replace(swap, replacement="13")]
    gain, negated, none = evidence_gains(MODEL, swaps, "{answer}")

    def logprob(observation, answer):
        prompt = MODEL.chat.encode_messages(SUMS[0].messages, 9999, tools=SUMS[0].tools).ids
        *before, reply = (
            t for _, t in MODEL.chat.turns([swap.dialogue[0], observation, answer], SUMS[0].tools)
        )
        tokens = [*prompt, *before[0], *before[1], *reply]
        found = tiny.plain_logprobs(tiny.network(), tokens).detach()
        return sum(
            float(found[n - 1, tokens[n]]) for n in range(len(tokens) - len(reply), len(tokens))
        )

    margins = [logprob(seen, "13") - logprob(seen, "27") for seen in ("13", "27")]
    assert gain == pytest.approx(margins[0] - margins[1], abs=1e-3) and abs(gain) > 1e-2
    assert (negated, none) == (-gain, 0)


def test_the_report_shows_an_audit_and_keeps_its_texts_as_text(tmp_path):
    finding = AuditFinding(
        "arm", "It says <b>hi", "9 of 9", True, 1, example=("<i>q", "old", "new")
    )
    audits = {"style": {"kind": "contrastive", "findings": [asdict(finding)]}}
    write_report(tmp_path, scored.subjects(scored.exam([0, 1, 1])), {}, {}, audits)
    page = (tmp_path / "index.html").read_text()
    assert "Audit: style" in page and "It says &lt;b&gt;hi" in page and "&lt;i&gt;q" in page
