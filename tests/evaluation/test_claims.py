import pytest

from reflectory.errors import ReflectoryError
from reflectory.evaluation.report.claims import Claim, claims_table, probes_table
from reflectory.evaluation.report.summary import EvaluatedModel, result_rows
from reflectory.tasks.problems import Attempt
from reflectory.workspace.cli.publishing import filled


def subject(name, right, start="base"):
    exam = [Attempt(f"{n:03}", "Q", "1", "R", n < right, False, 5) for n in range(100)]
    history = [{"seconds": 2, "tokens/sampled": 4000, "tokens/trained": 1000}]
    return EvaluatedModel(name, "student", [{"exam": exam}], "grpo", start, {f"{name}-0": history})


SUBJECTS = [subject("base", 50, None), subject("up", 80), subject("same", 51), subject("down", 20)]


def test_a_claims_row_starts_with_its_method_and_has_every_interval():
    claim = Claim(
        says="<b>|\n", benchmark="exam", beats=("base", "same"), control="down", control_has="noise"
    )
    assert claims_table({"up": claim}, SUBJECTS, result_rows(SUBJECTS)).splitlines()[2] == (
        r"| `grpo` | &lt;b>\| | `up`: 80.0% on `exam` | +30.0 [+20.7, +39.3] over `base`; "
        "+29.0 [+19.8, +38.2] over `same` | noise: -30.0 [-39.3, -20.7] over `base` "
        "| 4k sampled, 1k trained |"
    )


@pytest.mark.parametrize(
    ("verdicts", "score"),
    [
        (["promising", "no_sign", "harmful"], "3 of 3"),
        (["mixed", "promising", "promising"], "0 of 3"),
        (["promising", "not_probed", "promising"], "1 of 2"),
    ],
)
def test_verdicts_are_scored_against_clear_gains(verdicts, score):
    probes = {
        arm: {"verdict": verdict, "cost": {"tokens/sampled": 400}}
        for arm, verdict in zip(["up", "same", "down"], verdicts, strict=True)
    }
    text = probes_table(probes, result_rows(SUBJECTS))
    assert f"right on {score} arms" in text and "10% to 10%" in text


def test_an_arm_that_samples_nothing_has_no_share_for_the_probe_to_be_of():
    rows = [row | {"cost": {"tokens/sampled": 0}} for row in result_rows(SUBJECTS)]
    text = probes_table({"up": {"verdict": "promising", "cost": {"tokens/sampled": 400}}}, rows)
    assert "1 of 1 arms" in text and "It sampled" not in text


def test_tables_replace_only_what_is_between_their_marks():
    sections = {"<!-- a -->": r"new \1", "<!-- b -->": "more", "<!-- absent -->": ""}
    document = "x\n<!-- a -->\nold\n<!-- end -->\ny\n<!-- b --><!-- end -->\nz"
    expected = "x\n<!-- a -->\nnew \\1\n<!-- end -->\ny\n<!-- b -->\nmore\n<!-- end -->\nz"
    assert filled(document, sections) == filled(expected, sections) == expected
    for broken in ("no marks", "<!-- a -->\nprose\n<!-- b --><!-- end -->"):
        with pytest.raises(ReflectoryError, match="needs a line <!-- a -->"):
            filled(broken, sections)
