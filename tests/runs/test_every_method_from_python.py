"""Every method, with its teachers and its mined data made by the public functions alone."""

import contextlib
from pathlib import Path

import catalogue
import pytest
from safetensors.torch import load_file

from reflectory import ReflectoryError, evaluate, load_problems, mine, trace, train
from reflectory.methods.base import Untrained, all_methods

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("from_python")]

ROWS = [
    {"question": p.question, "answer": p.answer, "tag": p.domain} for p in catalogue.questions()
]
PROBLEMS = load_problems(ROWS, columns={"domain": "tag"})
BRIEF = {"prompts_per_step": 2, "learning_rate": 1e-2, "max_new_tokens": 12}
SAMPLING = {"sampling": {"max_new_tokens": 12}}
SEARCH = SAMPLING | {"writing": {"max_new_tokens": 12}}
SETTINGS = catalogue.SETTINGS | {
    "rpo": {"pairs": "hinted"},
    "srpo": catalogue.SETTINGS["srpo"] | {"reflections": "hinted"},
    "rlrf": {"pairs": "refined"},
    "hinting": {"reader": "teacher"},
    "re_opd": catalogue.SETTINGS["re_opd"] | {"traces": "episodes"},
    "future_bridge": catalogue.SETTINGS["future_bridge"] | {"demonstrations": "episodes"},
    "heuristic_retrieval": {"skills": "skills"},
    "guarded_revision": {"pairs": "pairs"},
    "agent_pro": SEARCH,
    "rot": SEARCH,
    "prompt_bridge": SEARCH
    | {"instruction": "Add.", "source": "other", "tasks": ["a"], "rounds": 1},
    "imagine_then_plan": catalogue.SETTINGS["imagine_then_plan"] | {"demonstrations": "episodes"},
    "regime_pruning": {"regimes": "regimes", "prefix_tokens": 2},
    "seal": {"steering": "steering"},
    "mid_steer": {"steering": "steering"},
    "cyclic_reflex": {"words": ["a"]},
}


def reward(response):
    return len(response) % 2 == 0


@pytest.fixture(scope="module")
def made(start, tmp_path_factory):
    """A folder whose subfolders have the names that the catalogue's settings use."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("made")):
        for seed, name in enumerate(["teacher", "other"]):
            train(start, PROBLEMS, reward, steps=2, seed=seed, output_dir=name, **BRIEF)
        trace("teacher", PROBLEMS, reward, samples=8, output_dir="traces", **SAMPLING)
        trace("teacher", catalogue.games(), samples=6, output_dir="episodes", **SAMPLING)
        advice = {"opening": "Count every single letter twice. ", "sampling": {"max_new_tokens": 2}}
        writing = {"annotator": "other", "analysis": advice}
        steps = {"step_ends": ["e", "t"]}
        kinds = {
            "negatives": ("golden_negatives", {"needs_working": False}),
            "rates": ("pass_rates", {}),
            "pairs": ("pairs", {}),
            "skills": ("skills", writing),
            "hinted": ("hinted_pairs", {"model": "teacher", **writing, **SAMPLING}),
            "refined": (
                "refined_pairs",
                {"model": "teacher", "judge": "other", "margin": 1e-6, **SAMPLING},
            ),
            "repairs": ("repairs", {"model": "teacher", "continuations": 2, **SAMPLING}),
            "patterns": (
                "patterns",
                {"model": "teacher", "visits": 4, "depth": 2, "guiding": steps, **SAMPLING},
            ),
            "steering": ("steering", {"model": "teacher", "reflection": [*"aiou"], **steps}),
            "regimes": (
                "regimes",
                {"model": "teacher", "regimes": 2, "dimensions": 2, "step_ends": [""]},
            ),
            "evolved": (
                "evolved",
                {
                    "model": "teacher",
                    "editor": "other",
                    "chains": {},
                    "rounds": 1,
                    "tried": 2,
                    "problems": 8,
                    **SAMPLING,
                },
            ),
        }
        for name, (kind, keys) in kinds.items():
            mine(kind, "traces", reward, output_dir=name, **keys)
        mine("transitions", "episodes", output_dir="transitions")
    return folder


@pytest.mark.parametrize("name", all_methods())
def test_it_trains_from_python(name, made, start, tmp_path, monkeypatch):
    monkeypatch.chdir(made)
    is_trained = not issubclass(all_methods()[name], Untrained)
    plays = name in catalogue.NEED_EPISODES or getattr(all_methods()[name], "needs_episodes", False)
    problems = catalogue.games() if plays else PROBLEMS
    method, training = {"name": name, **SETTINGS.get(name, {})}, {"steps": 3, **BRIEF}
    trained = train(
        start,
        problems,
        reward,
        method=method,
        output_dir=tmp_path,
        **training if is_trained else {},
    )
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (start, trained))
    assert any(not after[key].equal(before[key]) for key in before) == is_trained
    if not is_trained or name in ("reflect_r1", "directional_stimulus", "imagine_then_plan"):
        aids = {"decoding.json", "heuristics.json", "strategy.json"}
        assert aids & {path.name for path in tmp_path.iterdir()}
        assert len(evaluate(trained, problems, reward, max_new_tokens=4).replies) == 4


def test_mining_that_grades_asks_for_the_function_again(made):
    with pytest.raises(ReflectoryError, match="give it as `reward`"):
        mine("patterns", made / "traces", model=made / "teacher", output_dir="out", **SAMPLING)


def test_attempts_from_a_file_are_graded_by_the_function():
    Path("attempts.csv").write_text("question,response\nOne?,ab\nOne?,abc\n")
    traces = trace({"file": "attempts.csv"}, ["One?"], reward, output_dir="traces")
    assert '"kept": 1' in (mine("pairs", traces, output_dir="pairs") / "counts.json").read_text()


def test_the_tutorials_mining_example(start):
    """It needs a model that finishes its replies, so it runs apart from the rest of its page."""
    page = (Path(__file__).parents[2] / "docs/tutorials/python.md").read_text()
    code = page.partition(f"{Path(__file__).name} -->\n```python\n")[2].partition("```")[0]
    earlier = {"MODEL": start, "train_rows": ROWS, "reward": reward, "train": train}
    exec(code, {**earlier, "short": {"steps": 2, **BRIEF}})
    assert Path("reflect/model.safetensors").exists()
