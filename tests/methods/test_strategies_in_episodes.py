"""Strategies in a real environment, with a scripted endpoint and with a real network."""

from dataclasses import replace

import catalogue
import pytest
import tiny
from scripted import Script
from stand_in import completion, serving

from reflectory import ReflectoryError, evaluate
from reflectory.api import Problem, Written
from reflectory.endpoints import Endpoint
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.trajectory import Request, Trajectory
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.methods.asking import Ask, LocalWriter, hosted_writer
from reflectory.methods.base import find_method
from reflectory.methods.strategies.mirror import score_in
from reflectory.tasks.grading.faults import watching_faults


def played(name, *replies, max_turns=6, **keys):
    """The attempt, and the text of each call's messages."""
    script, prompts = iter(replies), []

    def answer(request):
        prompts.append("\n".join(message["content"] for message in request.body["messages"]))
        return completion(next(script))

    problem = Problem("Spell.", "", environment=catalogue.world("Spelling", max_turns=max_turns))
    with serving(answer) as url:
        model, strategy = {"url": f"{url}/v1", "name": "scripted"}, {"name": name, **keys}
        # Sampled, or a prompt that comes twice would get its first reply again.
        result = evaluate(model, [problem], strategy=strategy, max_new_tokens=8, temperature=1)
    assert next(script, None) is None
    assert not any("It was ok" in prompt for prompt in prompts)
    [attempt] = result.replies
    assert result.metrics["tokens_of_all_calls"] == 3 * len(replies)
    return attempt, prompts


def test_a_later_round_of_re_trac_holds_the_last_state_and_no_earlier_observation():
    rounds = "x", "stop", "first state", "y", "stop", "second state", "o", "k", "stop"
    attempt, prompts = played("re_trac", *rounds, rounds=3)
    assert attempt.correct and attempt.draft.dialogue[0] == "x" and not attempt.draft.correct
    assert "word=y" in prompts[5] and "first state" in prompts[5]
    assert "second state" in prompts[6]
    assert not any(text in prompts[6] for text in ("first state", "word="))


def test_only_mirrors_better_draft_reaches_the_environment():
    first = "x", "Not it. Score: 3", "o", "Score: 8"
    attempt, prompts = played("mirror", *first, "k", "9", "stop", "I cannot say.")
    assert attempt.dialogue[::2] == ("o", "k", "stop") and attempt.correct
    assert "Not it." in prompts[2] and "Not it." not in prompts[4]
    assert attempt.tokens == 9 and sum(call.unusable for call in attempt.calls) == 1


def test_without_a_passing_draft_mirror_takes_the_best():
    attempt, _ = played("mirror", "a", "2", "b", "5", "c", "4", "stop", "10")
    assert attempt.dialogue[::2] == ("b", "stop") and not attempt.correct  # and it is not retried


def test_mirror_starts_again_only_after_a_failure_that_it_can_see():
    failure = [text for action in "xyz" for text in (action, "9")]
    success = [text for action in ("o", "k", "stop") for text in (action, "9")]
    attempt, prompts = played("mirror", *failure, "Begin with o.", *success, max_turns=3)
    assert attempt.correct and attempt.draft.truncated
    assert "word=xy" in prompts[6] and "Begin with o." in prompts[7] and "word=" not in prompts[7]


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("Step 2 is fine.\n**Score: 8/10**", 8),
        ("My score is 10 out of 10.", 10),
        ("7", 7),
        ("It adds 2 and 3", None),
        ("Score: 85", None),
    ],
)
def test_a_score_is_read_from_the_last_line(text, score):
    assert score_in(Written(text, False, 0)) == score


def test_a_remedy_meets_the_state_that_preceded_the_rejected_action():
    turns = ["o", "p", "yes"], ["x", "k", "no", "yes"], ["stop", "stop"]
    attempt, prompts = played("introspection", "A plan.", *(text for own in turns for text in own))
    assert attempt.dialogue[:-1] == ("o", "word=o", "k", "word=ok", "stop") and attempt.correct
    assert "word=ox" in prompts[6] and "word=ox" not in prompts[7] + prompts[8]


def test_undone_actions_use_up_turns_and_a_failed_plan_is_reviewed():
    first = "Plan one.", "x", "o", "no", "k", "k"  # with the x, it has no turn left to stop in
    second = "Plan two.", "o", "o", "k", "k", "stop", "stop"
    attempt, prompts = played("introspection", *first, *second, max_turns=3)
    assert attempt.draft.dialogue[::2] == ("o", "k") and attempt.draft.truncated
    assert "Plan one." in prompts[6] and "Plan two." in prompts[7] and attempt.correct


def test_episodes_vote_with_their_last_turn():
    dialogues = [("look", "It is 3.", "3", ""), ("look", "It is 3.", "5", ""), ("So 5.", "")]

    def write(asks, *_):
        pairs = zip(asks, dialogues, strict=True)
        return [Trajectory(Request(ask.problem), dialogue=own, reward=0) for ask, own in pairs]

    vote = find_method("majority_vote")(samples=3)
    [attempt] = vote.attempts(write, catalogue.games()[:1], Sampling(), 0)
    assert attempt.dialogue == dialogues[1]


@pytest.mark.parametrize("is_hosted", [False, True])
def test_an_environment_is_given_the_question_and_never_a_strategys_wording(is_hosted):
    """This world raises on its second turn if its question is exactly that word."""
    problem = Problem("raises", "", environment=catalogue.world("Faulty"))
    with serving(lambda _: completion("go")) as url:
        hosted = hosted_writer(Endpoint(url=f"{url}/v1", name="any"), tiny.InMemory())
        write = hosted if is_hosted else LocalWriter(LocalGenerator(catalogue.talker()))
        [made] = write([Ask(problem, "{question} Notes: {n}", {"n": "x"})], Sampling(), 0, None)
    assert made.grading_fault


def test_a_few_faults_that_end_their_episodes_early_do_not_end_the_test():
    world = catalogue.world("Faulty")
    problems = [Problem("fine" if n % 5 else "raises", "", environment=world) for n in range(50)]
    with watching_faults():
        made = find_method("mirror")().attempts(Script("9"), problems, Sampling(), 0)
    assert sum(bool(attempt.grading_fault) for attempt in made) == 10


def test_one_round_of_re_trac_is_the_plain_test():
    generator, games, test = (
        LocalGenerator(catalogue.talker()),
        catalogue.games(),
        Evaluation(max_new_tokens=12, temperature=1),
    )
    own = find_method("re_trac")(rounds=1).attempts(LocalWriter(generator), games, test, test.seed)
    assert [replace(a, model_calls="") for a in own] == test.attempts(generator, games)


@pytest.mark.parametrize("name", ["mirror", "introspection"])
def test_a_network_plays_within_the_limits_of_a_plain_episode(name):
    write, strategy = LocalWriter(LocalGenerator(catalogue.talker())), find_method(name)()
    sampling = Sampling(max_new_tokens=24)
    roomy = strategy.attempts(write, catalogue.games()[:2], sampling, 0)
    assert all(len(a.dialogue) == 6 and a.ending == "stopped" for a in roomy)
    cramped = strategy.attempts(write, catalogue.games(max_episode_tokens=26)[:2], sampling, 0)
    assert all(len(a.dialogue) == 2 and a.ending == "context_full" for a in cramped)
    with pytest.raises(ReflectoryError, match="is for episodes"):
        strategy.attempts(write, [Problem("Q")], sampling, 0)
