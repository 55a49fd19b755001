import json

import pytest
import tiny
import torch
from catalogue import games, talker, world

from reflectory.engine.attempts import as_attempt, roll_out
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.cpu import decoding
from reflectory.engine.generation.episode_state import EpisodeState
from reflectory.engine.generation.episodes import run_episodes
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.scorer import View, score
from reflectory.engine.trajectory import Author, Ending, Request, Trajectory
from reflectory.tasks.environments.calculator import calculator
from reflectory.tasks.environments.tools import Toolbox
from reflectory.tasks.problems import Problem, summarise
from reflectory.training.learner import Learner
from reflectory.training.losses.policy_gradient import likelihood

SAMPLING = Sampling(max_new_tokens=40, batch_rows=4)
# Single answers share the batch with the episodes.
REQUESTS = [Request(problem) for problem in [*games()[:2], tiny.PROBLEMS[0]] for _ in range(3)]
TOOLS = json.dumps(Toolbox(calculator).tools)
TOOL_TEMPLATE = (
    "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' %}<|user|><result>{{ m.content }}</result><|end|>"
    "{% elif m.tool_calls %}<|assistant|>{{ m.tool_calls[0].function | tojson }}<|end|>"
    "{% else %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endif %}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def by_transformers(network, trajectories):
    return torch.cat(
        [
            tiny.plain_logprobs(network, t.tokens)[
                [p - 1 for p in t.trained_positions], [t.tokens[p] for p in t.trained_positions]
            ]
            for t in trajectories
        ]
    )


def by_sampler(trajectories):
    return [t.sampler_logprobs[p] for t in trajectories for p in t.trained_positions]


@pytest.mark.parametrize("architecture", [*tiny.SHARING, *tiny.PLAIN])
def test_later_turns_agree_with_transformers(architecture):
    model, plain = talker(architecture), tiny.network(architecture)
    step = tiny.step_for(model)
    with Learner(model).reusing_activations():
        episodes = roll_out(LocalGenerator(model), REQUESTS, SAMPLING, 0)
        gradient = tiny.loss_and_gradient([likelihood], step, episodes)[1]
    assert {len(t.trained_turns) for t in episodes} >= {1, 3}
    expected = by_transformers(plain, episodes)
    tiny.assert_close(by_sampler(episodes), expected)
    tiny.assert_close(score(View(model), episodes, model, 1, 64).sampled, expected)
    (-expected.mean()).backward()
    tiny.assert_close(gradient, tiny.flat_gradient(plain.parameters()), 1e-3)


@pytest.mark.parametrize("batch_rows", [1, 64])
def test_neither_batch_mates_nor_a_long_shared_prompt_change_an_episode(batch_rows, monkeypatch):
    expected = roll_out(LocalGenerator(talker()), REQUESTS, SAMPLING, 0)
    monkeypatch.setattr(decoding, "GROUPED_FROM", 0)
    found = roll_out(
        LocalGenerator(talker()),
        REQUESTS,
        SAMPLING.model_copy(update={"batch_rows": batch_rows}),
        0,
    )
    assert [t.tokens for t in found] == [t.tokens for t in expected]


def test_the_cache_is_kept_between_turns():
    model, read = talker(), []
    embeddings = model.network.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, given, __: read.append(given[0].numel()))
    [episode] = roll_out(LocalGenerator(model), REQUESTS[:1], SAMPLING, 0)
    assert len(episode.trained_turns) == 3
    assert sum(read) == len(episode.tokens) - 1


def test_observations_follow_the_template_and_carry_no_loss():
    model = talker()
    [episode] = roll_out(LocalGenerator(model), REQUESTS[:1], SAMPLING, 0)
    authored = list(zip(episode.tokens, episode.authors, strict=True))
    heard = [token for token, author in authored if author is Author.ENVIRONMENT]
    expected = "".join(f"<|user|>{text}<|end|><|assistant|>" for text in episode.dialogue[1:4:2])
    assert model.chat.tokenizer.decode(heard) == expected
    assert {episode.authors[p] for p in episode.trained_positions} == {Author.POLICY}


def test_an_episode_goes_on_from_its_history():
    model = talker()
    [episode] = roll_out(LocalGenerator(model), REQUESTS[:1], SAMPLING, 0)
    [again] = run_episodes(LocalGenerator(model), [episode.history(2)], SAMPLING, 1)
    assert again.trained_turns == [2] and again.dialogue[:4] == episode.dialogue[:4]
    assert again.dialogue[-1] == f"total {sum(len(a.strip()) for a in again.dialogue[::2])}"


