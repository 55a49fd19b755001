"""The hindsight methods for agents, on episodes of three turns."""

from dataclasses import replace

import catalogue
import judges
import pytest
import tiny
import torch
from catalogue import SKILL, first_step, games, method, talker
from hypothesis import given
from hypothesis import strategies as st

from reflectory.engine.scorer import View
from reflectory.engine.trajectory import HINDSIGHT, POLICY, Author, Request
from reflectory.methods.agents.future_bridge import Bridges
from reflectory.methods.agents.heuristic_retrieval import HeuristicRetrieval
from reflectory.methods.agents.pats import BankRules
from reflectory.methods.agents.re_opd import turn_probabilities
from reflectory.methods.agents.step_opsd import budget_scales, reweighted
from reflectory.methods.agents.turnsight import majority_gap
from reflectory.mining.heuristics import Heuristics
from reflectory.training.batch import Batch

AS_IN_GRPO = {"aggregation": "sequence_mean", "relative_to": "episodes", "invalid_penalty": 0}
RULES = BankRules(max_tips=4, max_tip_tokens=99, max_edits=4, count_tokens=len)


@pytest.fixture(scope="module")
def resources(tmp_path_factory):
    return catalogue.resources_for(games(), tmp_path_factory.mktemp("mined"))


def gradient(chosen, resources):
    return first_step(chosen, games(), resources)[2]


def advantages(chosen, resources):
    step = tiny.step_for(talker(), max_new_tokens=12)
    objective = chosen.objective(tiny.Setup(step.policy, games(), resources))
    return objective.terms[0](Batch(step, objective.collect(step))).rewards()


@pytest.mark.parametrize(
    ("name", "neutral"),
    [
        ("turnsight", {"mix": 0}),
        ("step_opsd", {"mix": 0, "kl": 0}),
        ("pats", {"max_edits": 0}),
        ("experiential_rl", {"threshold": 0, "kl": 0, "rollouts": 4}),
        ("seed", {"weight": 0, "kl": 0} | AS_IN_GRPO),
    ],
)
def test_without_its_addition_it_is_grpo(name, neutral, resources):
    found, expected = (gradient(m, resources) for m in (method(name, **neutral), method("grpo")))
    tiny.assert_close(found, expected)


def test_turnsight_takes_the_largest_gap_of_the_commoner_sign():
    gaps = torch.tensor([[0.2, 0.5, -0.9], [-0.2, 0.9, -0.5], [0.0, -0.3, 0.0]])
    assert majority_gap(gaps.T).tolist() == [0.5, -0.5, 0]


def test_turnsight_scales_each_turn_by_at_most_a_quarter(resources):
    found, plain = (advantages(method(name), resources) for name in ("turnsight", "grpo"))
    scales = found[plain != 0] / plain[plain != 0]
    assert 0.75 <= scales.min() < 0.95 and 1.05 < scales.max() <= 1.25


def test_step_opsd_has_the_worked_values():
    found = reweighted(torch.tensor([1.0, -1.0]), torch.tensor([0.7, 0.7]), mix=0.2, clip=0.2)
    tiny.assert_close(found, [1.04, -0.96])
    turns, rows = torch.tensor([0, 0, 1, 2]), torch.tensor([0, 0, 0, 1])
    tiny.assert_close(budget_scales(torch.tensor([1, 1, 7, 3.0]), turns, rows), [2, 2, 4 / 7, 1])


def test_step_opsd_keeps_signs_and_tells_only_failures_of_a_sibling(resources):
    found, plain = (advantages(method(name), resources) for name in ("step_opsd", "grpo"))
    assert torch.equal(found.sign(), plain.sign()) and not torch.allclose(found, plain, atol=1e-3)
    episodes = first_step(method("step_opsd"), games(), resources)[1]
    for episode in episodes:
        won = [t.text for t in episodes if t.reward and t.request.group == episode.request.group]
        told = episode.request.contexts.get(HINDSIGHT)
        assert (told and told.private) == (won[0] if won and not episode.reward else None)


@pytest.mark.parametrize(
    ("tips", "success", "mode"),
    [(0, 0.29, "expand"), (0, 0.3, "revise"), (3, 0.85, "compress"), (4, 0, "prune")],
)
def test_the_bank_of_tips_follows_success_and_size(tips, success, mode):
    assert RULES.mode(["tip"] * tips, success) == mode


