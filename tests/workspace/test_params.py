import re
from pathlib import Path

import pytest
import tiny
from ruamel.yaml import YAML
from workspaces import Workspace, checked, command, smoke_params

from reflectory.engine.loading.pretrained import save_folder
from reflectory.errors import ReflectoryError
from reflectory.workspace.config.params import OPTIONAL_BLOCKS, OPTIONAL_LAYERS, read_params
from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.dependencies.stage_inputs import essential
from reflectory.workspace.dependencies.user_files import named_paths, user_files
from reflectory.workspace.dvc_repo import stage_graph
from reflectory.workspace.scaffold import create_workspace, recipes
from reflectory.workspace.scheduling.devices import gpus_wanted
from reflectory.workspace.stages.report_inputs import gather_probes
from reflectory.workspace.tracking.tracker import legal_name

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.mark.parametrize("recipe", recipes())
def test_shipped_recipes_are_valid(recipe):
    assert load_recipe(recipes()[recipe]).students


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("models.tiny.config.hidden_act", "foo", "its config makes no causal language model"),
        ("chat.template_options", {"tokenize": True}, "'tokenize' is not a template variable"),
        ("chat.template_options", {"enable_thinking": "no"}, "Write true or false"),
        ("evaluation.max_new_tokens", 10**6, "leaves no room for a prompt"),
        ("precision", "fp8", "precision: Input should be 'fp32' or 'bf16'"),
        ("students.direct.compute", {"strategy": "fsdp2"}, "needs more than one process"),
        ("teachers.weak.adapter", {"merge": False}, "its adapter must be merged"),
        (
            "students.direct.method",
            {"name": "w2s_opd", "contrasts": [{"teacher": "weak", "domains": ["arithmetc"]}]},
            "contrasts.0.domains: no training source has the domain 'arithmetc'. Did you mean",
        ),
        (
            "students.direct.method",
            {"name": "opd", "teacher": "weak", "tokens": "top_k", "top_k": 1},
            "the loss is always 0",
        ),
        ("studnets", {}, "top level: unknown key 'studnets'. Did you mean 'students'?"),
        (
            "students.direct.training.learning_rat",
            1,
            "students.direct.training: unknown key 'learning_rat'",
        ),
        (
            "students.direct.method.teacher",
            "waek",
            "students.direct.method.teacher: there is no teacher named 'waek'. Did you mean 'weak'",
        ),
        ("students.direct.method", "direct_opd", "students.direct.method: `teacher` is missing"),
        ("students.direct.method", "gpro", "there is no method 'gpro'. Did you mean 'grpo'?"),
        (
            "students.direct.training.steps",
            0,
            "students.direct.training.steps: Input should be greater than 0",
        ),
        ("students.direct.training.steps", True, "`steps` cannot be true"),
        ("students.direct.training", None, "set either both `method` and `training`"),
        (
            "students.reflective.method.negatives",
            "lessons",
            "no `mined` entry of kind golden_negatives named 'lessons'",
        ),
        ("students.reflective.method.host", "sft", "sft: it has no place for a golden negative"),
        (
            "students.reflective.method.prompt",
            "{question}",
            "students.reflective.method.prompt: the wording must contain {attempt}",
        ),
        (
            "students.direct.method",
            {"name": "opd", "teacher": "weak", "tokens": "sampled", "divergence": "jsd"},
            "only the reverse KL",
        ),
        (
            "students.direct.method",
            {"name": "opd", "teacher": "weak", "top_k": 4},
            "`top_k` has no effect",
        ),
        (
            "teachers.weak.start",
            "weak",
            "teachers.weak.start: `teachers` can read only the layers above",
        ),
        ("teachers.weak", {"before": "tiny"}, "teachers.weak: `after` is missing"),
        ("teachers.weak.method.rollouts", 1, "teachers.weak.method.rollouts: "),
        ("teachers.tiny", {"before": "tiny", "after": "tiny"}, "also used in `models`"),
        ("teachers", None, "nothing after it. Delete that line, or write `teachers: {}`"),
        ("teachers", [], "teachers: must be a map"),
        ("evaluation", False, "`evaluation` cannot be false"),
        ("students", {"my.arm": {}}, "students.my.arm: a name is"),
        ("mined.lessons.annotator", None, "mined.lessons.annotator: "),
        ("mined.lessons.kind", "skill", "mined.lessons: "),
        ("seeds", 3, "seeds: must be a list"),
        ("seeds", [1, 1], "each seed may appear only once"),
        ("data.validation_problems", 0, "students.direct.validation: there are no problems"),
        (
            "data.train.arithmetic",
            {"file": "gone.jsonl"},
            "data.train.arithmetic.file: there is no file 'gone.jsonl'",
        ),
        ("data.test.arithmetic.grader", "gone.py:f", "arithmetic.grader: Cannot load the grader"),
        ("data.test.arithmetic.grader", "exakt", "Did you mean 'exact'"),
        ("data.train.arithmetic.weight", 0, "weight: Input should be greater than 0"),
        ("traces.attempts.model", {"url": "http://localhost"}, "model: `name` is missing"),
        ("students.direct.pass_rates", "lessons", "no `mined` entry of kind pass_rates"),
        ("models.tiny", {"folder": "gone"}, "models.tiny.folder: 'gone' is not a folder"),
        (
            "models.tiny.config.hiden_size",
            8,
            "models.tiny: its config cannot be used: llama has no 'hiden_size'",
        ),
        ("evaluation.temperature", 0, "greedy samples are all alike"),
        ("schedule", {"cron": "daily"}, "schedule: 'daily' is not a cron line"),
        ("models.tiny", {"hub": "a/b", "vocabulary": 300}, "`vocabulary` has no effect"),
        ("models.tiny.shape", {"model_type": "llama"}, "`shape` has no effect without `hub`"),
        ("data.test.arithmetic.decimal", "comma", "`decimal` has no effect without `file`"),
        ("data.test.arithmetic", {"hub": "a/b", "max_operations": 1}, "without `generator`"),
        ("data.test.arithmetic.grader", {"prompt": "{response}"}, "without `name: judge`"),
        ("teachers.weak.pass_rates", "lessons", "unknown key 'pass_rates'"),
        ("students.direct.method", "mine.py", "name the class too, as in mine.py:MyMethod"),
        ("students.direct.method.teacher", "tiny", "It takes an entry of `teachers`"),
        ("students.direct.start", "hindsight", "give it more `phases`"),
        (
            "students.hinted",
            {
                "start": "tiny",
                "method": {
                    "name": "hinting",
                    "reader": {"url": "http://localhost/v1", "name": "m"},
                },
            },
            "tests no endpoint",
        ),
        ("format", 2, "has format 2"),
    ],
)
def test_a_mistake_is_refused_by_name(key, value, message):
    with pytest.raises(ReflectoryError, match=re.escape(message)):
        checked(**{key: value})


