"""World models, and the methods that train in one or look ahead with one."""

import re
from dataclasses import astuple, replace
from functools import partial
from types import SimpleNamespace

import catalogue
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scripted import CUT, in_turn, roles, script_models, solved

import reflectory
from reflectory.engine.attempts import roll_out
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.generation.simulation import simulate
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.spending import SPENT
from reflectory.engine.trajectory import POLICY, Author, Ending, Request
from reflectory.errors import ReflectoryError
from reflectory.evaluation.report.simulators import steps_taken
from reflectory.methods import depth_labels
from reflectory.methods.depth_labels import best_depth, with_best_depths
from reflectory.methods.strategies.lookahead import Lookahead
from reflectory.methods.world_model import Similar, WorldModel, WorldWording
from reflectory.methods.worlds.dream_gym import DreamGym, values_of
from reflectory.methods.worlds.ds_world import DsWorld
from reflectory.methods.worlds.imagine_then_plan import ImagineThenPlan
from reflectory.mining.traces import write_traces
from reflectory.mining.transitions import Transition, Transitions, read_transitions, transitions_of
from reflectory.seeding import derive_seed
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.environments.crafting import Crafting, CraftingEnv, Quest, rules
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.problems import Attempt, Problem
from reflectory.training.objective import Setup
from reflectory.training.rollouts import demonstrated

QUESTS = reflectory.load_problems(
    environment={"name": "crafting", "options": {"spare_turns": 1}}, problems=12
)
SAMPLING = Sampling(max_new_tokens=40)
WORDING = {"transitions": "transitions", "world_prompt": "WORLD {question}|{history}|{action}|"}


def crafting_world(prompt):
    """Plays a sloppy agent or, asked as a world model, copies the real environment."""
    if asked := re.search(r"WORLD (.*)\|(.*)\|(.*)\|<", prompt, re.S):
        env = CraftingEnv(Crafting(spare_turns=1))
        env.reset({"question": asked[1]})
        for action in [*asked[2].splitlines()[::2], asked[3]]:
            result = env.step(action)
        return f"{result.observation} {f'SCORE {result.reward} END' * result.done}"
    quest = Quest.read(re.search(r"have .*? want \w+", prompt)[0])
    plan = Quest(quest.held | {*re.findall(r"got (\w+)", prompt)}, quest.target).plan
    return " ".join(["mix", *rules()[plan[0]]]) if derive_seed(prompt) % 3 else "mix nothing"


def simulated(method, problems=QUESTS):
    model = tiny.model()
    respond = partial(method.respond, WorldModel(model, method, SAMPLING))
    return assign_rewards(
        simulate(LocalGenerator(model), [*map(Request, problems)], SAMPLING, 0, respond)
    )


