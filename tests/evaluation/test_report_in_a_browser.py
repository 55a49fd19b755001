"""The report can be read at the widths of a desktop and of a phone, whatever it holds."""

import base64
import io
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from PIL import Image

import reflectory
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.page import write_report
from reflectory.tasks.problems import Attempt

pytestmark = pytest.mark.slow

LONG = "reflect_rl_from_a_very_large_expert_with_a_low_learning_rate_and_many_failures_{}"
CHARTS_TEXT = 10  # points, in matplotlib's default style


def exams(right, picture):
    def exam(question, made):
        return [
            made(Attempt(str(n), question, "7", "x" * 300, n < right, False, 5)) for n in range(60)
        ]

    def scored(attempt):
        return replace(attempt, score=3.5 * attempt.correct - 1, measure="score")

    def talked(attempt):
        return replace(attempt, response="Which city?\n> Oslo\nIt is 7 degrees there.")

    return {
        "pictures": exam(f"{picture} How many shapes are there?", lambda attempt: attempt),
        LONG.format("judged"): exam("Write a poem.", scored),
        "chats": exam("user: Hello\nassistant: Hello.\nuser: How warm is it?", talked),
    }


@pytest.fixture(scope="module", params=[2, 14], ids="{} arms".format)
def report(request, tmp_path_factory):
    picture = reflectory.image(Image.new("RGB", (900, 500), "teal"))
    subjects = [EvaluatedModel(LONG.format("start"), "start", [exams(10, picture)])]
    for n in range(request.param):
        steps = [{"reward": step / 9, "seconds": 2.0, "flops": 1e10} for step in range(9)]
        cost = {"teachers_seconds": 5, "flops_charged": 2e11, "flops_shared": 1e11}
        runs = [exams(35 + n + seed, picture) for seed in range(3)]
        histories = {f"{n}-{seed}": steps for seed in range(3)}
        arm = LONG.format(n), "student", runs, "opd", subjects[0].name, histories, cost
        subjects.append(EvaluatedModel(*arm))
    write_report(folder := tmp_path_factory.mktemp("report"), subjects, {}, {})
    return (folder / "index.html").as_uri(), subjects[-1].name


@pytest.mark.parametrize("width", [390, 1280])
def test_it_can_be_read(report, page, width):
    address, best = report
    page.set_viewport_size({"width": width, "height": 844})
    page.goto(address)
    assert page.locator(".answer dt").all_inner_texts() == [
        "Best arm",
        "How sure",
        "Cost",
        "Try next",
    ]
    assert page.locator(".answer dd").first.inner_text().startswith(f"{best} (opd) leads")
    assert page.locator(".answer").bounding_box()["y"] < 150

    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for table, title in zip(
        page.locator(".results").all(), ("Accuracy", "Mean score", "Accuracy"), strict=True
    ):
        first = table.locator("tr", has_text="student").first
        assert first.inner_text().startswith(best)
        for cell in (title, "Gain"):
            box = first.locator(f"[data-title='{cell}']").bounding_box()
            assert box["width"] and box["x"] + box["width"] <= width

    charts = page.locator(".wide > img:visible").all()
    assert len(charts) >= 8
    for chart in charts:
        drawing = base64.b64decode(chart.get_attribute("src").partition(",")[2])
        points = float(
            ElementTree.parse(io.BytesIO(drawing)).getroot().get("width").removesuffix("pt")
        )
        assert CHARTS_TEXT * chart.bounding_box()["width"] / points >= 10  # pixels
    assert page.locator("img.shown").first.evaluate("image => image.naturalWidth") == 240
    assert "Which city?\n> Oslo" in page.locator(".changes", has_text="on chats").first.inner_text()