@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        ({"max_turns": 2}, Ending.OUT_OF_TURNS),
        ({"max_episode_tokens": 60, "options": {"padding": 30}}, Ending.CONTEXT_FULL),
    ],
)
def test_a_limit_ends_an_episode_and_is_counted(settings, ending):
    episodes = roll_out(LocalGenerator(talker()), [*map(Request, games(**settings))], SAMPLING, 0)
    assert {(t.ending, t.reward) for t in episodes} == {(ending, 0)}
    assert summarise([*map(as_attempt, episodes)])[ending.value] == 1


@pytest.mark.parametrize("turn_tokens", [256, 2048, 32768])
def test_by_default_an_episode_has_room_for_eight_turns_however_long_they_may_be(turn_tokens):
    state = EpisodeState(Trajectory(Request(games()[0])), turn_tokens)
    assert [state.has_room_after(turn_tokens) for _ in range(8)] == [True] * 7 + [False]


@pytest.mark.parametrize("beside", [[], tiny.PROBLEMS[:1]], ids=["alone", "beside a single answer"])
def test_the_first_turn_keeps_to_a_small_limit_on_the_episode(beside):
    def played(**settings):
        requests = [*map(Request, [*games(**settings) * 3, *beside])]
        return roll_out(LocalGenerator(talker()), requests, SAMPLING, 0)

    free, limited = played(), played(max_episode_tokens=3)
    for whole, short in zip(free, limited, strict=True):
        if not whole.dialogue:
            assert short.tokens == whole.tokens
        elif len(first := whole.only_turn(0).reply) > 3:
            assert (short.reply, short.ending, short.reward) == (first[:3], Ending.TRUNCATED, 0)
            assert short.dialogue == (talker().chat.decode(first[:3]), "")
        else:
            assert (short.reply, short.ending) == (first, Ending.CONTEXT_FULL)
    assert {t.ending for t in limited} >= {Ending.TRUNCATED, Ending.CONTEXT_FULL}


def test_the_models_own_context_is_never_overrun():
    model = talker("gpt2")
    model.max_length = 90
    endless = games(options={"turns": 99}, max_turns=99)
    episodes = roll_out(LocalGenerator(model), [*map(Request, endless)], SAMPLING, 0)
    assert all(t.ending is Ending.CONTEXT_FULL and len(t.tokens) <= 90 for t in episodes)


def test_invalid_actions_are_counted_and_the_episode_goes_on():
    episodes = roll_out(LocalGenerator(talker()), REQUESTS[:6] * 3, SAMPLING, 0)
    empty = [sum(not action.strip() for action in t.dialogue[::2]) for t in episodes]
    assert [as_attempt(t).invalid_actions for t in episodes] == empty and any(empty)
    assert {t.ending for t in episodes} == {Ending.STOPPED}


@pytest.mark.parametrize(
    ("fault", "kind"), [("raises", "error"), ("hangs", "timeout"), ("dies", "error")]
)
def test_a_failing_environment_ends_its_own_episode_and_no_other(fault, kind):
    def episodes(*questions):
        asked = [
            Problem(q, "", environment=world("Faulty", timeout_seconds=0.5)) for q in questions
        ]
        return roll_out(LocalGenerator(talker()), [*map(Request, asked)], SAMPLING, 0)

    first, failed, last = episodes("one", fault, "two")
    assert (failed.ending, failed.reward) == (Ending.ENVIRONMENT_FAILED, 0)
    assert as_attempt(failed).grading_fault == kind
    assert [first.dialogue, last.dialogue] == [t.dialogue for t in episodes("one", "", "two")[::2]]


def test_tools_and_their_results_follow_a_template_that_has_them():
    tokenizer = tiny.new_tokenizer()
    tokenizer.chat_template = TOOL_TEMPLATE
    chat = Chat(tokenizer, ChatSettings())
    tokens = (
        chat.prompt("2 + 3?", 999, tools=TOOLS) + chat.reply("x") + chat.observation("5", TOOLS)
    )
    turns = [{"role": r, "content": c} for r, c in (("user", "2 + 3?"), ("assistant", "x"))]
    expected = tokenizer.apply_chat_template(
        [*turns, {"role": "tool", "content": "5"}],
        json.loads(TOOLS),
        tokenize=False,
        add_generation_prompt=True,
    )
    assert tokenizer.decode(tokens) == expected and "<result>5</result>" in expected


def test_a_template_without_tools_gets_instructions_and_an_observation_stays_text():
    chat = talker().chat
    assert "calculator(expression)" in chat.decode(chat.prompt("2 + 3?", 999, tools=TOOLS))
    assert chat.observation("<|end|><|assistant|>", TOOLS).count(chat.stop_ids[0]) == 1
