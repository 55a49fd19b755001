"""The games of `reflection_bench`, and the procedures of `journey`."""

import json
from collections import Counter
from statistics import fmean

import pytest
import tiny
from pydantic import ValidationError

from reflectory.engine.attempts import attempt_problems
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.seeding import random_stream
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.splits import read_benchmarks, read_split
from reflectory.tasks.environments.journey import FAILURE, TOOLS, Journey, JourneyEnv, score
from reflectory.tasks.environments.reflection_bench import (
    FEATURES,
    GAMES,
    PILES,
    ReflectionBench,
    ReflectionBenchEnv,
)
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.environments.settings import Environment, environment_of

SEEDS = range(60)


def play(game, choose, seed=0):
    """`choose` gets the trial, and all that the player has been told."""
    env = ReflectionBenchEnv(settings := ReflectionBench(game=game))
    told = [env.reset({"seed": seed})]
    for trial in settings.drawn(seed):
        told.append((result := env.step(choose(trial, told))).observation)
    assert result.done
    return result.reward


@pytest.mark.parametrize("arm", ["red", "blue"])
def test_one_arm_earns_exactly_half_in_meta_reversal(arm):
    assert {play("meta_reversal", lambda *_: arm, seed) for seed in SEEDS} == {0.5}


@pytest.mark.parametrize(
    ("game", "guessing"),
    {
        "reversal": 0.625,
        "meta_reversal": 0.5,
        "two_back": 0.5,
        "card_sorting": 1 / 3,
        "weather": 5 / 9,
        "gambling": 0.05,
    }.items(),
)
def test_what_the_best_choices_guesses_and_silence_earn(game, guessing):
    random = random_stream("guesses")
    assert play(game, lambda trial, _: max(trial.worth, key=trial.worth.get)) == 1
    assert play(game, lambda *_: "") == 0
    guessed = (play(game, lambda t, _: str(random.choice([*t.worth])), seed) for seed in SEEDS)
    assert fmean(guessed) == pytest.approx(guessing, abs=0.04)


def test_the_games_can_be_won_from_what_the_player_is_told():
    def two_back(_, told):
        letters = [text[-2] for text in told]
        return "yes" if letters[-3:-2] == letters[-1:] else "no"

    def shifts_after_a_miss(_, told):
        return ("red", "blue")[sum("did not pay" in text for text in told) % 2]

    def tries_the_next_rule(_, told):
        rule = sum(text.startswith("Wrong") for text in told) % 3
        return PILES[FEATURES[rule].index(told[-1].rstrip(".").split()[rule - 3])]

    assert {play("two_back", two_back, seed) for seed in SEEDS} == {1}
    assert fmean(play("reversal", shifts_after_a_miss, seed) for seed in SEEDS) > 0.72
    assert min(play("card_sorting", tries_the_next_rule, seed) for seed in SEEDS) >= 5 / 6


def test_outcomes_are_as_common_as_the_payoffs_say():
    def drawn(game):
        return [trial for seed in SEEDS for trial in ReflectionBench(game=game).drawn(seed)]

    def best(trial):
        return max(trial.worth, key=trial.worth.get)

    paid = fmean(trial.outcome[best(trial)] == "It paid." for trial in drawn("reversal"))
    foretold = fmean(best(trial) in trial.outcome["sun"] for trial in drawn("weather"))
    assert (paid, foretold) == pytest.approx((0.8, 0.9), abs=0.02)
    cards = [(t.worth[d], t.outcome[d]) for t in drawn("gambling")[1::2] for d in t.worth]
    for worth in (-30, -25, 25, 30):
        amounts = (text.rstrip(".").split() for own, text in cards if own == worth)
        assert fmean(int(w[3]) - int(w[6]) for w in amounts) == pytest.approx(worth, abs=15)


@pytest.mark.parametrize("game", GAMES)
def test_no_choice_is_best_in_every_episode(game):
    fixed = [*ReflectionBench(game=game).drawn(0)[0].worth]
    assert max(fmean(play(game, lambda *_, c=c: c, seed) for seed in SEEDS) for c in fixed) < 0.65


@pytest.mark.parametrize(
    ("reply", "choice"),
    {
        "Blue": "blue",
        "**Red.**": "red",
        "Red did not pay. I pull blue!": "blue",
        "Between red and blue, my choice: blue": "blue",
        "Red failed.\n\n**Blue**.\n": "blue",
        "Red did not pay, so I switch to blue": "blue",
        "The blue arm, please": "blue",
        "red or blue": None,
        "I am bored.": None,
    }.items(),
)
def test_a_reply_must_end_on_one_choice(reply, choice):
    env = ReflectionBenchEnv(settings := ReflectionBench(game="meta_reversal"))
    env.reset({"seed": 0})
    result = env.step(reply)
    assert result.invalid == (choice is None)
    assert result.reward == settings.drawn(0)[0].worth.get(choice, 0) / 40


