"""Every method, as the host of every other: the pair takes a step, or validation says why not."""

import math

import catalogue
import pytest
from catalogue import NEED_EPISODES, SETTINGS, TRAINING, method
from pydantic import ValidationError

from reflectory.methods.arms import Arm
from reflectory.methods.attachment import Attachment
from reflectory.methods.base import all_methods, find_method
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.loop import Trainer

HOSTS = {name: {"name": name, **own} for name, own in SETTINGS.items()} | {
    "opd_sampled": {"name": "opd", "teacher": "teacher", "tokens": "sampled"},
    "gkd": {"name": "opd", "teacher": "teacher", "fixed_share": 0.5},
    "heuristic_retrieval": {"name": "heuristic_retrieval", "skills": "skills"},
    "cyclic_reflex": {"name": "cyclic_reflex"},
    "seal": {"name": "seal", "steering": "steering"},
    "early_stop": {"name": "early_stop"},
}
ATTACHMENTS = [name for name, kind in all_methods().items() if issubclass(kind, Attachment)]


def around(name, host):
    own = {k: v for k, v in HOSTS[name].items() if k in find_method(name).model_fields}
    return find_method(name).model_validate(own | {"host": host})


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    kinds = {True: catalogue.games(), False: catalogue.questions()}
    return {
        k: (p, catalogue.resources_for(p, tmp_path_factory.mktemp("m"))) for k, p in kinds.items()
    }


def takes_steps(chosen, material, folder):
    phases = chosen.phases(TRAINING.model_copy(update={"steps": 2, "max_new_tokens": 8}))
    trainer = Trainer(catalogue.talker(), phases, *material, 0, Checkpoints(folder))
    norms = [step.get("grad_norm", 0) for step in trainer.run().history[-2:]]
    return all(map(math.isfinite, norms)) and max(norms) > 0


@pytest.mark.parametrize("name", ATTACHMENTS)
@pytest.mark.parametrize("host", HOSTS)
def test_a_pair_trains_or_is_refused_with_the_reason(name, host, material, tmp_path):
    try:
        pair = around(name, HOSTS[host])
    except ValidationError as refusal:
        assert f"{name} cannot attach to {HOSTS[host]['name']}: it " in str(refusal)
    else:
        assert takes_steps(pair, material[host in NEED_EPISODES], tmp_path)


def test_a_whole_objective_refuses_every_host():
    for name in all_methods().keys() - ATTACHMENTS:
        for host in HOSTS.values():
            with pytest.raises(ValidationError, match=f"{name} is a whole objective"):
                around(name, host)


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
    assert takes_steps(stack, material[False], tmp_path)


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
