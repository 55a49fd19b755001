"""Models that read images, against their own processors and forward passes."""

import subprocess
import sys

import pytest
import seeing
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoProcessor

from reflectory.engine import vision
from reflectory.engine.attention.prefix_tree import PrefixTree
from reflectory.engine.cpu import decoding
from reflectory.engine.generation.episodes import generate
from reflectory.engine.generation.generator import Sampling, TurnHandler
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.lora import Adapter
from reflectory.engine.loading.pretrained import save_model
from reflectory.engine.model_input import images_among, meaning_of, placeholders, tokenizers_ids
from reflectory.engine.scorer import View, score
from reflectory.engine.trajectory import Request
from reflectory.engine.vllm.images import prompt_fields
from reflectory.errors import ReflectoryError
from reflectory.tasks.problems import Problem, user_message
from reflectory.tasks.prompts import Context
from reflectory.training.batch import Batch
from reflectory.training.learner import Learner
from reflectory.training.losses.policy_gradient import likelihood
from reflectory.training.losses.signals import LossBatch
from reflectory.training.step import gradient_of

SAMPLING = Sampling(max_new_tokens=6)
WIDE = (40, 16)
every_family = pytest.mark.parametrize("family", seeing.FAMILIES)


def asked(*parts):
    """A problem, and the same as transformers takes it. A number or a pair stands for an image."""
    seeds = [p if isinstance(p, str | tuple) else (p,) for p in parts]
    text = "".join(p if isinstance(p, str) else seeing.image(*p) for p in seeds)
    return Problem(text), [
        ("user", [p if isinstance(p, str) else seeing.picture(*p) for p in seeds])
    ]


def cases():
    return [
        asked(1, "What is it?"),
        asked(2, "What is it?"),
        asked(1, "What is it?"),
        asked("Is", (3, WIDE), "like", 1, "or not?"),
    ]


def replies(model, problems):
    return generate(LocalGenerator(model), [*map(Request, problems)], SAMPLING, seed=0)


@every_family
def test_the_sampler_and_the_scorer_agree_with_the_models_own_forward_pass(family):
    model, (problems, messages) = seeing.model(family), zip(*cases(), strict=True)
    made = replies(model, [*problems, Problem("No image?")])
    scored = score(View(model), made, model, 1.0, 4096).sampled.split([len(t.reply) for t in made])
    for trajectory, own, said in zip(made, scored, messages, strict=False):
        prompt, expected = seeing.own_logprobs(family, said, trajectory.reply)
        ids = trajectory.tokens[: trajectory.prompt_length]
        assert tokenizers_ids(ids, model.chat.images.placeholder_id) == prompt
        tiny.assert_close(trajectory.sampler_logprobs[len(ids) :], expected)
        tiny.assert_close(own, expected)
    # The row without an image shares the batch, and is as it would be alone.
    tiny.assert_close(scored[-1], score(View(model), made[-1:], model, 1.0, 4096).sampled)
    tiny.assert_close(scored[-1], made[-1].sampler_logprobs[made[-1].prompt_length :])
    # Or none of this would show that the images are told apart.
    _, with_other = seeing.own_logprobs(family, messages[1], made[0].reply)
    assert (with_other - scored[0]).abs().max() > 0.01
    assert model.vision.is_like_text == (family == "idefics3")
    assert model.shares_prefixes  # still, for text