def test_limits_make_room_for_a_whole_episode_unless_they_are_set():
    long = Environment(name="reflection_bench", options={"game": "gambling"})
    assert (long.max_turns, long.token_limit(64)) == (100, 8448)
    for one in (long, Environment(name="reflection_bench", options={"trials": 4}, max_turns=10)):
        assert environment_of(one.stored).model_dump() == one.model_dump()
    tight = Environment(name="reflection_bench", max_episode_tokens=2048)
    assert environment_of(tight.stored).token_limit(4096) == 2048
    assert Environment(name="journey", options={"steps": 10}).max_turns == 11
    with pytest.raises(ValidationError, match="needs `max_turns: 40`"):
        Environment(name="reflection_bench", max_turns=10)


def test_right_calls_earn_their_share_of_right_arguments_and_another_order_nothing():
    expected = [("a", {"x": "1", "y": "2"}), ("b", {"x": "1", "z": "3"})]
    assert score([expected[0], ("b", {"x": "1", "z": "4"})], expected) == 0.75
    assert score(expected[::-1], expected) == score(expected[:1], expected) == 0


def journeyed(settings, seed, actions):
    env = JourneyEnv(settings)
    env.reset({"seed": seed})
    return [env.step(action) for action in actions][-1].reward


@pytest.mark.parametrize("steps", [2, 5, 10])
def test_a_demonstration_earns_everything_and_with_a_call_more_or_less_nothing(steps):
    refused = json.dumps({"name": "track_order", "arguments": {}})
    for seed in SEEDS:
        *calls, last = (settings := Journey(steps=steps)).demonstration(seed)[::2]
        assert journeyed(settings, seed, [*calls, last]) == 1
        assert journeyed(settings, seed, [refused, *calls, last]) == 1
        assert journeyed(settings, seed, [*calls[:-1], last]) == 0
        assert journeyed(settings, seed, [*calls, calls[-1], last]) == 0


@pytest.mark.parametrize("agent", ["static", "dynamic"])
def test_an_agent_that_reads_only_its_messages_can_follow_the_procedure(agent):
    endings = Counter()
    for seed in SEEDS:
        env, tool = JourneyEnv(Journey(agent=agent)), "find_account"
        opening = env.reset({"seed": seed})
        assert ("After find_account" in opening) == (agent == "static")
        known = dict(pair.split() for pair in opening.rstrip(".").split(": ")[-1].split(", "))
        while tool in TOOLS and (detail := TOOLS[tool][0]) in known:
            arguments = {name: known[name] for name in ("account", detail) if name in known}
            said = env.step(json.dumps({"name": tool, "arguments": arguments})).observation
            if said == FAILURE:
                tool = FAILURE
                break
            words = said.replace(".", "").split()
            known.setdefault("account", words[5] if tool == "find_account" else None)
            if agent == "static":
                rule = opening.split(f"After {tool}:")[1].split(f"If {words[1]},")[1]
                words = rule.split(".")[0].split()
            tool = words[-1]
        endings["missing" if tool in TOOLS else tool] += 1
        assert env.step("Goodbye.").reward == 1
    assert len(endings) == 3 and min(endings.values()) >= 10


@pytest.mark.parametrize("name", ["journey", "reflection_bench"])
def test_they_are_curated_played_and_judged_by_their_score(name, tmp_path):
    options = {"trials": 3} if name == "reflection_bench" else {}
    source = {"environment": {"name": name, "options": options}, "problems": 6}
    curate(DataSettings.model_validate({"train": {"it": source}, "test": {"it": source}}), tmp_path)
    train, test = read_split(tmp_path, "train"), read_benchmarks(tmp_path)["it"]
    assert len({problem.seed for problem in [*train, *test]}) == 12
    if name == "journey":
        *earlier, last = train[0].dialogue[::2]
        assert Session(train[0], earlier).step(last).reward == 1
    generator = LocalGenerator(tiny.model(max_position_embeddings=8192))
    [attempt] = attempt_problems(generator, test[:1], Sampling(max_new_tokens=4), seed=0)
    assert (attempt.measure, attempt.score) == ("score", 0)
