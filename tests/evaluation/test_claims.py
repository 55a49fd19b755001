import pytest

from reflectory.errors import ReflectoryError
from reflectory.evaluation.report.claims import Claim, claims_table
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.summary import result_rows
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


def test_tables_replace_only_what_is_between_their_marks():
    sections = {"<!-- a -->": r"new \1", "<!-- b -->": "more", "<!-- absent -->": ""}
    document = "x\n<!-- a -->\nold\n<!-- end -->\ny\n<!-- b --><!-- end -->\nz"
    expected = "x\n<!-- a -->\nnew \\1\n<!-- end -->\ny\n<!-- b -->\nmore\n<!-- end -->\nz"
    assert filled(document, sections) == filled(expected, sections) == expected
    for broken in ("no marks", "<!-- a -->\nprose\n<!-- b --><!-- end -->"):
        with pytest.raises(ReflectoryError, match="needs a line <!-- a -->"):
            filled(broken, sections)
