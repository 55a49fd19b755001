from collections import Counter

import pytest
import tiny
import torch

from reflectory.engine.attempts import roll_out
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator, choose_tokens
from reflectory.engine.loading.pretrained import save_folder, wrap
from reflectory.engine.loading.resources import Resources
from reflectory.engine.scorer import View, score
from reflectory.engine.trajectory import Ending, Request
from reflectory.errors import ReflectoryError
from reflectory.tasks.problems import Problem

REQUESTS = [Request(problem) for problem in tiny.PROBLEMS[:4] for _ in range(4)]


def frequencies(**options):
    sampling = Sampling(max_new_tokens=1, batch_rows=4000, **options)
    drawn = tiny.sample(tiny.constant_model([0.5, 0.3, 0.2]), [[0]] * 4000, sampling, seed=0)
    counts = Counter(completion.tokens[0] for completion in drawn)
    return [counts[token] / 4000 for token in range(3)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
        ({"top_p": 0.7}, [0.625, 0.375, 0]),
        ({"temperature": 0}, [1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(options, expected):
    assert frequencies(**options) == pytest.approx(expected, abs=0.025)


def test_replies_do_not_depend_on_how_many_run_side_by_side():
    model = tiny.model()
    model.chat.stop_ids += tuple(range(20, 30))
    alone, few, together = (
        [
            t.tokens
            for t in roll_out(
                LocalGenerator(model), REQUESTS, Sampling(max_new_tokens=50, batch_rows=rows), 3
            )
        ]
        for rows in (1, 5, 64)
    )
    assert alone == few == together
    assert len(set(alone)) == len(REQUESTS)


def test_the_models_own_generation_settings_are_ignored():
    opinionated = tiny.network()
    opinionated.generation_config.update(
        do_sample=True, temperature=0.1, top_k=1, repetition_penalty=2.0
    )
    models = tiny.model(), wrap(opinionated, tiny.shared_tokenizer(), ChatSettings(), "other")
    plain, other = (
        roll_out(LocalGenerator(model), REQUESTS, Sampling(max_new_tokens=8), 0) for model in models
    )
    assert [t.tokens for t in plain] == [t.tokens for t in other]


def test_every_declared_stop_token_ends_a_reply_and_is_trained():
    network = tiny.network()
    network.generation_config.eos_token_id = list(range(5, 300))
    model = wrap(network, tiny.shared_tokenizer(), ChatSettings(), "stops")
    replies = roll_out(LocalGenerator(model), REQUESTS, Sampling(max_new_tokens=8), 0)
    assert all(t.ending is Ending.STOPPED for t in replies)
    assert all(t.trained_positions[-1] == len(t.tokens) - 1 for t in replies)


def test_rows_that_pad_the_head_are_never_sampled_or_scored():
    model = tiny.model(vocab_size=3000)
    replies = roll_out(LocalGenerator(model), REQUESTS, Sampling(max_new_tokens=8), 0)
    assert max(max(t.tokens) for t in replies) < len(model.chat.tokenizer)
    sampled = [t.sampler_logprobs[p] for t in replies for p in t.trained_positions]
    tiny.assert_close(score(View(model), replies, model, 1.0, 512).sampled, sampled)


def test_a_cut_off_reply_earns_nothing_and_an_unanswered_problem_no_reward():
    model = tiny.constant_model([0.5, 0.0001, 0.5])
    requests = [Request(Problem("a", "a"))] * 40 + [Request(Problem("a"))]
    *graded, ungraded = roll_out(LocalGenerator(model), requests, Sampling(max_new_tokens=2), 0)
    assert {(t.text, t.ending, t.reward) for t in graded} == {
        ("", Ending.STOPPED, 0),
        ("a", Ending.STOPPED, 1),
        ("a a", Ending.TRUNCATED, 0),
    }
    assert ungraded.reward is None
    cut_off = roll_out(LocalGenerator(model), requests[:40], Sampling(max_new_tokens=1), 0)
    assert {t.reward for t in cut_off if t.text == "a"} == {0}


def test_a_thinking_block_opened_by_the_template_keeps_its_tokens_and_must_close():
    tokenizer = tiny.new_tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}<think>\n{% endif %}"
    model = tiny.model(tokenizer=tokenizer)
    [reply] = roll_out(LocalGenerator(model), REQUESTS[:1], Sampling(max_new_tokens=4), 0)
    assert tokenizer.decode(reply.tokens[: reply.prompt_length]).endswith("<think>\n")
    assert reply.text.startswith("<think>")


def test_a_diverged_model_is_reported():
    model = tiny.model()
    model.network.lm_head.weight.data[7] = torch.nan
    with pytest.raises(ReflectoryError, match="not finite"):
        roll_out(LocalGenerator(model), REQUESTS, Sampling(), 0)


def test_half_precision_weights_are_trained_in_full_precision(tmp_path):
    save_folder(tiny.network().bfloat16(), tiny.shared_tokenizer(), tmp_path)
    assert (
        Resources({"a": tmp_path}, ChatSettings(), "bf16").trainable("a").network.dtype
        == torch.float32
    )


def test_tokens_in_every_block_of_a_vocabulary_are_drawn_at_their_own_rates():
    chances = {5: 0.1, 127: 0.2, 128: 0.3, 200: 0.15, 299: 0.25}
    logits = torch.tensor([chances.get(token, 0) for token in range(300)]).log()
    tokens, _ = choose_tokens(
        logits.expand(1000, -1), [(n + 0.5) / 1000 for n in range(1000)], Sampling()
    )
    assert Counter(tokens) == {token: round(1000 * chance) for token, chance in chances.items()}
