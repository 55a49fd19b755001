"""Every method, as the host of every other: the pair changes training, or is refused."""

import itertools
import math
from functools import cache, partial

import catalogue
import pytest
from catalogue import NEED_EPISODES, SETTINGS, TRAINING, method
from pydantic import ValidationError

from reflectory.methods.arms import Arm
from reflectory.methods.attachment import Attachment
from reflectory.methods.base import all_methods, find_method
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.trainer import Trainer

UNTRAINED = {
    "heuristic_retrieval": {"name": "heuristic_retrieval", "skills": "skills"},
    "cyclic_reflex": {"name": "cyclic_reflex"},
    "seal": {"name": "seal", "steering": "steering"},
    "mid_steer": {"name": "mid_steer", "steering": "steering"},
    "early_stop": {"name": "early_stop"},
}
HOSTS = {name: {"name": name, **own} for name, own in SETTINGS.items()} | {
    "opd_sampled": {"name": "opd", "teacher": "teacher", "tokens": "sampled"},
    "gkd": {"name": "opd", "teacher": "teacher", "fixed_share": 0.5},
    **UNTRAINED,
}
ATTACHMENTS = [name for name, kind in all_methods().items() if issubclass(kind, Attachment)]

WITH_A_WORLD = {"dream_gym", "ds_world", "imagine_then_plan"}
ONE_OBJECTIVE = HOSTS.keys() - {"copd", "heal", "pre_dpo", *WITH_A_WORLD, *UNTRAINED}
RELATIVES_OF_GRPO = {"grpo", "dr_grpo", "rloo", "gspo", "cispo", "maxrl", "luffy"}
RELATIVES_OF_GRPO |= {"tgpo", "distilled_rl", "ovd", "srpo", "drim"}
# On their usual host, these are `opd` on the sampled token with something more.
SAMPLED = {"opd_sampled", "mopd", "entropy_opd", "regulated_opd", "reopold"}
UNGRADED = {"relay_opd", "adwin"}
ON_FULL_OPD = {"opd", "cold_start", "teacher_aligned"}
WITHOUT_ONE_TEACHER = {"direct_opd", "w2s_opd", "mad_opd"}
WRITTEN_REWARDS = {*SAMPLED, *UNGRADED, "uni_opd", "re_opd", "future_bridge"}
ALLOWED = {
    "adwin": SAMPLED | UNGRADED | ON_FULL_OPD | WITHOUT_ONE_TEACHER | {"sdft"},
    "cold_start": ONE_OBJECTIVE,
    "entropy_opd": {*WRITTEN_REWARDS, *ON_FULL_OPD, "gkd", "sdft"},
    "loss_smoothing": ONE_OBJECTIVE,
    "pilot_commit": {*RELATIVES_OF_GRPO, *SAMPLED, *ON_FULL_OPD, *WITHOUT_ONE_TEACHER}
    | {"reflect_rl", "seed", "turnsight", "step_opsd", "pats", "uni_opd", "loss_smoothing", "sdft"}
    | {"ode"},
    "reflect_rl": {*RELATIVES_OF_GRPO, *SAMPLED, *UNGRADED, *ON_FULL_OPD}
    | {"dapo", "webseer", "gkd", "uni_opd", "pilot_commit", "loss_smoothing"},
    "regulated_opd": {*WRITTEN_REWARDS, "direct_opd"},
    "relay_opd": SAMPLED | UNGRADED | ON_FULL_OPD | {"sdft"},
    "reopold": WRITTEN_REWARDS,
    "teacher_aligned": ONE_OBJECTIVE
    - {"sft", "sdft", "re_opd", "teacher_aligned", "gkd", "ode", *catalogue.ON_PAIRS},
    "uni_opd": {*SAMPLED, "uni_opd"},
}
# Settings that act in the first step, even on a host that is the same attachment.
STRONGER = {
    "adwin": {"shortest": 1, "threshold": -1},
    "reflect_rl": {"share_high": 1},
    "relay_opd": {
        "stretches": 1,
        "trigger_top_k": 1,
        "words": [*"abcdefghijklmnopqrstuvwxyz0123456789"],
    },
    "reopold": {"transition_at": 0},
    "uni_opd": {"margin": 50},
}


