"""Generation goes on with fewer rows when memory runs out, and samples the same."""

import gc
import weakref
from itertools import count

import catalogue
import decoding_cases as cases
import pytest
import tiny
import torch
from decoding_cases import PROMPTS, SAMPLING

from reflectory.engine.generation import sampler
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.variants import Steer, StopEarly
from reflectory.errors import ReflectoryError


def failing(at):
    """A hook or a function that runs out of memory at these of its calls."""
    calls = count()

    def fail(*_):
        if next(calls) in at:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    return fail


def fitting(model, most_rows):
    """More rows than these never fit. It returns the list of how many were tried."""
    tried = []

    def check(_, given):
        tried.append(len(given[0]))
        if tried[-1] > most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.network.lm_head.register_forward_pre_hook(check)
    return tried


def tokens_of(completions):
    return [(one.tokens, one.ending) for one in completions]


@pytest.mark.parametrize(("kind", "at"), [("llama", {0}), ("llama", {9, 20}), ("lfm2", {9})])
def test_episodes_go_on_without_repeating_a_step(kind, at, capsys):
    model, undisturbed, played = cases.model(kind), cases.Echoes(), cases.Echoes()
    expected = tiny.sample(model, PROMPTS, SAMPLING, 0, turn_handler=undisturbed.handler)
    model.layers()[1].register_forward_hook(failing(at))  # when half the cache has been written
    found = tiny.sample(model, PROMPTS, SAMPLING, 0, turn_handler=played.handler)
    assert tokens_of(found) == tokens_of(expected)
    assert sorted(played.steps) == sorted(undisturbed.steps)
    cases.assert_sampled_from(cases.network(kind), found)
    said = capsys.readouterr().err
    assert "5 replies at once, and goes on with 2" in said and said.count("goes on") == len(at)


@pytest.mark.parametrize("variant", [None, "steer", "early_stop"])
def test_a_failure_after_the_hook_changes_no_reply(variant, monkeypatch):
    model, choose, fail = cases.model("llama"), sampler.choose_tokens, failing({6})
    monkeypatch.setattr("reflectory.engine.generation.variants.candidates", lambda text: [text])
    monkeypatch.setattr(StopEarly, "_ends_sentence", lambda _, reply, __: len(reply) % 4 == 3)
    hooks = {
        None: lambda: None,
        "steer": lambda: Steer(model, [*range(32)], 1, [*"aeinost"]),
        "early_stop": lambda: StopEarly(model, 2),
    }
    expected = tiny.sample(model, PROMPTS, SAMPLING, 0, hook=hooks[variant]())
    monkeypatch.setattr(sampler, "choose_tokens", lambda *given: fail() or choose(*given))
    found = tiny.sample(model, PROMPTS, SAMPLING, 0, hook=hooks[variant]())
    assert model.most_decoding_tokens and tokens_of(found) == tokens_of(expected)


def test_later_calls_start_from_what_fitted_and_shorter_rows_get_more_room(capsys):
    model = cases.model("llama")
    tried = fitting(model, 2)
    tiny.sample(model, PROMPTS, SAMPLING, 0)
    assert max(tried) == 5 and "goes on with 2" in capsys.readouterr().err
    tried.clear()
    tiny.sample(model, PROMPTS, SAMPLING, 1)
    assert max(tried) == 2 and not capsys.readouterr().err
    tried.clear()
    tiny.sample(model, [[40]] * 8, Sampling(max_new_tokens=2), 1)
    assert tried[0] == 8


def test_the_failed_cache_is_freed_before_the_next_try():
    model, caches, alive = cases.model("llama"), [], []

    def watch(_, __, named):
        if hasattr(cache := named["attention_backend"], "capacity"):
            caches.append(weakref.ref(cache))
            alive.append(len({one() for one in caches} - {None}))

    model.network.model.register_forward_pre_hook(watch, with_kwargs=True)
    model.layers()[1].register_forward_hook(failing({4}))
    gc.disable()
    try:
        tiny.sample(model, PROMPTS, SAMPLING, 0)
    finally:
        gc.enable()
    assert model.most_decoding_tokens and max(alive) == 1


def test_a_single_row_that_does_not_fit_is_an_error():
    model = cases.model("llama")
    fitting(model, 0)
    with pytest.raises(ReflectoryError, match=r"single reply, of up to 35 tokens.*max_new_tokens"):
        tiny.sample(model, PROMPTS, SAMPLING, 0)
    assert model.most_decoding_tokens is None


def test_a_relay_starts_its_batch_over():
    def rollouts(at):
        student, teacher = catalogue.talker(), catalogue.talker(seed=1)
        objective = tiny.objective_of(catalogue.method("relay_opd"), student, teacher=teacher)
        teacher.layers()[1].register_forward_hook(failing(at))
        return student, [one.tokens for one in objective.collect(tiny.step_for(student))]

    student, found = rollouts({1})
    assert student.most_decoding_tokens and found == rollouts(())[1]
