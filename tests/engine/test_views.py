import pytest
import tiny
import torch

from reflectory.engine import distributed
from reflectory.engine.attempts import roll_out
from reflectory.engine.distributed import RankShard
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.scorer import View, score
from reflectory.engine.trajectory import Author, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.distillation.opd import Opd
from reflectory.tasks.prompts import Context
from reflectory.training import diagnostics

PROBLEM = tiny.PROBLEMS[0]


def reply(student, tokens):
    asked = Trajectory(Request(PROBLEM)).extended(
        student.chat.prompt(PROBLEM.question, 999), Author.PROMPT
    )
    return asked.extended(tokens, Author.POLICY, [-5.0] * len(tokens))


def scores(teacher, student, trajectory, reader=None):
    return score(View(teacher, reader), [trajectory], student, 1.0, 512)


def expected(teacher_network, prompt, tokens):
    return tiny.plain_logprobs(teacher_network, [*prompt, *tokens])[len(prompt) - 1 : -1]


def test_a_view_with_a_longer_prompt_is_aligned_on_the_reply():
    student, teacher = tiny.model(), tiny.model(seed=1)
    context = Context(PROBLEM.question, " A private hint.", "")
    request = Request(PROBLEM).showing("teacher", context)
    [sampled] = roll_out(LocalGenerator(student), [request], Sampling(max_new_tokens=9), 0)
    assert "private" not in student.chat.decode(sampled.tokens)
    wanted = expected(
        tiny.network(seed=1),
        teacher.chat.prompt(context, 999),
        sampled.tokens[sampled.prompt_length :],
    )
    tiny.assert_close(scores(teacher, student, sampled, "teacher").at(slice(None)).logprobs, wanted)


def test_tokens_are_scored_as_sampled_even_if_the_tokenizer_would_merge_them():
    student = tiny.model()
    letters = student.chat.tokenizer.convert_tokens_to_ids(list("any"))
    assert student.chat.reply("any")[:-1] != letters
    assert scores(student, student, reply(student, letters)).tokens.tolist() == letters


def test_observations_are_read_but_not_scored():
    student = tiny.model()
    episode = (
        reply(student, [7, 8])
        .extended([9, 10], Author.ENVIRONMENT)
        .extended([11], Author.POLICY, turn=1)
    )
    wanted = expected(tiny.network(), episode.tokens[: episode.prompt_length], [7, 8, 9, 10, 11])
    tiny.assert_close(scores(student, student, episode).sampled, wanted[[0, 1, 4], [7, 8, 11]])


def test_heads_padded_to_different_sizes_are_cut_before_the_softmax():
    student, teacher = tiny.model(vocab_size=320), tiny.model(seed=1, vocab_size=384)
    logprobs = scores(teacher, student, reply(student, [7, 8])).at(slice(None)).logprobs
    assert logprobs.shape == (2, 300)
    tiny.assert_close(logprobs.exp().sum(-1), [1, 1])


def test_a_teacher_with_other_ordinary_tokens_is_refused_by_name():
    student, teacher = tiny.model(), tiny.model(seed=1, tokenizer=tiny.new_tokenizer(280))
    with pytest.raises(ReflectoryError, match=r"'llama1' cannot score.*20 ordinary tokens"):
        scores(teacher, student, reply(student, [7]))


def with_special(*tokens, seed=0):
    tokenizer = tiny.new_tokenizer()
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tiny.model(seed=seed, tokenizer=tokenizer), tiny.network(seed=seed, tokenizer=tokenizer)


def test_special_tokens_are_mapped_by_spelling_or_masked():
    (student, _), (teacher, plain) = (
        with_special("<only>", "<both>"),
        with_special("<both>", seed=1),
    )
    trajectory = reply(student, [301, 300, 9])  # <both>, <only>, an ordinary token
    found = scores(teacher, student, trajectory)
    wanted = expected(plain, trajectory.tokens[: trajectory.prompt_length], [300, 9])
    assert found.knows_token.tolist() == [True, False, True]
    tiny.assert_close(found.sampled[[0, 2]], wanted[[0, 1], [300, 9]])


@pytest.mark.parametrize(
    "options", [{}, {"tokens": "top_k", "tail": True}, {"divergence": "forward_kl"}]
)
def test_a_token_that_the_teacher_lacks_is_not_trained_against(options):
    (student, _), teacher = with_special("<only>"), tiny.model(seed=1)
    objective = tiny.objective_of(Opd(teacher="t", **options), student, t=teacher)
    loss, _ = tiny.loss_and_gradient(
        objective.terms, tiny.step_for(student), [reply(student, [300, 9])]
    )
    head = student.network.lm_head.weight.grad
    assert 0 < loss < 10
    assert head[300].abs().max() < 1e-5 * head.abs().max()


def test_the_teachers_wish_to_stop_becomes_the_students_stop_token():
    base = tiny.new_tokenizer()
    base.chat_template, base.eos_token = None, "<|pad|>"
    student, teacher = tiny.model(tokenizer=base), tiny.model(seed=1)
    [ours], [theirs] = student.chat.stop_ids, teacher.chat.stop_ids
    found = scores(teacher, student, reply(student, [9, ours])).at(slice(None))
    wanted = expected(tiny.network(seed=1), teacher.chat.prompt(PROBLEM.question, 999), [9, theirs])
    assert ours != theirs
    assert not found.known[theirs]
    tiny.assert_close(
        found.logprobs[:, ours] - found.logprobs[:, 9], wanted[:, theirs] - wanted[:, 9]
    )


def test_only_trained_positions_are_projected_and_in_chunks(monkeypatch):
    monkeypatch.setattr(distributed, "CHUNK_ENTRIES", 5 * 300)
    monkeypatch.setattr(diagnostics, "POSITIONS", 12)
    student, teacher, rows = tiny.model(), tiny.model(seed=1), []
    objective, step = (
        tiny.objective_of(Opd(teacher="t"), student, t=teacher),
        tiny.step_for(student),
    )
    trajectories = objective.collect(step)
    for model in (student, teacher):
        model.network.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    _, chunked = tiny.loss_and_gradient(objective.terms, step, trajectories)
    assert max(rows) == 5
    assert sum(rows) == 2 * sum(len(t.trained_positions) for t in trajectories) + 12
    monkeypatch.undo()
    torch.testing.assert_close(
        chunked, tiny.loss_and_gradient(objective.terms, step, trajectories)[1]
    )


def test_a_position_that_another_process_holds_is_refused(monkeypatch):
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    monkeypatch.setattr(distributed, "rank", lambda: 0)
    share = RankShard([tiny.wrote([1, 2], group=group) for group in (0, 1)], torch.device("cpu"))
    assert share.places_of(torch.tensor([1])).tolist() == [1]
    with pytest.raises(ReflectoryError, match="only its share"):
        share.places_of(torch.tensor([2]))
