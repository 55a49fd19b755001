"""The recipes at the papers' scale: checked as they are, and run as shrunken copies."""

import hashlib
import json
from pathlib import Path

import pytest
from huggingface_hub import constants
from ruamel.yaml import YAML
from stand_in import completion, serving
from workspaces import Workspace, params_of

from reflectory.workspace.cli.demands import Demands
from reflectory.workspace.cli.durations import Durations
from reflectory.workspace.cli.estimates import describe_demands
from reflectory.workspace.config.checks import check_recipe
from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.scaffold import recipes
from reflectory.workspace.scheduling.sweeps import overridden

# The recipe, its headline arm, and a curve that must move. tests/methods/ checks the maths.
PAPERS = [
    ("paper_reflect_rl", "reflective_opd", "reflective_share"),
    ("paper_direct_opd", "direct", "expected_shift"),
    ("paper_w2s_opd", "by_scale", "grad_norm"),
    ("paper_seed", "hindsight", "length"),
]
# As the models' makers state them, in billions.
SIZES = {"Qwen2.5-3B": 3.09, "Qwen2.5-7B": 7.61, "1.5B": 1.78, "Qwen3-1.7B": 1.72, "Qwen3-8B": 8.19}
SIZES |= {"Qwen3-4B": 4.02, "Qwen3-0.6B": 0.6}
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
CAPS = {"steps": 2, "prompts_per_step": 2, "max_new_tokens": 8, "samples": 2, "processes": 2}
CAPS |= {"problems": 4, "updates_per_step": 2, "warmup_steps": 1}


@pytest.fixture
def checked(tmp_path, monkeypatch):
    """Checks a recipe with no network, after some changes."""

    def check(name, **changes):
        YAML().dump(overridden(params_of(name), changes), Path("params.yaml"))
        return check_recipe()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return check


@pytest.mark.parametrize("name", [name for name, *_ in PAPERS])
def test_it_is_checked_offline_and_estimated_to_fit_its_gpus(name, checked):
    demands = Demands(recipe := checked(name))
    needs = [*map(demands.training_memory, recipe.arms().values()), demands.evaluation_memory()]
    assert max(needs) < 80e9
    described = describe_demands(recipe)
    assert (
        recipe.backend and "on each of 8 devices; about" in described and "hours a run" in described
    )
    assert "more than" not in described and "Raise" not in described
    for model in recipe.models.values():
        [size] = (size for part, size in SIZES.items() if part in model.hub)
        assert model.parameter_count() / 1e9 == pytest.approx(size, abs=0.01)


# What one GPU cannot do without, in GB, worked out from the models' published sizes. A trained
# weight takes 16 bytes, over 8 GPUs. One that is sampled from or frozen takes 2, and so does a
# cached number. A token caches 2 x layers x key heads x 128 of them.
@pytest.mark.parametrize(
    ("name", "arm", "weights", "rows", "tokens", "cached"),
    [
        ("paper_reflect_rl", "reflective_opd", 4 * 3.09 + 2 * 7.61, 128, 2048, 2 * 36 * 2 * 128),
        ("paper_direct_opd", "direct", 6 * 1.72 + 4 * 1.78, 64, 2048, 2 * 28 * 8 * 128),
        ("paper_w2s_opd", "by_scale", 4 * 8.19, 16, 4096, 2 * 36 * 8 * 128),  # views are offloaded
        ("paper_seed", "hindsight", 6 * 3.09, 128, 2048, 2 * 36 * 2 * 128),
        ("paper_direct_opd", None, 2 * 1.72, 16, 32768, 2 * 28 * 8 * 128),  # in evaluation
        ("paper_w2s_opd", None, 2 * 8.19, 8, 30720, 2 * 36 * 8 * 128),
    ],
)
def test_the_estimate_covers_the_weights_and_the_cache(
    name, arm, weights, rows, tokens, cached, checked
):
    sizes = {f"students.{arm}.training.batch_rows" if arm else "evaluation.batch_rows": rows}
    demands = Demands(recipe := checked(name, backend="local", **sizes))
    least = weights + 2 * rows * tokens * cached / 1e9
    estimate = demands.training_memory(recipe.students[arm]) if arm else demands.evaluation_memory()
    assert least < estimate / 1e9 < 1.5 * least