@every_family
@pytest.mark.parametrize("opens_with_image", [False, True])
def test_an_observation_may_hold_an_image(family, opens_with_image):
    model = seeing.model(family)
    model.chat.stop_ids = tuple(range(100, model.chat.vocabulary_size))
    first = seeing.image(1) * opens_with_image
    prompt = model.chat.encode_messages([user_message(f"{first}Look.")], 999)
    waiting = [[model.chat.observation(f"See {seeing.image(n, WIDE)} here")] for n in (2, 3)]
    handler = TurnHandler(lambda row, _: waiting[row].pop() if waiting[row] else (), room=200)
    made = LocalGenerator(model).generate([prompt] * 2, SAMPLING, 0, turn_handler=handler)
    for completion in made:
        whole, logprobs = prompt.extended(completion.tokens), torch.tensor(completion.logprobs)
        assert len(images_among(whole.ids)) == 1 + opens_with_image
        with model.plain_path(), torch.no_grad():
            logits = model.logits(
                model.hidden_states([whole], [range(len(prompt) - 1, len(whole) - 1)])
            )
        written = (~logprobs.isnan()).nonzero()[:, 0].tolist()
        expected = [logits[n].log_softmax(-1)[completion.tokens[n]] for n in written]
        tiny.assert_close(logprobs[written], torch.stack(expected))


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_the_gradient_is_that_of_the_plain_pass_and_spares_the_encoder(family, recomputes):
    model, problems = seeing.model(family), [problem for problem, _ in cases()]
    learner, step = Learner(model, recomputes), tiny.step_for(model)
    with learner.reusing_activations():
        generator = LocalGenerator(model, model.activation_cache)
        made = generate(generator, [*map(Request, problems)], SAMPLING, seed=0)
        found = gradient_of(learner, [LossBatch.of(Batch(step, made), [likelihood])])
    with model.plain_path():
        expected = gradient_of(Learner(model), [LossBatch.of(Batch(step, made), [likelihood])])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    sizes = [weight.numel() for weight in learner.parameters.values()]
    moved = [
        n for n, part in zip(learner.parameters, found.split(sizes), strict=True) if part.any()
    ]
    assert moved and not any("vis" in name or "connector" in name for name in moved)


def test_each_image_is_encoded_once_until_room_runs_out(monkeypatch):
    model, problems = seeing.model(), [problem for problem, _ in cases()]
    assert model.vision.is_like_text
    calls = []
    model.network.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    made = replies(model, problems)
    before = score(View(model.frozen_copy()), made, model, 1.0, 4096).sampled
    assert len(calls) == 3
    monkeypatch.setattr(vision, "MOST_BYTES", 1)
    tight = seeing.model()
    assert score(View(tight), made, tight, 1.0, 4096).sampled.equal(before)
    assert len(tight.vision._kept) == 1


def test_prompts_share_work_only_up_to_different_images(monkeypatch):
    model = seeing.model()
    cat, dog = (model.chat.encode_messages(p.messages, 999) for p, _ in cases()[:2])
    paths, (first, *_) = PrefixTree([cat, dog]).paths, images_among(cat.ids)
    assert (paths[0] == paths[1]).tolist() == [n < first for n in range(len(cat))]
    monkeypatch.setattr(decoding, "GROUPED_FROM", 0)
    with decoding.cpu_decoding(model, [cat] * 4 + [dog] * 4, 8, 4, None, None) as decoder:
        decoder.admit([cat] * 4 + [dog] * 4)
        assert len({place for place, _ in decoder.cache.owners}) == 2
    with Learner(model).reusing_activations():
        cache = model.activation_cache
        [made] = LocalGenerator(model, cache).generate([cat], SAMPLING, 0)
        assert cache._covers([cat.extended(made.tokens[:-1])])
        assert not cache._covers([dog.extended(made.tokens[:-1])])


@given(st.text("0123456789abcdef", min_size=64, max_size=64), st.integers(1, 5000))
def test_a_placeholder_says_which_part_of_which_image_it_is(sha256, count):
    own = placeholders(reference := f"<image:{sha256}>", count)
    assert meaning_of(own[-1]) == (reference, count - 1)
    assert images_among([7, *own, 8, *own]) == {1: reference, count + 2: reference}


