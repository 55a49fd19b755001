"""What `reflectory check` expects a recipe to need."""

import pytest
import tiny
from workspaces import checked

from reflectory.workspace.cli.demands import Demands
from reflectory.workspace.cli.estimates import disk_need

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def test_the_token_estimate_counts_rollouts_turns_and_budgets():
    def tokens(arm, **changes):
        return Demands(recipe := checked(**changes)).sampled_tokens(recipe.students[arm])

    a_step = 4 * 8 * 44
    assert tokens("reflective") == tokens("hindsight") == 24 * a_step
    assert tokens("reflective", **{"students.reflective.training.token_budget": 99}) == 99 + a_step
    world = {"data.train.arithmetic.environment": {"name": "calculator", "max_turns": 3}}
    assert tokens("reflective", **world) == 3 * 24 * a_step


def test_the_flop_estimate_stops_at_a_budget_which_also_sets_the_steps():
    def estimates(arm, **training):
        recipe = checked(**{f"students.{arm}.training.{k}": v for k, v in training.items()})
        demands, student = Demands(recipe), recipe.students[arm]
        return demands.flops(student), demands.sampled_tokens(student)

    a_token = 2 + 2 + 6  # to sample it, to score it under the start, and to train on it
    a_step = 4 * (200 + 8 * 44) * a_token * checked().models["tiny"].parameter_count()
    assert estimates("reflective")[0] == 24 * a_step
    assert estimates("reflective", flop_budget=50 * a_step)[0] == 24 * a_step
    alone = estimates("reflective", flop_budget=50 * a_step, steps=None)
    assert alone == (50 * a_step, 50 * 4 * 8 * 44)


def test_the_memory_estimate_follows_what_saves_memory():
    def need(**arm):
        recipe = checked(**{f"students.direct.{key}": value for key, value in arm.items()})
        return Demands(recipe).training_memory(recipe.students["direct"])

    size = checked().models["tiny"].parameter_count()
    assert need() - need(compute={"frozen_views": "cpu"}) == 2 * 4 * size
    assert need(compute={"activation_checkpointing": True}) < need()
    assert need() - need(adapter={}) >= (16 + 4) * size
    whole, sharded = (need(compute={"processes": 4, "strategy": s}) for s in ("ddp", "fsdp2"))
    assert whole - sharded == 12 * size


def test_the_disk_estimate_counts_each_model_and_seed():
    recipe = checked(seeds=[0, 1])
    size = recipe.models["tiny"].load(tiny.generate_problems(200, 0, False))[0].num_parameters()
    assert disk_need(recipe)[:2] == (4 * size * (1 + 1 + 3 * 2), 3 * 16 * size)