def test_a_world_model_that_copies_the_environment_gives_its_episodes_without_it(
    monkeypatch,
):
    script_models(monkeypatch, crafting_world)
    before = SPENT.copy()
    real = roll_out(LocalGenerator(tiny.model()), [*map(Request, QUESTS)], SAMPLING, 0)
    turns = sum(len(t.dialogue) // 2 for t in real)
    assert (SPENT - before)["steps/real"] == turns
    monkeypatch.setattr(Session, "step", None)
    before, dreamt = SPENT.copy(), simulated(DreamGym(**WORDING))
    for name in ("reward", "dialogue", "tokens", "authors", "turns", "ending"):
        assert [getattr(t, name) for t in dreamt] == [getattr(t, name) for t in real]
    assert {t.reward for t in real} == {0, 1}
    assert ((SPENT - before)["steps/simulated"], (SPENT - before)["steps/real"]) == (turns, 0)


@pytest.mark.parametrize("said", [f"got iron{CUT}", "got iron SCORE 7 END", "got iron SCORE 1e"])
def test_a_prediction_that_cannot_be_read_fails_its_episode(said, monkeypatch):
    script_models(monkeypatch, in_turn("mix ore", said))
    [episode] = simulated(DreamGym(**WORDING), QUESTS[:1])
    assert episode.ending is Ending.ENVIRONMENT_FAILED and episode.grading_fault


@given(st.text("ab END\n1.", max_size=12), st.booleans(), st.none() | st.sampled_from([0.25, 1]))
def test_an_outcome_reads_back_as_it_was_told(observation, is_done, reward):
    wording, said = WorldWording(), f"{observation} x".strip()
    found = wording.read(wording.told(Transition("", (), "go", said, is_done, reward)))
    assert (found.observation, found.done, found.reward) == (said, is_done, reward)


def episode(ending, reward, *dialogue, key="a"):
    """Its grade is not the environment's reward, as under a weighted grader."""
    played = {"dialogue": dialogue, "ending": ending, "environment_reward": reward}
    return Attempt(key, "", "", "", reward == 1, ending == "truncated", 1, 1.5, **played)


def test_transitions_have_the_environments_own_reward_and_nothing_that_it_never_answered():
    def found(*given):
        return [astuple(one)[1:6] for one in transitions_of(episode(*given))]

    first, second = ((), "a", "b", False, None), (("a", "b"), "c", "d")
    assert found("stopped", 0, "<think>Hm.</think>a", *"bcd") == [first, (*second, True, 0)]
    assert found("stopped", None, *"abcd") == [first, (*second, True, None)]
    assert found("out_of_turns", 0.6, *"abcd") == [first, (*second, False, 0.6)]
    assert (
        found("truncated", 0, *"abc", "") == found("environment_failed", 0, *"abc", "") == [first]
    )


def test_a_world_model_that_has_no_room_for_its_outcomes_is_refused_at_once(mined):
    method = DreamGym(**WORDING, world_training={"max_new_tokens": 2})
    with pytest.raises(ReflectoryError, match="Raise `max_new_tokens` in its `world_training`"):
        method.world_phase().build(Setup(tiny.model(), QUESTS, mined))
    left_out = frozenset(problem.id for problem in QUESTS)
    assert not method.learnable(Setup(tiny.model(), QUESTS, mined, left_out=left_out))


@pytest.fixture
def mined(tmp_path):
    played = [episode("stopped", 1, *p.dialogue, key=p.id) for p in QUESTS for _ in range(2)]
    write_traces(tmp_path / "traces", [p for p in QUESTS for _ in range(2)], played, {})
    resources = tiny.InMemory(
        traces=tmp_path / "traces", transitions=tmp_path / "transitions", other=tiny.model()
    )
    Transitions(kind="transitions", traces="traces", held_out=0.25).run(
        resources, tmp_path / "transitions"
    )
    return resources


def test_the_world_model_is_checked_on_problems_that_it_never_saw(mined, monkeypatch):
    cases, method = read_transitions(mined.folder("transitions")), DreamGym(**WORDING, variations=0)
    aside = {problem.question for problem, one in cases if one.is_held_out}
    lessons = method.lessons(Setup(tiny.model(), QUESTS, mined))
    assert len(aside) == 3 and not any(task in one.question for task in aside for one in lessons)
    assert len(lessons) == sum(not one.is_held_out for _, one in cases)
    for reply_to, wrong in ((crafting_world, 0), (lambda _: "nothing", 1)):
        script_models(monkeypatch, reply_to)
        WorldModel(model := tiny.model(), method, SAMPLING).log_checks(
            step := tiny.step_for(model), cases
        )
        assert step.metrics()["simulator/wrong"] == wrong
        assert step.metrics()["steps/mined"] == len(cases)


def test_an_annotators_reason_comes_before_the_outcome(mined, monkeypatch, tmp_path):
    script_models(monkeypatch, lambda _: "Both were held.")
    Transitions(kind="transitions", traces="traces", annotator="other").run(
        mined, tmp_path / "transitions"
    )
    lesson = DreamGym(**WORDING).lessons(Setup(tiny.model(), QUESTS, mined))[0]
    assert re.match(r"Both were held.\n.*\ngot \w+", lesson.solution)
    assert WorldWording().read(lesson.solution).observation.startswith("got")


def test_examples_are_alike_and_never_of_the_same_problem():
    turns = [("mix ore coal", "got iron"), ("mix sand", "got glass"), ("mix ore", "nothing")]
    cases = [(p, Transition(p.id, (), *turn)) for p, turn in zip(QUESTS, turns, strict=False)]
    similar = Similar(WorldWording(), cases, 1)
    assert similar(QUESTS[5], (), "mix ore coal") == "mix ore coal\n> got iron\n\n"
    assert similar(QUESTS[0], (), "mix ore coal") == "mix ore\n> nothing\n\n"


def groups(*rewards):
    return [
        replace(tiny.wrote([0], [-1.0], reward=reward), request=Request(QUESTS[n], n))
        for n, own in enumerate(rewards)
        for reward in own
    ]


def test_dream_gym_varies_the_task_whose_rewards_differ_most(monkeypatch):
    episodes = groups((1, 0, 0, 0), (1, 1, 0, 0), (1, 1, 1, 1))
    assert [value for value, _ in values_of(episodes)] == [0.1875, 0.25, 0]
    method, step = DreamGym(**WORDING), tiny.step_for(tiny.model())
    world, tested = WorldModel(step.policy, method, SAMPLING), TestProblems(QUESTS[-1:])
    seen = script_models(monkeypatch, in_turn(QUESTS[-1].question, "have sand want glass"))
    for _ in range(2):
        method.vary(world, tested, step, episodes)
    method.vary(world, tested, step, groups((1, 1), (0, 0)))
    assert len(seen) == 2 and QUESTS[1].question in seen[0]
    assert step.memory["variations"] == [[QUESTS[1].id, "have sand want glass"]]
    requests = [Request(QUESTS[0], n) for n in range(500) for _ in range(2)]
    asked = [r.problem.question for r in method.mixed({p.id: p for p in QUESTS}, step, requests)]
    assert asked[::2] == asked[1::2]
    assert asked.count("have sand want glass") / 1000 == pytest.approx(0.3, abs=0.05)


def test_the_policy_starts_afresh_and_the_world_model_does_not(tmp_path):
    problems = catalogue.games()
    resources, method = catalogue.resources_for(problems, tmp_path), catalogue.method("dream_gym")
    first, last = method.phases(catalogue.TRAINING)

    def build(setup):
        start = catalogue.weights(catalogue.talker())
        assert torch.equal(catalogue.weights(setup.policy), start)
        assert not torch.equal(catalogue.weights(method.world(setup).model), start)
        return last.build(setup)

    history = (
        catalogue.trainer(
            [first, replace(last, build=build)], problems, resources, tmp_path / "run"
        )
        .run()
        .history
    )
    steps = steps_taken([history])
    assert (steps["real"], steps["mined"]) == (0, len(read_transitions(tmp_path / "transitions")))
    assert steps["simulated"] > 0 and steps["simulator_wrong"] == 1


def test_ds_world_puts_both_predictions_in_one_group_and_hides_the_truth_from_the_first(
    mined, monkeypatch
):
    def reply_to(prompt):
        missed = re.search(r"Wrong in it: .*?(got \w+)", prompt, re.S)
        return missed[1] if missed else "nothing"

    seen = script_models(monkeypatch, reply_to)
    method, step = (
        DsWorld(**WORDING, predictions=2),
        tiny.step_for(tiny.model(), prompts_per_step=1, max_new_tokens=30),
    )
    objective = method.reflecting(Setup(step.policy, QUESTS, mined))
    made = objective.collect(step)
    truth = made[0].request.problem.solution.splitlines()[0]
    assert [truth in prompt for prompt in seen] == [False, False, True, True]
    batch = tiny.Batch(step, made)
    advantages = batch.mean_of_each(method.advantage(batch))
    assert len(batch.groups) == 1 and float(advantages.sum()) == pytest.approx(0, abs=1e-5)
    assert (advantages > 0).tolist() == [False, False, True, True]


def test_ds_world_runs_cheap_tools_and_the_real_grader(monkeypatch):
    tools = {"tools": ["calculator", f"{catalogue.WORLDS}:capital"]}
    problems = reflectory.load_problems([{"question": "Go.", "answer": "5"}], environment=tools)
    script_models(monkeypatch, in_turn("calculator(2 + 3)", "capital(Peru)", "Quito", "5"))
    before = SPENT.copy()
    [made] = simulated(DsWorld(**WORDING, simulated_tools=["capital"]), problems)
    assert made.dialogue[1:4:2] == ("5", "Quito") and made.reward == 1
    assert [(SPENT - before)[f"steps/{kind}"] for kind in ("real", "simulated")] == [2, 1]


def test_ds_world_does_not_hide_calls_from_an_environment_that_scores_them():
    problems = reflectory.load_problems(environment="journey", problems=2)
    setup = SimpleNamespace(problems=problems)
    with pytest.raises(ReflectoryError, match="scores a whole episode"):
        DsWorld(**WORDING, simulated_tools=["find_account"]).lessons(setup)


def test_a_depth_must_pay_its_price():
    assert [best_depth([-2.0, -1.2, -1.1], price) for price in (0.2, 0, 1)] == [1, 2, 0]


def test_lookahead_imagines_as_far_as_it_chose_and_carries_out_only_the_real_action():
    [game] = catalogue.games(options={"turns": 2})[:1]
    replies = "2", "left", "a wall", "right", "gold SCORE 1 END", "right", "no idea", "on"
    attempt, prompts = solved("lookahead", *replies, problem=game)
    assert roles(attempt)[:6] == ["lookahead_depth", *["imagined", "prediction"] * 2, "action"]
    assert attempt.dialogue[::2] == ("right", "on")
    assert "left\n> a wall\nright\n> gold SCORE 1 END" in prompts[5] and prompts[7] == game.question


def test_a_label_is_the_depth_that_best_explains_the_expert_and_nothing_imagined_is_trained(
    monkeypatch,
):
    def logprobs(view, step, options):
        futures = (str(t.request.contexts.get(POLICY, "")).count("clue") for t in options)
        return torch.cat(
            [
                torch.full([count := len(t.trained_positions)], [-2.0, -1.2, -1.1][n] / count)
                for t, n in zip(options, futures, strict=True)
            ]
        )

    monkeypatch.setattr(depth_labels, "logprobs_under", logprobs)
    script_models(monkeypatch, lambda prompt: "clue" if "environment does" in prompt else "peek")
    step, quest = tiny.step_for(tiny.model(), max_new_tokens=20), QUESTS[0]
    shown = [demonstrated(step, Request(quest), quest)]
    lessons = with_best_depths(
        Lookahead(most_depth=2), step.policy, 0.2, [Problem("?", solution="!")], step, shown
    )
    learnt = [step.policy.chat.decode([t.tokens[p] for p in t.trained_positions]) for t in lessons]
    assert learnt == [text for action in quest.dialogue[::2] for text in (action, "1", "!")]
    assert step.policy.chat.decode(lessons[0].tokens).count("clue") == 1


def test_imagining_costs_reward_so_the_shallower_of_two_successes_is_preferred(mined, monkeypatch):
    def reply_to(prompt):
        if "How many turns" in prompt:
            return next(depths)
        return "nothing" if "WORLD" in prompt else "ab"

    depths, games = iter("20"), catalogue.games(options={"turns": 1})[:1]
    script_models(monkeypatch, reply_to)
    method = ImagineThenPlan(**WORDING, rollouts=2)
    step = tiny.step_for(tiny.model(), 1, prompts_per_step=1, max_new_tokens=20)
    made = method.objective(Setup(step.policy, games, mined)).collect(step)
    assert [(t.text, t.reward) for t in made] == [("2", 1), ("ab", 1), ("0", 1), ("ab", 1)]
    batch = tiny.Batch(step, made)
    assert (batch.mean_of_each(method.advantage(batch)) > 0).tolist() == [False, False, True, True]
    assert all(t.authors[p] is Author.POLICY for t in made for p in t.trained_positions)