def test_a_layout_that_cannot_fit_is_estimated_not_to(checked):
    """Unsharded, an 8B model's weights, gradients and moments take 131 GB."""
    changes = {"students.by_scale.compute.strategy": "ddp", "evaluation.batch_rows": 16}
    demands = Demands(recipe := checked("paper_w2s_opd", backend="local", **changes))
    assert demands.training_memory(recipe.students["by_scale"]) > 131e9
    assert demands.evaluation_memory() > 80e9
    [line] = (line for line in describe_demands(recipe).splitlines() if "by_scale" in line)
    assert "which is more than the h100 has" in line


def test_a_server_counts_where_it_runs(checked):
    def estimated(**backend):
        changes = {f"backend.{key}": value for key, value in backend.items()}
        recipe = checked("paper_w2s_opd", **changes)
        return Demands(recipe).training_memory(recipe.students["copied"]), describe_demands(recipe)

    (shared, _), (apart, _) = estimated(shared_memory_share=0.5), estimated(gpus=2)
    assert shared / 1e9 == pytest.approx(2.5 + 4 * 8.19 + 40, abs=0.1) and apart < shared - 20e9
    assert "needs 19.6 GB and gets 16.0 GB" in estimated(shared_memory_share=0.2)[1]


def test_a_steps_time_is_what_the_hardware_allows(checked):
    """On one H100: 52 s to read the cache, 18 s for the weights, and about 115 s to learn."""
    changes = {"students.direct.compute": {"activation_checkpointing": True}}

    def seconds(**more):
        demands = Demands(recipe := checked("paper_direct_opd", **changes, **more))
        return Durations(demands, demands.gpu).training(recipe.students["direct"]) / 300

    assert 150 < (served := seconds()) < 230
    assert seconds(backend="local") > served > seconds(gpu="h200")
    ahead = {"backend.gpus": 1, "students.direct.training.rollouts_ahead": True}
    assert seconds(**ahead) < 0.75 * served


@pytest.mark.parametrize(("new_tokens", "seconds", "gb"), [(64, 0.66, 36.4), (2048, 20.1, 49.0)])
def test_the_estimates_fit_what_an_h100_did(new_tokens, seconds, gb, checked):
    """The figures are those of `make gpu`."""
    sizes = {"prompts_per_step": 4, "max_new_tokens": new_tokens, "micro_batch_tokens": 4608}
    start = checked("paper_direct_opd").students["direct"].start
    arm = {"start": start, "method": "grpo", "training": {"steps": 1, **sizes}}
    demands = Demands(recipe := checked("paper_direct_opd", backend="local", students={"a": arm}))
    found = Durations(demands, demands.gpu).training(recipe.students["a"])
    memory = demands.training_memory(recipe.students["a"]) / 1e9
    assert found == pytest.approx(seconds, rel=0.25) and gb < memory < 1.5 * gb


@pytest.mark.parametrize(
    ("name", "arm", "baseline"),
    [
        ("paper_reflect_rl", "reflective", "reinforced"),
        ("paper_reflect_rl", "reflective_opd", "copied"),
        ("paper_seed", "hindsight", "reinforced"),
    ],
)
def test_an_arm_differs_from_its_baseline_only_by_its_method(name, arm, baseline):
    students = load_recipe(recipes()[name]).students
    arm, baseline = students[arm], students[baseline]
    assert arm.model_dump(exclude={"method"}) == baseline.model_dump(exclude={"method"})
    assert arm.negatives == getattr(arm.method, "negatives", None)
    host, shared = getattr(arm.method, "host", arm.method), baseline.method.model_dump()
    assert {key for key in shared if host.model_dump()[key] != shared[key]} <= {"name"}
    assert host.aggregation == "token_mean"


