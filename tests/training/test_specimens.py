import math

import pytest
import tiny

from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.distillation.opd import Opd
from reflectory.tasks.prompts import Context
from reflectory.training.batch import Batch
from reflectory.training.specimens import select_samples


def specimens(method, trajectories):
    policy = tiny.constant_model([0.5, 0.25, 0.25])
    objective = tiny.objective_of(method, policy, t=tiny.constant_model([0.25, 0.5, 0.25]))
    batch = Batch(tiny.step_for(policy), trajectories)
    return select_samples(batch, [term(batch) for term in objective.terms])


def test_each_token_shows_the_teachers_log_ratio():
    reply = tiny.wrote([0, 1, 2], [math.log(p) for p in (0.5, 0.25, 0.25)])
    [shown] = specimens(Opd(teacher="t"), [reply])
    assert shown["pieces"] == ["a", " b", " c"]
    assert shown["signals"] == {"divergence": [-0.693, 0.693, 0]}


def test_the_strongest_right_and_wrong_rollouts_are_shown_with_their_context():
    tied = [tiny.wrote([1], [0], group=0, reward=0.0)] * 2
    right, wrong = (tiny.wrote([0], [0], group=1, reward=reward) for reward in (1.0, 0.0))
    request = wrong.request.showing("policy", Context("a ", "b b", ""))
    shown = specimens(Grpo(std="population"), [*tied, right, tiny.replace(wrong, request=request)])
    assert [(s["reward"], s["contexts"], s["signals"]["policy"]) for s in shown] == [
        (1, {}, [1]),
        (0, {"policy": "b b"}, [-1]),
        (0, {}, [0]),
    ]


@pytest.mark.parametrize("text", ["Ben has 12 pens.", "naïve 数学 🙂 ok"])
def test_pieces_add_up_to_the_text_and_split_no_character(text):
    chat = tiny.model().chat
    pieces = chat.pieces(tokens := chat.reply(text))
    assert len(pieces) == len(tokens) and "".join(pieces) == f"{text}<|end|>"
