"""The manual's shell commands, really run. `test_docs.py` parses them all, also those left out."""

import re

import manual
import pytest

pytestmark = pytest.mark.slow

# Commands that are only parsed, by what they would need.
NOT_RUN = {
    "an install, and up to hours": r"\bmake |\bpip |\.venv|benchmarks/|examples/|\bmkdocs ",
    "ten gigabytes": r"install-vllm",
    "the internet, for which test_downloading.py has a stand-in": r"reflectory download",
    "GPUs or a cluster": r"\b(torchrun|srun|sbatch|scontrol) |REFLECTORY_MACHINE",
    "servers, which test_scheduling.py starts": r"reflectory (serve|worker)|PREFECT|flows/|sweeps/",
    "a second run of the recipe that the fixture has run": r"--recipe smoke",
    "other workspaces, commits or seeds": r"reflectory compare .*([:@]|-1\b)",
}
TUTORIALS = ("docs/tutorials/own-data.md", "docs/tutorials/weak-to-strong.md")


def cheap_commands(page):
    blocks = [block for block in manual.blocks("sh", page) if not block.mark]
    lines = [line.split(" #")[0] for block in blocks for line in block.command_lines]
    return [line for line in lines if not re.search("|".join(NOT_RUN.values()), line)]


@pytest.mark.parametrize(
    "page", [page for page in manual.PAGES if cheap_commands(page) and page not in TUTORIALS]
)
def test_commands_run_in_a_finished_workspace(page, smoke, tmp_path):
    workspace = smoke.copy(tmp_path / "workspace")
    workspace.run("reflectory", "sync")
    for name, text in manual.files_of(page).items():
        (workspace.root / name).write_text(text)
    # One line at a time, since `bash -e` overlooks a failure on the left of `&&`.
    script = "\n".join(f"{line} || exit" for line in cheap_commands(page))
    script = script.replace("ARM", "direct").replace("SEED", "0")
    workspace.run("bash", "-xc", script)


def test_the_tutorial_goes_from_a_weak_teacher_to_a_verdict(tmp_path):
    def shrink(name, text):
        return re.sub(r"\bproblems: \d+", "problems: 40", re.sub(r"steps: \d+", "steps: 2", text))

    workspace, output = manual.follow("docs/tutorials/weak-to-strong.md", tmp_path, shrink)
    rows = {row["name"]: row for row in workspace.json("reports/summary.json")["results"]}
    assert rows.keys() == {"weak", "strong", "tutor", "shifted", "copied"}
    assert [(rows[arm]["method"], rows[arm]["start"]) for arm in ("shifted", "copied")] == [
        ("w2s_opd", "strong"),
        ("opd", "strong"),
    ]
    assert "reports/index.html" in output
