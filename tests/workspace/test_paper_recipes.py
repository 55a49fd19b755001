"""The recipes at the papers' scale: checked as they are, and run as shrunken copies."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from ruamel.yaml import YAML
from stand_in import completion, serving
from workspaces import Workspace

from reflectory.workspace.checks import check_recipe
from reflectory.workspace.demands import Demands, describe_demands
from reflectory.workspace.scaffold import recipes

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
CAPS |= {"problems": 4}


@pytest.mark.parametrize("name", [name for name, *_ in PAPERS])
def test_it_is_checked_offline_and_fits_its_gpus(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    shutil.copyfile(recipes()[name], "params.yaml")
    demands = Demands(recipe := check_recipe())
    needs = [*map(demands.training_memory, recipe.arms().values()), demands.evaluation_memory()]
    assert all(10e9 < need < 80e9 for need in needs)
    assert "on each of 8 devices" in describe_demands(recipe)
    for model in recipe.models.values():
        [size] = (size for part, size in SIZES.items() if part in model.hub)
        assert model.parameter_count() / 1e9 == pytest.approx(size, abs=0.01)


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
    first = 100 * (split == "train") + 1000 * len(data_set)
    for n in range(first, first + 8):
        question, answer = f"What is {n} plus 1?", str(n + 1)
        failure = f"<think>Let me see.</think>Adding gives {n} + 1 = {n}. So it is \\boxed{{{n}}}."
        yield {
            "OpenR1-Math-220k": {
                **{"problem": question, "answer": answer, "generations": [failure]},
                **{"correctness_math_verify": [False], "is_reasoning_complete": [True]},
            },
            "DAPO-Math-17k-Processed": {"prompt": question, "solution": answer},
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
        subset = {"OpenR1": "all", "DAPO": "en", "FlashRAG": "hotpotqa", "hotpotqa": "corpus"}
        folder = next(
            (folder for start, folder in subset.items() if name.startswith(start)), "data"
        )
        files = [{"rfilename": f"{folder}/{s}.jsonl"} for s in ("train", "test", "dev")]
        files = [{"rfilename": "corpus/corpus-0.jsonl"}] if folder == "corpus" else files
        return 200, {"id": name, "sha": commit, "siblings": files}, {}
    content = "\n".join(map(json.dumps, rows_of(name, Path(rest[-1]).stem))).encode()
    return 200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arm", "curve"), PAPERS)
def test_a_shrunken_copy_runs(name, arm, curve, tmp_path):
    params = shrunken(YAML(typ="safe").load(recipes()[name]))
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