def test_traces_on_the_test_set_are_refused_before_anything_runs(public_data):
    stored = {"file": str(public_data / "gsm8k/example_model_solutions.jsonl")}
    assert checked(**{"traces.stored": stored})
    with pytest.raises(
        ReflectoryError, match=r"traces\.stored, against data\.test\.gsm.*contaminate"
    ):
        checked(
            **{
                "traces.stored": stored,
                "data.test.gsm": {"file": str(public_data / "gsm8k/test.jsonl")},
            }
        )


@pytest.mark.parametrize(("given", "rate"), [({}, 1e-5), ({"learning_rate": 1e-6}, 1e-6)])
def test_a_warm_start_has_the_default_rate_of_imitation(given, rate):
    recipe = checked(**{"models.tiny.warm_start": {"steps": 1, **given}})
    assert recipe.models["tiny"].warm_start.learning_rate == rate


def test_one_key_of_a_nested_block_keeps_the_defaults_of_the_others():
    method = checked().students["hindsight"].method
    partly = type(method)(skills="lessons", analyser_training={"steps": 3}).analyser_training
    assert (partly.steps, partly.learning_rate) == (3, 1e-5)
    partly = type(method)(skills="lessons", analyser_training={"epochs": 2}).analyser_training
    assert (partly.steps, partly.epochs, partly.learning_rate) == (None, 2, 1e-5)


def test_a_sweep_reaches_every_kind_of_file_outside_its_workspace():
    world = {"name": "gymnasium", "options": {"make": "../w.py:W", "games": "../*.z8"}}
    params = smoke_params() | {"students": {"a": {"phases": [{"method": "../m.py:M"}]}}}
    params["data"]["train"]["arithmetic"] |= {"environment": world, "grader": "../g.py:f"}
    found = {block[key] for block, key in named_paths(params)}
    assert found == {"../w.py:W", "../*.z8", "../m.py:M", "../g.py:f"}