def test_a_review_edits_the_tips_that_it_saw():
    review = "Sure!\n- delete 1\nUpdate 2: look twice\nadd: rest\nadd run\nadd too many"
    assert RULES.edited(["go", "look"], review, "expand") == ["look twice", "rest", "run"]
    assert RULES.edited(["go", "look"], review, "revise") == ["look twice", "rest"]
    assert RULES.edited(["go", "look"], "", "prune") == ["look"]


@given(st.lists(st.from_regex(r"(add|update [0-3]|delete [0-3]) [a-c]{0,6}", fullmatch=True)))
def test_compressing_never_grows_the_bank(edits):
    edited = RULES.edited(["aaa", "bb"], "\n".join(edits), "compress")
    assert len(edited) <= 2 and sum(map(len, edited)) <= 5


def test_tips_reach_later_rollouts_of_their_own_domain(resources):
    problems = [replace(game, domain="ab"[n % 2]) for n, game in enumerate(games())]
    step = tiny.step_for(talker(), memory={"tips": {"a": ["Be even."]}}, prompts_per_step=4)
    episodes = method("pats").objective(tiny.Setup(step.policy, problems, resources)).collect(step)
    shown = {
        (t.request.problem.domain, "Be even." in step.policy.chat.tokenizer.decode(t.tokens))
        for t in episodes
    }
    assert shown == {("a", True), ("b", False)}