def test_the_placeholder_is_never_written_and_stays_text_where_it_is_spelt_out():
    model = seeing.model()
    placeholder, head = model.chat.images.placeholder_id, model.network.get_output_embeddings()
    head.bias = torch.nn.Parameter(50.0 * (torch.arange(head.out_features) == placeholder))
    [made] = replies(model, [Problem(f"{seeing.image(1)} Is <image> a tag?")])
    assert placeholder not in made.tokens and len(images_among(made.tokens)) == 1


def test_shortening_never_cuts_through_an_image():
    chat, images = seeing.model().chat, [seeing.image(n) for n in range(4)]
    context = Context("Notes:", " and then some words ".join(images), f"{images[0]}Why?")
    whole, counts = len(chat.encode_messages([user_message(context)], 999)), set()
    for limit in range(whole, whole - 150, -7):
        ids = chat.encode_messages([user_message(context)], limit).ids
        assert len(ids) <= limit and "image:" not in chat.decode(ids)
        counts.add(len(images_among(ids)))
    assert {5, 1} <= counts


def test_a_model_for_text_refuses_an_image_as_a_student_and_as_a_view():
    problem, _ = cases()[0]
    with pytest.raises(ReflectoryError, match="reads only text"):
        replies(tiny.model(), [problem])
    student = seeing.model()
    with pytest.raises(ReflectoryError, match="reads only text"):
        score(View(tiny.model()), replies(student, [problem]), student, 1.0, 4096).sampled  # noqa: B018


def test_a_teacher_with_other_image_options_reads_the_images_in_its_own_way():
    student, teacher = seeing.model(image_options={"do_image_splitting": False}), seeing.model()
    problem, messages = cases()[0]
    [made] = replies(student, [problem])
    prompt, expected = seeing.own_logprobs("idefics3", messages, made.reply)
    assert made.prompt_length < len(prompt)
    tiny.assert_close(score(View(teacher), [made], student, 1.0, 4096).sampled, expected)


@pytest.mark.parametrize("adapter", [None, Adapter(rank=2)])
def test_a_saved_model_prepares_images_and_prompts_as_it_was_trained(adapter, tmp_path):
    model = seeing.model(image_options={"do_image_splitting": False}, system="Be brief.")
    if adapter:
        adapter.attach(model, seed=0)
    save_model(model, tmp_path)
    parts = [{"type": "image", "image": seeing.picture(1)}, {"type": "text", "text": "What?"}]
    theirs = AutoProcessor.from_pretrained(tmp_path).apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=True
    )
    ours = model.chat.encode_messages([user_message(f"{seeing.image(1)}\nWhat?")], 999)
    assert tokenizers_ids(ours.ids, model.chat.images.placeholder_id) == theirs[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"do_image_spliting": False}, "Did you mean"), ({"image_seq_len": 3}, "leaves room for 15")],
)
def test_image_options_that_cannot_work_are_named(options, message):
    with pytest.raises(ReflectoryError, match=message):
        replies(seeing.model(image_options=options), [cases()[0][0]])


def test_text_needs_no_image_library():
    program = """
import sys
sys.modules["PIL"] = None
import tiny
from reflectory import load_problems
from reflectory.engine.generation.generator import Sampling
model, [problem] = tiny.model(), load_problems([{"question": "2 + 2?", "answer": "4"}])
assert tiny.sample(model, [model.chat.prompt(problem.question, 99)], Sampling(max_new_tokens=2), 0)
"""
    path = f"import sys; sys.path[:0] = {sys.path!r}\n"
    subprocess.run([sys.executable, "-c", path + program], check=True)


@every_family
def test_a_server_is_sent_the_prompt_as_the_template_wrote_it(family):
    chat = seeing.model(family).chat
    for problem, _ in cases():
        sent = prompt_fields(chat.encode_messages(problem.messages, 999).ids, chat.images)
        assert chat.tokenizer.decode(sent["token_ids"]) == chat.template.render(
            problem.messages, True
        )
        assert len(sent["content_parts"]) == len(problem.images)
