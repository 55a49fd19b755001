import pytest

from reflectory.errors import ReflectoryError
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.page import write_report
from reflectory.evaluation.report.probe_record import probes_table
from reflectory.evaluation.report.summary import result_rows
from reflectory.storage import write_json
from reflectory.tasks.problems import Attempt
from reflectory.workspace.cli.probing import print_probe_score


def subject(name, right, start="base"):
    exam = [Attempt(f"{n:03}", "Q", "1", "R", n < right, False, 5) for n in range(100)]
    role, history = "student" if start else "start", [{"seconds": 2, "flops": 4000}]
    return EvaluatedModel(name, role, [{"exam": exam}], "grpo", start, {f"{name}-0": history})


SUBJECTS = [subject("base", 50, None), subject("up", 80), subject("same", 51), subject("down", 20)]


def probes(*verdicts):
    pilot = {"steps": 2, "flops": 400, "share": 0.11}
    spent = {"advice": "So.", "findings": [], "cost": {"flops": 600}, "share": 0.16, "pilot": pilot}
    return {
        arm: {"verdict": verdict, **spent}
        for arm, verdict in zip(["up", "same", "down"], verdicts, strict=True)
    }


@pytest.mark.parametrize(
    ("verdicts", "score", "always"),
    [
        (["promising", "no_gain", "harmful"], "3 of 3", "1 of 3"),
        (["no_gain", "promising", "promising"], "0 of 3", "1 of 3"),
        (["cannot_tell", "cannot_tell", "cannot_tell"], "0 of 3", "1 of 3"),
        (["promising", "no_sign", "mixed"], "1 of 3", "1 of 3"),
        (["promising", "not_probed", "promising"], "1 of 2", "1 of 2"),
    ],
)
def test_verdicts_are_scored_against_clear_gains_and_cannot_tell_is_a_miss(verdicts, score, always):
    text = probes_table(probes(*verdicts), result_rows(SUBJECTS))
    assert f"was right on {score} arms" in text and f"would be right on {always} arms" in text
    assert "15% to 15%" in text and "at most 10%" in text  # of what the arms really cost


def test_a_stored_probe_that_counted_no_flop_has_no_share():
    stored = {"up": {"verdict": "promising", "cost": {"tokens/sampled": 400}}}
    text = probes_table(stored, result_rows(SUBJECTS))
    assert "1 of 1 arms" in text and "FLOP" not in text


def test_the_score_pools_workspaces_and_counts_each_once(tmp_path, capsys):
    for name, verdict in {"a": "promising", "b": "cannot_tell"}.items():
        reports, own = tmp_path / name / "reports", probes(verdict, "no_gain", "harmful")
        write_report(reports, SUBJECTS, own, {})
        for arm, probed in (own | {"removed": own["up"]}).items():
            write_json(reports / "probes" / f"{arm}.json", probed)
    assert "cost about 16% of one run" in (reports / "index.html").read_text()
    print_probe_score([tmp_path / "a", tmp_path / "b", tmp_path / "b/../a"])
    printed = capsys.readouterr().out
    assert "right on 5 of 6 arms" in printed and "b: up (grpo) | can't tell |" in printed
    with pytest.raises(ReflectoryError, match=r"summary\.json is missing"):
        print_probe_score([tmp_path])
