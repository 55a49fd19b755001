from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.summary import result_rows
from reflectory.evaluation.report.verdict import verdicts
from reflectory.tasks.problems import Attempt

LABELS = ["ham"] * 180 + ["spam"] * 20


def report(answers, **replies):
    def model(name, given):
        pairs = enumerate(zip(answers, given, strict=True))
        exam = [Attempt(f"{n:03}", "Q", a, reply, a == reply, False, 2) for n, (a, reply) in pairs]
        if name == "base":
            return EvaluatedModel(name, "start", [{"exam": exam}])
        return EvaluatedModel(name, "student", [{"exam": exam}], "grpo", "base", {name: [{}]})

    rows = result_rows([model(name, given) for name, given in replies.items()])
    return rows, " ".join(verdicts(rows))


def test_a_gain_from_always_giving_the_commonest_label_is_pointed_out():
    rows, said = report(LABELS, base=["ham", "spam"] * 100, lazy=["ham"] * 200, apt=LABELS)
    assert rows[1]["gain_low"] > 0 and rows[1]["commonest_label"] == {"label": "ham", "share": 0.9}
    assert "Always answering 'ham' would get 90.0% on exam. lazy is not clearly better" in said


def test_nothing_is_said_of_an_arm_that_beats_it_or_of_other_answers():
    assert "Always" not in report(LABELS, base=["ham"] * 200, apt=LABELS)[1]
    rows, said = report([str(7 * n) for n in range(200)], base=["0"] * 200, lazy=["7"] * 200)
    assert "Always" not in said and "commonest_label" not in rows[0]
