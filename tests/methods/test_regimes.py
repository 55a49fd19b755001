"""Finding regimes in hidden states, and pruning by them."""

import catalogue
import numpy as np
import pytest
import tiny
import torch
from scripted import CUT, Script, in_turn, script_models

from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.generation.variants import save_variant
from reflectory.errors import ReflectoryError
from reflectory.evaluation.audits.base import AIDED, Auditing, Subject
from reflectory.evaluation.audits.regimes import RegimeStays
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.methods.asking import LocalWriter
from reflectory.methods.strategies.regime_pruning import RegimePruning
from reflectory.mining.regimes import RegimeMap, Regimes
from reflectory.mining.step_states import StepStates
from reflectory.mining.switching import Switching
from reflectory.mining.traces import write_traces
from reflectory.tasks.problems import Attempt, Problem


def planted(stay, count=60, length=30, size=3, seed=0):
    random, series, truths = np.random.default_rng(seed), [], []
    for _ in range(count):
        regimes = np.cumsum([random.integers(2), *(random.random(length - 1) > stay)]) % 2
        series.append((2 * regimes[:, None] - 1) + 0.2 * random.normal(size=(length, size)))
        truths.append(regimes)
    return series, truths


@pytest.mark.parametrize("stay", [0.9, 0.6])
def test_two_planted_regimes_are_recovered(stay):
    series, truths = planted(stay)
    found = Switching.fitted(series, 2, 10, seed=0)
    assert found.switches.diagonal() == pytest.approx([stay] * 2, abs=0.05)
    assert found.stays == pytest.approx(1 / (1 - found.switches.diagonal()))
    guesses = np.concatenate([found.posterior(one)[0].argmax(1) for one in series])
    assert abs((guesses == np.concatenate([own[1:] for own in truths])).mean() - 0.5) > 0.49


@pytest.mark.parametrize("seed", range(8))
def test_regimes_that_lie_in_one_place_are_told_apart_by_how_they_move(seed):
    random = np.random.default_rng(seed)
    angles = random.uniform(0, 2 * np.pi, (30, 20))
    angles[:15] = angles[:15, :1] + 0.002 * angles[:15]
    series = np.stack([np.cos(angles), np.sin(angles)], -1)
    found = Switching.fitted(series, 2, 5, seed)
    shares = np.array([found.posterior(one)[0][:, 0].mean() for one in series])
    assert abs(shares[:15].mean() - shares[15:].mean()) > 0.9


def test_the_audit_finds_lasting_regimes_and_none_where_order_means_nothing():
    def stays(stay):
        series = [torch.tensor(one).float() for one in planted(stay, 24, size=8)[0]]
        # On a circle, "stay" and "jump across" would explain two places as well as the places do.
        audit = RegimeStays(kind="regimes", regimes=2, dimensions=6)
        words = audit.finding("model", series).result.split()
        return float(words[3]), float(words[6])

    lasting, shuffled = stays(0.9)
    assert lasting > 2 * shuffled
    assert stays(0.5)[0] == pytest.approx(stays(0.5)[1], rel=0.3)


def test_the_audit_does_not_give_a_steered_arm_the_figures_of_its_weights_alone(tmp_path):
    save_variant(tmp_path, "steer", shift=[0.0], layer=1, step_ends=["."])
    given = Auditing([Subject("steered", [tmp_path])], tiny.InMemory(), Evaluation(), {})
    [finding] = RegimeStays(kind="regimes").run(given)
    assert finding.result == AIDED


@pytest.fixture
def pruning(tmp_path, monkeypatch):
    """At steps that say `good`, the hidden state holds still, and the answer will be right."""

    def states(reading, model, trace):
        steps = model.chat.decode(trace.reply).split(";")[:-1]
        noise = np.random.default_rng(trace.reply).normal(size=(len(steps), 32))
        return torch.tensor(noise[:1] + 0.01 * noise if "good" in steps[0] else noise).float()

    monkeypatch.setattr(StepStates, "at_step_ends", states)
    problem, model = Problem("How many?", "7"), tiny.model()
    texts = [
        (f"{word} {n};" * 20 + "Done.", word == "good")
        for word in ("good", "bad")
        for n in range(40)
    ]
    attempts = [Attempt(problem.id, "", "7", text, right, False, 1) for text, right in texts]
    write_traces(tmp_path / "traces", [problem] * len(texts), attempts, {})
    resources = tiny.InMemory(model=model, traces=tmp_path / "traces")
    keys = {"kind": "regimes", "traces": "traces", "model": "model", "regimes": 2}
    with pytest.raises(ReflectoryError, match="fewer `dimensions`"):
        Regimes(**keys, dimensions=400).run(resources, tmp_path)
    assert Regimes(**keys, dimensions=2).run(resources, tmp_path)["kept"] == 80
    return RegimePruning(regimes="regimes", samples=4, prefix_tokens=30).opened(tmp_path, resources)


def test_only_the_promising_half_is_finished_and_votes(pruning, tmp_path, monkeypatch):
    assert sorted(RegimeMap.read(tmp_path).successes) == pytest.approx([0, 1], abs=0.2)
    begun = (f"{word} 1;{word} 2;{word} 3;{CUT}" for word in ("bad", "good", "bad", "good"))
    seen = script_models(monkeypatch, in_turn(*begun, *["The answer is 7."] * 2))
    write = LocalWriter(LocalGenerator(tiny.model()))
    [attempt] = pruning.attempts(write, [Problem("How many?", "7")], Sampling(), 0)
    assert ["good" in prompt for prompt in seen[4:]] == [True, True]
    assert attempt.correct and [call.truncated for call in attempt.calls] == [True, False] * 2
    assert all(call.tokens for call in attempt.calls)  # what was pruned is paid for too
    with pytest.raises(ReflectoryError, match="needs a local model"):
        pruning.attempts(Script("7"), catalogue.questions(), Sampling(), 0)


def test_pruning_never_sees_the_reference(pruning, monkeypatch):
    def prompts(answer):
        begun = (f"{word} 1;{word} 2;{word} 3;{CUT}" for word in ("bad", "good", "bad", "good"))
        seen = script_models(monkeypatch, in_turn(*begun, *["The answer is 7."] * 2))
        write = LocalWriter(LocalGenerator(tiny.model()))
        pruning.attempts(write, [Problem("How many?", answer)], Sampling(), 0)
        return seen

    assert prompts("7") == prompts("9173")


def test_states_are_read_at_the_last_token_of_each_finished_step():
    from reflectory.engine.generation.reasoning_steps import as_reply
    from reflectory.mining.step_states import hidden_states

    model = tiny.model()
    trace = as_reply(model, Problem("Why?"), "a;bc;d")
    ends = [p for p, token in enumerate(trace.tokens) if model.chat.piece(token) == ";"]
    found = StepStates(layer=1, step_ends=(";",)).at_step_ends(model, trace)
    assert found.equal(hidden_states(model, trace, 1)[ends]) and len(ends) == 2