def test_experiential_rl_learns_good_retries_without_their_reflection(resources):
    step, made, _ = first_step(method("experiential_rl"), games(), resources)
    first, reflections, retries, imitated = (
        [t for t in made if t.request.group // 3 == kind] for kind in range(4)
    )
    won = [t for t in retries if t.reward]
    assert len(retries) == sum(not t.reward for t in first) > len(won) > 0
    assert [t.reward for t in reflections] == [t.reward for t in retries]
    assert [t.tokens[t.prompt_length :] for t in imitated] == [
        t.tokens[t.prompt_length :] for t in won
    ]
    assert not any("Advice" in step.policy.chat.decode(t.tokens) for t in imitated)
    latest = {t.request.problem.domain: t.request.contexts[POLICY].private for t in won}
    assert step.memory["reflections"] == latest


def test_a_retry_is_not_imitated_for_the_credit_that_a_sum_gives_every_reply(resources):
    rewards = {
        "even": {"function": f"{catalogue.WORLDS}:has_even_length"},
        "any": {"pattern": "(?s).*"},
    }
    grader = judges.grader({"rewards": rewards}).stored
    problems = [replace(problem, grader=grader) for problem in catalogue.questions()]
    _, made, _ = first_step(method("experiential_rl"), problems, resources, prompts_per_step=12)
    _, reflections, retries, imitated = (
        [t for t in made if t.request.group // 12 == kind] for kind in range(4)
    )
    assert any(t.reward > 0 and not t.correct for t in retries)
    assert [t.text for t in imitated] == [t.text for t in retries if t.correct] != []
    assert [t.reward_parts for t in reflections] == [t.reward_parts for t in retries]


def test_a_failed_retry_is_neither_remembered_nor_imitated(resources):
    step, made, _ = first_step(method("experiential_rl"), games(max_turns=1), resources)
    assert step.memory["reflections"] == {}
    assert not any(Author.DEMONSTRATION in t.authors for t in made)


def test_heuristics_come_from_training_problems_and_none_gives_the_bare_prompt(resources, tmp_path):
    request = Request(games()[3])
    for top_k in (0, 1):
        HeuristicRetrieval(skills="skills", top_k=top_k).write_decoding_assets(
            tmp_path, None, games()[:2], resources
        )
        kept = Heuristics.beside(tmp_path)
        assert [task for task, _ in kept.entries] == ["Game 0.", "Game 1."]
        assert (SKILL in str(kept.shown_with(request).message_for(POLICY))) == bool(top_k)
        assert (kept.shown_with(request) == request) == (not top_k)


def test_the_heuristic_of_the_most_similar_task_comes_first():
    entries = [("boil an egg", "Use water."), ("paint a fence", "Stir first."), ("nap", "Lie.")]
    asked = Request(tiny.Problem("paint the egg on the fence"))
    shown = Heuristics(entries, 5, "{skills} {question}").shown_with(asked)
    assert shown.contexts[POLICY].private == "Stir first.\nUse water."


@pytest.mark.parametrize(
    ("decay", "chances"),
    [(0.6, [0.510204, 0.306122, 0.183673]), (1, [1 / 3] * 3), (1e-9, [1, 0, 0])],
)
def test_re_opd_prefers_early_turns(decay, chances):
    tiny.assert_close(turn_probabilities(range(3), decay), chances)


def test_re_opd_trains_one_turn_and_never_touches_the_environment(resources):
    chosen = method("re_opd", turn_decay=1)
    _, made, found = first_step(chosen, games("Untouchable"), resources, prompts_per_step=12)
    assert {tuple(t.trained_turns) for t in made} == {(0,), (1,), (2,)}
    assert not any(t.grading_fault for t in made) and found.any()


def test_with_no_bridge_and_no_prefix_it_is_opd(resources):
    plain = method("future_bridge", look_ahead=0, shrink_every=None)
    expected = gradient(method("opd", tokens="sampled"), resources)
    tiny.assert_close(gradient(plain, resources), expected)


def test_the_replayed_prefix_shrinks(resources):
    chosen = method("future_bridge", look_ahead=0, shrink_every=5)
    for number, first_turn in {0: 2, 4: 2, 5: 1, 10: 0, 99: 0}.items():
        made = first_step(chosen, games(), resources, number=number)[1]
        assert max(t.trained_turns[0] for t in made) == first_turn


def bridges(problems, resources, policy=None):
    chosen = method("future_bridge", shrink_every=None, rollouts=12)
    made = first_step(chosen, problems, resources, policy)[1]
    return [t for t in made if Author.DEMONSTRATION in t.authors]


def test_a_bridge_is_one_turn_and_never_the_last(resources):
    kept = bridges(games(), resources)
    assert kept and {tuple(t.trained_turns) for t in kept} <= {(0,), (1,)}


def test_no_bridge_comes_from_an_equal_teacher_or_from_one_turn(resources):
    assert bridges(games(), resources, policy=talker(seed=1)) == []
    assert bridges(games(options={"turns": 1}), resources) == []


@pytest.mark.parametrize("bad_turn", [0, 1, 2])
def test_the_bridge_replaces_the_turn_that_the_teacher_likes_least(
    bad_turn, resources, monkeypatch
):
    """The student is made sure of one turn. The last looks worse still, but is never bridged."""

    def planted(episode):
        chances = {bad_turn: 0.0, 3: 9.0}
        return replace(
            episode, sampler_logprobs=tuple(chances.get(t, -30.0) for t in episode.turns)
        )

    def note(self, step, places):
        bridged.extend(turn for _, turn in places)
        return []

    step, played, _ = first_step(method("grpo"), games(options={"turns": 4}), resources)
    episodes, bridged = [planted(t) for t in played if not t.invalid_turns], []
    episodes = [t for t in episodes if t.trained_turns == [0, 1, 2, 3]]
    monkeypatch.setattr(Bridges, "_forks", note)
    Bridges(View(resources.model("teacher")), look_ahead=1)(step, episodes)
    assert bridged == [bad_turn] * len(episodes) != []


@pytest.mark.parametrize(
    ("after_own_turn", "after_bridge", "is_kept"),
    [
        (0.2, 0.8, True),
        (0.8, 0.2, False),
        (0.5, 0.5, False),
        (0.0, None, False),
        (None, 1.0, False),
    ],
)
def test_a_bridge_is_kept_only_if_the_student_then_goes_on_better(
    after_own_turn, after_bridge, is_kept, resources, monkeypatch
):
    def planted(self, step, branches):
        judged.extend(branches)
        return [
            after_bridge if Author.DEMONSTRATION in t.authors else after_own_turn for t in branches
        ]

    judged = []
    monkeypatch.setattr(Bridges, "_rewarded_share", planted)
    kept = bridges(games(), resources)
    assert judged and len(kept) == is_kept * len(judged) // 2