def around(name, host, **changes):
    own = {k: v for k, v in HOSTS[name].items() if k in find_method(name).model_fields}
    return find_method(name).model_validate(own | changes | {"host": host})


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    kinds = {True: catalogue.games(), False: catalogue.questions()}
    return {
        k: (p, catalogue.resources_for(p, tmp_path_factory.mktemp("m"))) for k, p in kinds.items()
    }


def gradient_norm(chosen, material, folder, steps):
    """In the last of so many steps."""
    short = {"steps": steps, "prompts_per_step": 4, "max_new_tokens": 6}
    phases = chosen.phases(TRAINING.model_copy(update=short))
    trainer = Trainer(catalogue.talker(), phases, *material, 0, Checkpoints(folder))
    return trainer.run().history[-1].get("grad_norm", 0)


@pytest.mark.parametrize("name", ATTACHMENTS)
def test_an_attachment_takes_just_these_hosts_and_tells_the_others_why_not(name):
    allowed = set()
    for host, settings in HOSTS.items():
        try:
            around(name, settings)
        except ValidationError as refusal:
            assert f"{name} cannot attach to {settings['name']}: it " in str(refusal)
        else:
            allowed.add(host)
    assert allowed == ALLOWED[name]


@pytest.mark.parametrize("host", sorted(ONE_OBJECTIVE))
def test_every_attachment_changes_its_hosts_gradient(host, material, tmp_path):
    def norm(chosen, steps):
        folder = tmp_path / str(next(runs))
        return gradient_norm(chosen, material[host in NEED_EPISODES], folder, steps)

    runs = itertools.count()
    alone = cache(partial(norm, find_method(HOSTS[host]["name"]).model_validate(HOSTS[host])))
    for name in (name for name in ATTACHMENTS if host in ALLOWED[name]):
        steps = 2 if "loss_smoothing" in (name, host) else 1  # in the first, its host has no weight
        together = norm(around(name, HOSTS[host], **STRONGER.get(name, {})), steps)
        assert 0 < together < math.inf, name
        assert together != pytest.approx(alone(steps), rel=1e-4), name


def test_a_whole_objective_refuses_every_host():
    for name in all_methods().keys() - ATTACHMENTS:
        for host in HOSTS.values():
            with pytest.raises(ValidationError, match=f"{name} is a whole objective"):
                find_method(name).model_validate({"name": name, "host": host})


@pytest.mark.parametrize(
    "names",
    [
        ("pilot_commit", "regulated_opd", "direct_opd"),
        ("regulated_opd", "pilot_commit", "direct_opd"),
        ("reflect_rl", "mopd"),
        ("adwin", "relay_opd", "entropy_opd", "reflect_rl", "mopd"),
    ],
)
def test_stacks_that_no_paper_has(names, material, tmp_path):
    stack = HOSTS[names[-1]]
    for name in reversed(names[:-1]):
        stack = around(name, stack)
    assert 0 < gradient_norm(stack, material[False], tmp_path, steps=2) < math.inf


def test_the_usual_hosts_keys_may_stand_beside_an_attachments_own():
    host = method("reopold", rollouts=7).host
    assert (host.name, host.teacher, host.tokens, host.rollouts) == ("opd", "teacher", "sampled", 7)
    with pytest.raises(ValidationError, match=r"unknown key 'floor_mi'.*floor_mix"):
        method("reopold", floor_mi=0.1)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"method": "loss_smoothing"}, "needs an earlier phase"),
        ({"method": HOSTS["copd"], "adapter": {}}, "adapters cannot be merged"),
        ({"method": HOSTS["pre_dpo"], "validation": {"keep": "best"}}, "several models in turn"),
    ],
)
def test_an_arm_that_cannot_work_is_refused(settings, reason):
    with pytest.raises(ValidationError, match=reason):
        Arm(start="model", training=TRAINING, **settings)