def shrunken(value):
    if isinstance(value, list):
        return [*map(shrunken, value)]
    if not isinstance(value, dict):
        return value
    if shape := value.get("shape"):
        sizes = {key: SMALL.get(key, size) for key, size in shape.items() if key != "vocab_size"}
        return {"config": sizes, "seed": len(value["hub"])}
    return {k: min(v, CAPS[k]) if k in CAPS else shrunken(v) for k, v in value.items()}


def rows_of(data_set, split):
    """A few, in that data set's layout."""
    first = 100 * (split == "train") + 1000 * sum(data_set.encode())
    for n in range(first, first + 8):
        question, answer = f"What is {n} plus 1?", str(n + 1)
        failure = f"<think>Let me see.</think>Adding gives {n} + 1 = {n}. So it is \\boxed{{{n}}}."
        yield {
            "OpenR1-Math-220k": {
                **{"problem": question, "answer": answer, "generations": [failure]},
                **{"correctness_math_verify": [False], "is_reasoning_complete": [True]},
            },
            "Skywork-OR1-RL-Data": {
                **{"data_source": "train-math", "ability": "math", "extra_info": {"index": n}},
                "prompt": [{"content": question, "role": "user"}],
                "reward_model": {"ground_truth": json.dumps([answer]), "style": "rule"},
            },
            "DeepMath-103K": {
                **{"question": question, "final_answer": answer, "difficulty": 1.0},
                **{"topic": "Algebra", "r1_solution_1": f"It is \\boxed{{{answer}}}."},
            },
            "FlashRAG_datasets": {"id": str(n), "question": question, "golden_answers": [answer]},
            "hotpotqa": {"_id": str(n), "title": str(n), "text": f"After {n} comes {answer}."},
        }.get(data_set, {"problem": question, "answer": answer})


def hub_and_annotator(request):
    if request.body:
        return completion("In problems like this, search for the number before you answer.")
    commit, (name, *rest) = (
        "a" * 40,
        request.path.partition("?")[0].removeprefix("/api").split("/")[3:],
    )
    if not rest:
        subset = {"OpenR1": "all", "FlashRAG": "hotpotqa", "hotpotqa": "corpus"}
        folder = next(
            (folder for start, folder in subset.items() if name.startswith(start)), "data"
        )
        files = [{"rfilename": f"{folder}/{s}.jsonl"} for s in ("train", "test", "dev")]
        files = [{"rfilename": "data/math-00000-of-00001.jsonl"}] if "Skywork" in name else files
        files = [{"rfilename": "corpus/corpus-0.jsonl"}] if folder == "corpus" else files
        return 200, {"id": name, "sha": commit, "siblings": files}, {}
    content = "\n".join(map(json.dumps, rows_of(name, Path(rest[-1]).stem))).encode()
    return 200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}


@pytest.mark.parametrize("name", ["paper_direct_opd", "paper_w2s_opd"])
def test_the_authors_training_set_is_read_in_its_layout(name, tmp_path):
    [source] = load_recipe(recipes()[name]).data.train.values()
    rows = rows_of(source.hub.partition("/")[2], "train")
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    entries = source.model_copy(update={"hub": None, "file": str(file)}).entries()
    assert len(entries) == 8
    assert all(e.question == f"What is {int(e.answer) - 1} plus 1?" for e in entries)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arm", "curve"), PAPERS)
def test_a_shrunken_copy_runs(name, arm, curve, tmp_path):
    params = shrunken(params_of(name)) | {"backend": "local"}  # tests/served has the server
    params["probe"] |= {"problems": 2, "total_rollouts": 8}
    with serving(hub_and_annotator) as url:
        for entry in params["mined"].values():
            entry.get("annotator", {})["url"] = url
        hub = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hub")}
        workspace = Workspace.create(tmp_path / "workspace", params, **hub)
        workspace.repro()
    rows = workspace.json("reports/summary.json")["results"]
    assert {(row["name"], row["benchmark"]) for row in rows} >= {
        (student, benchmark)
        for student in params["students"]
        for benchmark in params["data"]["test"]
    }
    history = workspace.json(f"models/students/{arm}-0/training.json")["history"]
    assert any(step.get(curve) for step in history)
    for entry in params["mined"]:
        assert workspace.json(f"data/mined/{entry}/counts.json")["counts"]["kept"]