def test_a_block_that_is_left_out_bare_or_empty_means_the_same():
    blocks = "chat", "probe", "evaluation", "checkpoints", "logging", "claims"
    least = YAML().load(recipes()["minimal"])
    least = {key: least[key] for key in ("seeds", "data", "models")}
    create_workspace(Path(), "minimal")
    found = []
    for more in ({}, dict.fromkeys(blocks), {key: {} for key in (*blocks, *OPTIONAL_LAYERS)}):
        Workspace(Path()).write_params(least | more)
        hashed = [essential(read_params(), key) for key in (*OPTIONAL_BLOCKS, *OPTIONAL_LAYERS)]
        found.append((load_recipe().model_dump(), hashed, stage_graph(Path())))
    assert found[0] == found[1] == found[2]
    assert [stage for stage in found[0][2] if "@" in stage] == [
        "prepare@small",
        "evaluate_start@small",
    ]


def test_a_bare_key_within_a_block_means_its_default():
    bare = {"students.direct.compute": None, "traces.attempts.sampling": None}
    empty = {key: {} for key in bare}
    assert checked(**bare).model_dump() == checked(**empty).model_dump()
    held_out = {"data.test": None, "data.held_out_problems": 9}
    assert checked(**held_out).data.test == {} and user_files(read_params())["data"] == []


def test_probes_can_be_switched_off_and_then_reserve_no_gpu():
    assert checked(probe=True).probe == checked(probe={}).probe
    assert gpus_wanted("probe@direct", 1, read_params()) == 1
    assert checked(probe=False).probe is False and gather_probes(load_recipe()) == {}
    assert [gpus_wanted(s, 1, read_params()) for s in ("probe@direct", "teach@weak")] == [0, 1]
    assert "Probes are switched off" in command("probe")
    with pytest.raises(ReflectoryError, match=r"probe: unknown key 'problem'.*'problems'\?$"):
        checked(probe={"problem": 3})


def test_a_teachers_tokenizer_is_checked_against_the_method_without_its_weights():
    for name, size in {"a": 300, "b": 300, "c": 280}.items():
        save_folder(tiny.network(), tiny.new_tokenizer(size), Path(name))
        Path(name, "model.safetensors").unlink()
    models = {"tiny": {"folder": "a"}, "same": {"folder": "b"}, "other": {"folder": "c"}}
    recipe = checked(**{"models": models, "teachers.weak": {"before": "tiny", "after": "same"}})
    folders = {name: str(path) for name, path in recipe.reads(recipe.students["direct"]).items()}
    assert folders == {
        "tiny": "models/start/tiny",
        "weak": "models/start/same",
        "weak.before": "models/start/tiny",
    }
    with pytest.raises(ReflectoryError, match=r"direct\.method\.teacher: the two models of 'weak'"):
        checked(**{"models": models, "teachers.weak": {"before": "other", "after": "same"}})
    other_family = {"models": models, "teachers.weak.start": "other"}
    checked(**other_family)
    with pytest.raises(ReflectoryError, match=r"direct\.method\.teacher: .* rules out `top_k`"):
        checked(**other_family, **{"students.direct.method.top_k": 4})


def test_tokenizers_that_are_yet_to_be_learnt_are_compared_by_their_settings():
    small = smoke_params()["models"]["tiny"] | {"vocabulary": 300}
    other_family = {"models.small": small, "teachers.weak.start": "small"}
    checked(**other_family, **{"students.direct.method": {"name": "opd", "teacher": "weak"}})
    method = {"name": "entropy_opd", "teacher": "weak"}
    with pytest.raises(ReflectoryError, match=r"host\.teacher: .* rules out `entropy_opd`. Choose"):
        checked(**other_family, **{"students.direct.method": method})
    with pytest.raises(ReflectoryError, match="`space_tokens` has no effect without a `corpus`"):
        checked(**{"models.tiny.space_tokens": True})


def test_params_are_read_as_dvc_reads_them():
    Path("params.yaml").write_text("\ufeffa: 1e-5\r\nb: no\r\nc: 010\r\n")
    assert [read_params()[key] for key in "abc"] == [1e-5, "no", 10]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a: 1\na: 2", "duplicate key"),
        (b"a: [", "not valid YAML"),
        (b"", "must be a map"),
        ("a: 1".encode("utf-16"), "not UTF-8"),
        (b"a: &a [*a]", "expands to more than"),
    ],
)
def test_broken_yaml_is_refused(content, cause):
    Path("params.yaml").write_bytes(content)
    with pytest.raises(ReflectoryError, match=cause):
        read_params()


@pytest.mark.parametrize(
    ("given", "legal"), [("pass@1", "pass_at_1"), ("kl(s|t)", "kl_s_t_"), ("a//b", "a/_/b")]
)
def test_names_are_made_legal_for_mlflow(given, legal):
    assert legal_name(given) == legal
