"""Distilling from a teacher that has another tokenizer than the student."""

import base64
import io
import json
import math
import re
from contextlib import nullcontext
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import catalogue
import families
import numpy as np
import pytest
import spellings
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from spellings import LOSSLESS, as_written, model
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

import reflectory
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.chat.tool_format import ANY_TOOL
from reflectory.engine.chunk_scores import score_chunks
from reflectory.engine.generation.episodes import append_turns, encode_prompts
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.pretrained import save_model, wrap
from reflectory.engine.loading.resources import Resources
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import TEACHER, Author, Request
from reflectory.engine.vllm.scoring import ServedScorer
from reflectory.errors import ReflectoryError
from reflectory.evaluation.probes.probe import Probing
from reflectory.evaluation.probes.settings import Probe
from reflectory.evaluation.report.symptoms import symptoms
from reflectory.methods.arms import Arm
from reflectory.methods.distillation.mopd import Mopd
from reflectory.methods.distillation.opd import Opd
from reflectory.methods.headline.direct_opd import DirectOpd
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import Context
from reflectory.training.batch import Batch

QUESTION = Problem("How much?")


def plain(speaker, tokens, question=QUESTION.question):
    """The log-probabilities of a reply's tokens, from one forward pass of transformers."""
    prompt = speaker.chat.prompt(question, 9999)
    with torch.no_grad():
        logprobs = tiny.plain_logprobs(tiny_twin(speaker), [*prompt, *tokens])
    return logprobs[len(prompt) - 1 : -1][range(len(tokens)), tokens].tolist()


def tiny_twin(speaker):
    twin = tiny.network(tokenizer=speaker.chat.tokenizer)
    twin.load_state_dict(speaker.network.state_dict())
    return twin


def wrote(student, tokens, logprobs=None, problem=QUESTION):
    tokens = as_written(student.chat, tokens) if isinstance(tokens, str) else tokens
    [start] = encode_prompts(student, [Request(problem)], 0)
    return start.extended(tokens, Author.POLICY, logprobs or plain(student, tokens))


def taught(method, student, replies, **teachers):
    """Each token's advantage, and the step's metrics."""
    step, problems = tiny.step_for(student), [reply.request.problem for reply in replies]
    [term] = tiny.objective_of(method, student, problems, **teachers).terms
    return term(Batch(step, replies)).rewards(), step.metrics()


def chunk_scores(teacher, student, reply):
    return score_chunks(View(teacher, TEACHER), [reply], student, 1.0, 512)


def with_logprobs(by_piece):
    """A teacher that gives each of its tokens an invented log-probability."""

    class Invented:
        @staticmethod
        def logprobs_of(model, inputs, wanted, *settings):
            return [table[ids] for ids in wanted]

    teacher = tiny.model(tokenizer=spellings.of_pieces("▁is", "▁12", "5", "."))
    table = torch.zeros(teacher.chat.vocabulary_size)
    ids = teacher.chat.tokenizer.convert_tokens_to_ids(["▁is", "▁12", "5", ".", "</s>"])
    table[ids], teacher.scorer = torch.tensor(by_piece), Invented
    return teacher


@pytest.fixture(scope="module")
def example():
    """The student writes `_is`, `_`, `1`, `25`, `.` and its stop token."""
    student = tiny.model(tokenizer=spellings.of_pieces("▁is", "▁", "1", "25", "."))
    reply = wrote(student, " is 125.", [-0.2, -0.1, -0.7, -1.2, -0.3, -0.1])
    after, before = [-0.3, -0.9, -0.2, -0.1, -0.4], [-0.3, -1.6, -0.8, -0.2, -0.2]
    return student, [reply], {"t": with_logprobs(after), "t_before": with_logprobs(before)}


def test_each_token_gets_the_whole_log_ratio_of_its_chunk(example):
    student, replies, teachers = example
    advantages, metrics = taught(Opd(teacher="t"), student, replies, **teachers)
    tiny.assert_close(advantages, [-0.1, 0.9, 0.9, 0.9, 0.2, -0.3])
    assert metrics["kl/teacher"] == pytest.approx(-0.7 / 6, abs=1e-6)
    names = "length", "masked_share", "capped_share"
    assert [metrics[f"chunks/{name}"] for name in names] == [1.5, 0, 0]


def test_each_token_gets_the_whole_shift_of_its_chunk(example):
    student, replies, teachers = example
    shifts, metrics = taught(DirectOpd(teacher="t"), student, replies, **teachers)
    tiny.assert_close(shifts, [0, 1.3, 1.3, 1.3, 0.1, -0.2])
    assert metrics["expected_shift"] == pytest.approx(1.2 / 6)
    swapped, _ = taught(DirectOpd(teacher="t", swapped=True), student, replies, **teachers)
    assert swapped.equal(-shifts)
    alike = dict.fromkeys(teachers, teachers["t"])
    assert not taught(DirectOpd(teacher="t"), student, replies, **alike)[0].any()


def test_the_anchor_counts_each_chunk_once(example):
    student, replies, _ = example
    # The shifts sum to -0.5 over chunks, and to 1.5 over tokens.
    pair = {
        "t": with_logprobs([-2.5, -1, -1, -1, -1]),
        "t_before": with_logprobs([-1, -2.0, -1, -1, -1]),
    }
    _, metrics = taught(DirectOpd(teacher="t", anchor_start=1), student, replies, **pair)
    assert metrics["anchor_weight"] == 0.99


@settings(max_examples=10)
@given(
    st.permutations(LOSSLESS[:3]),
    st.lists(st.sampled_from(["你好", "龘", "😀", "   ", " is", "1250000731", "."]), max_size=6),
)
def test_a_replys_rewards_sum_to_the_difference_of_two_forward_passes(kinds, words):
    student, after, before = model(kinds[0]), model(kinds[1], 1), model(kinds[1], 2)
    reply = wrote(student, text := "It" + "".join(words))
    own, first, second = (sum(plain(m, as_written(m.chat, text))) for m in (student, after, before))
    ends = chunk_scores(after, student, reply).ends
    for method, expected in {Opd: first - own, DirectOpd: first - second}.items():
        rewards, _ = taught(method(teacher="t"), student, [reply], t=after, t_before=before)
        assert float(rewards[ends].sum()) == pytest.approx(expected, abs=1e-3)


def renumbered(teacher):
    """The same model and tokens, with the ordinary ids in the opposite order."""
    old = teacher.chat.tokenizer
    order = [*range(5), *range(len(old) - 1, 4, -1)]
    described = json.loads(old.backend_tokenizer.to_str())
    vocabulary = described["model"]["vocab"]
    vocabulary |= {piece: order[index] for piece, index in vocabulary.items()}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(described)),
        eos_token=old.eos_token,
        chat_template=old.chat_template,
    )
    network = tiny_twin(teacher)
    for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
        layer.weight.data = layer.weight.data[order]
    return wrap(network, tokenizer, ChatSettings(), "renumbered")


def test_the_same_tokens_under_other_ids_give_the_gradient_of_sampled_opd():
    student, teacher = tiny.model(), tiny.model(seed=1)
    replies = [wrote(student, text) for text in (tiny.PROBLEMS[0].solution, "你好 😀")]
    step = tiny.step_for(student, temperature=0.7)

    def gradient(method, teacher):
        terms = tiny.objective_of(method, student, t=teacher).terms
        return tiny.loss_and_gradient(terms, step, replies)[1]

    expected = gradient(Opd(teacher="t", tokens="sampled"), teacher)
    assert "chunks/length" not in step.metrics()
    tiny.assert_close(gradient(Opd(teacher="t"), renumbered(teacher)), expected)
    assert step.metrics()["chunks/length"] == 1


def test_direct_opd_has_the_gradient_of_its_formula(example):
    student, [reply], teachers = example
    reply = wrote(student, list(reply.reply))
    start = tiny.model(seed=3, tokenizer=student.chat.tokenizer)
    method = DirectOpd(teacher="t", anchor_rate=0)
    setup = tiny.Setup(student, [QUESTION], tiny.InMemory(start=start, **teachers), "start")
    _, found = tiny.loss_and_gradient(
        method.objective(setup).terms, tiny.step_for(student), [reply]
    )

    twin, tokens = tiny_twin(student), list(reply.reply)
    logprobs = tiny.plain_logprobs(twin, reply.tokens)[-7:-1][range(6), tokens]
    gap = torch.tensor(plain(start, tokens)) - logprobs
    anchor = (gap.exp() - gap - 1).clamp(max=10)
    (2.5 * anchor - torch.tensor([0, 1.3, 1.3, 1.3, 0.1, -0.2]) * logprobs).mean().backward()
    tiny.assert_close(found, tiny.flat_gradient(twin.parameters()))


def test_the_stop_has_the_probability_of_all_the_teachers_stop_tokens():
    student, teacher = model("byte_level"), tiny.constant_model([0.5, 0.3, 0.2])
    teacher.chat.stop_ids += (1,)
    scores = chunk_scores(teacher, student, wrote(student, "a"))
    tiny.assert_close(scores.logprobs.exp(), [0.5, 0.3 + 0.2])


def test_an_odd_spelling_is_never_paid_but_may_be_punished():
    student = tiny.model(tokenizer=spellings.of_pieces("▁is", "▁", "i", "s", "."))
    odd = student.chat.tokenizer.convert_tokens_to_ids(["▁", "i", "s", ".", "</s>"])
    reply = wrote(student, odd, [-1.0] * 5)
    for logprob, advantage, capped in ((-0.5, 0, 0.6), (-4.0, -1, 0)):
        teacher = with_logprobs([logprob, 0, 0, -0.5, -0.5])
        advantages, metrics = taught(Opd(teacher="t"), student, [reply], t=teacher)
        tiny.assert_close(advantages, [*[advantage] * 3, 0.5, 0.5])
        assert metrics["chunks/capped_share"] == pytest.approx(capped)


def test_writing_what_the_teacher_cannot_score_earns_no_more_than_the_mean():
    student = tiny.model(tokenizer=spellings.of_pieces("▁is", "x", "."))
    reply = wrote(student, student.chat.encode(" is.x"), [-1.0] * 3)  # which was cut off
    for logprob, mean in ((-7.0, -3), (-0.1, 0)):
        teacher = with_logprobs([logprob, 0, 0, -1, -1])
        advantages, metrics = taught(Opd(teacher="t"), student, [reply], t=teacher)
        tiny.assert_close(advantages, [logprob + 1, 0, mean])
        assert metrics["chunks/masked_share"] == pytest.approx(1 / 3)


def test_a_teacher_scores_as_much_of_a_reply_as_fits_its_context(capsys):
    student, teacher = model("byte_level"), tiny.model(tokenizer=spellings.new_tokenizer("gemma"))
    reply = wrote(student, "a b c d e f g h i j k l m n o p")
    whole, _ = taught(Opd(teacher="t"), student, [reply], t=teacher)
    prompt = len(teacher.chat.prompt(QUESTION.question, 999))
    teacher.max_length = prompt + 6
    cut, metrics = taught(Opd(teacher="t"), student, [reply], t=teacher)
    kept = int(cut.count_nonzero())
    assert 0 < kept < 10
    tiny.assert_close(cut[:kept], whole[:kept])
    assert metrics["chunks/masked_share"] == pytest.approx(1 - kept / len(whole))
    assert "too long for its context" in capsys.readouterr().err
    teacher.max_length = prompt - 1
    assert taught(Opd(teacher="t"), student, [reply], t=teacher)[1]["chunks/masked_share"] == 1


def test_private_context_makes_room_for_the_reply():
    student, teacher = model("byte_level"), tiny.model(tokenizer=spellings.new_tokenizer("gemma"))
    reply, teacher.max_length = wrote(student, "It is 125."), 80
    hint = Context(QUESTION.question, " A hint." * 100, "")
    hinted = chunk_scores(
        teacher, student, replace(reply, request=reply.request.showing(TEACHER, hint))
    )
    assert hinted.scored.all()
    assert not hinted.logprobs.allclose(chunk_scores(teacher, student, reply).logprobs)


def test_an_episodes_turns_are_scored_after_its_observations_and_its_history():
    student, teacher = model("byte_level"), model("gemma", 1)
    dialogue = "Look 😀", "It is 125.", "你好"
    ours, theirs = (
        append_turns(encode_prompts(m, [Request(QUESTION)], 0)[0], m.chat, dialogue, Author.POLICY)
        for m in (student, teacher)
    )
    logprobs = tiny.plain_logprobs(tiny_twin(teacher), theirs.tokens).detach()
    for own, other in ((ours, theirs), (ours.only_turn(1), theirs.only_turn(1))):
        expected = sum(logprobs[p - 1, other.tokens[p]] for p in other.trained_positions)
        tiny.assert_close(chunk_scores(teacher, student, own).logprobs.sum(), expected)


@pytest.mark.parametrize("thought", ["", "<think>\nAdd them\n</think>\n\n"])
def test_the_teacher_reads_the_whole_conversation_and_one_thinking_block(thought):
    student = tiny.model(tokenizer=families.tokenizer_of("qwen3" if thought else "qwen2_5"))
    tokenizer = spellings.new_tokenizer("gemma")
    tokenizer.add_tokens(["<think>", "</think>"])
    # Its prompt opens the block, and it shows the tools.
    tokenizer.chat_template = "{{ tools }}" + spellings.TEMPLATE.replace(
        "<model>{% endif", "<model><think>\n{% endif"
    )
    teacher = tiny.model(tokenizer=tokenizer)
    said = {"system": "Be brief.", "user": "Hello 😀", "assistant": "你好"}
    earlier = json.dumps([{"role": role, "content": text} for role, text in said.items()])
    problem = replace(QUESTION, earlier=earlier, tools=ANY_TOOL)
    read = []

    def logprobs_of(model, inputs, wanted, *settings):
        read.append(tokenizer.decode(inputs[0].input.ids))
        return [torch.zeros(ids.shape) for ids in wanted]

    teacher.scorer = SimpleNamespace(logprobs_of=logprobs_of)
    written = student.chat.reply(f"{thought}It is 125.")
    chunk_scores(teacher, student, wrote(student, written, [-1.0] * len(written), problem))
    assert all(text in read[0] for text in (*said.values(), "look_up", QUESTION.question))
    block = thought or "<think>\n\n</think>\n\n"
    assert read[0].endswith(f"<model>{block}It is 125.")


@pytest.mark.parametrize("kind", [Opd, DirectOpd])
def test_recorded_settings_mean_what_the_given_ones_did(kind, example):
    student, replies, teachers = example
    methods = kind(teacher="t"), kind(**kind(teacher="t").model_dump())
    given, recorded = (taught(method, student, replies, **teachers)[0] for method in methods)
    assert recorded.equal(given)


@pytest.mark.parametrize(("kind", "keys"), [(Opd, {"tokens": "full"}), (DirectOpd, {"top_k": 16})])
def test_with_one_tokenizer_auto_is_the_papers_setting(kind, keys):
    student = tiny.model(tokenizer=model("gemma").chat.tokenizer)
    pair = {"t": model("gemma", 1), "t_before": model("gemma", 2)}

    def gradient(method):
        terms = tiny.objective_of(method, student, **pair).terms
        return tiny.loss_and_gradient(terms, tiny.step_for(student), [wrote(student, "It is")])[1]

    assert gradient(kind(teacher="t")).equal(gradient(kind(teacher="t", **keys)))


def test_mopd_mixes_teachers_with_and_without_the_students_tokenizer():
    student = model("byte_level")
    teachers = {"a": model("byte_level", 1), "b": model("llama", 2)}
    replies = [wrote(student, "It is 125.", problem=replace(QUESTION, domain=d)) for d in "ab"]
    mixed, metrics = taught(Mopd(teachers={"a": "a", "b": "b"}), student, replies, **teachers)
    alone = [
        taught(Opd(teacher=name, tokens="sampled"), student, [reply], **teachers)[0]
        for name, reply in zip("ab", replies, strict=True)
    ]
    tiny.assert_close(mixed, torch.cat(alone))
    assert metrics["chunks/masked_share"] == 0


def test_a_served_teacher_gives_the_scores_of_a_local_one():
    student, teacher = model("byte_level"), tiny.model(tokenizer=spellings.new_tokenizer("llama"))
    teacher.chat.stop_ids += (1,)
    network = tiny_twin(teacher)

    class Server:
        """Answers as vLLM does."""

        awake, hold_own_model = nullcontext, int

        def generate(self, ids, images, prompt_logprob_start, prompt_logprob_token_ids, **options):
            logprobs = tiny.plain_logprobs(network, ids).detach()[prompt_logprob_start:]
            table = np.full((len(prompt_logprob_token_ids), 2), np.nan)
            for row, wanted in enumerate(prompt_logprob_token_ids):
                table[row, : len(wanted)] = logprobs[row, wanted].tolist()
            np.save(stored := io.BytesIO(), table)
            return {"prompt_token_id_logprobs": base64.b64encode(stored.getvalue())}

    reply = wrote(student, [*student.chat.encode("It"), 2, *as_written(student.chat, " is 😀")])
    local, teacher.scorer = chunk_scores(teacher, student, reply), ServedScorer(Server())
    tiny.assert_close(chunk_scores(teacher, student, reply).logprobs, local.logprobs)


@pytest.fixture(scope="module")
def materials(tmp_path_factory):
    teachers = [tiny.model(seed=s, tokenizer=spellings.new_tokenizer("llama")) for s in (1, 2, 3)]
    found = {}
    for plays, problems in {False: catalogue.questions(), True: catalogue.games()}.items():
        found[plays] = problems, catalogue.resources_for(problems, tmp_path_factory.mktemp("mined"))
        found[plays][1].folders |= zip(
            ("teacher", "teacher.before", "other"), teachers, strict=True
        )
    return found


TAKE_ANY = ["opd", "direct_opd", "mopd", "re_opd", "distilled_rl", "regulated_opd", "reopold"]
TAKE_ANY += ["uni_opd", "adwin", "cold_start", "teacher_aligned", "loss_smoothing"]


@pytest.mark.parametrize("name", TAKE_ANY)
def test_a_method_that_needs_only_sampled_tokens_takes_any_teacher(name, materials):
    method = catalogue.method(name)
    assert method.needs_shared_tokenizer is None
    _, _, gradient = catalogue.first_step(method, *materials[name in ("re_opd", "direct_opd")])
    assert gradient.isfinite().all() and gradient.any()


GOOD, BAD = "It is 125 😀 你好", "It is 12.5  times 世界"


def saying(kind, replies, folder):
    """The folder of a model that has learnt to give each of these replies equally often."""
    speaker = tiny.model(tokenizer=spellings.new_tokenizer(kind), initializer_range=0.05)
    network = tiny_twin(speaker).eval()
    prompt = speaker.chat.prompt(QUESTION.question, 999)
    rows = [torch.tensor([prompt + as_written(speaker.chat, reply)]) for reply in replies]
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(80):
        optimizer.zero_grad()
        sum(network(row, labels=row).loss for row in rows).backward()
        optimizer.step()
    save_model(wrap(network, speaker.chat.tokenizer, ChatSettings(), kind), folder)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    kinds = {
        "student": ("byte_level", [GOOD, BAD]),
        "t": ("early_llama", [GOOD]),
        "t.before": ("early_llama", [GOOD, BAD]),
    }
    return {name: saying(*kind, tmp_path_factory.mktemp("model")) for name, kind in kinds.items()}


def trained(folders, out, method, before="t.before"):
    return reflectory.train(
        folders["student"],
        [{"question": QUESTION.question}],
        lambda response: response == GOOD,
        method=method,
        teachers={"t": {"before": folders[before], "after": folders["t"]}},
        output_dir=out,
        steps=8,
        prompts_per_step=4,
        learning_rate=1e-3,
        max_new_tokens=24,
    )


def odds_of_the_good_reply(folder):
    speaker = Resources({"model": folder}, ChatSettings()).model("model")
    good, bad = (sum(plain(speaker, as_written(speaker.chat, text))) for text in (GOOD, BAD))
    return math.exp(good - bad)


@pytest.mark.parametrize(
    "method",
    [{"name": "opd"}, {"name": "direct_opd"}, {"name": "direct_opd", "swapped": True}],
    ids=str,
)
def test_a_student_learns_what_the_teacher_prefers(method, folders, tmp_path, capsys):
    result = trained(folders, tmp_path, method | {"teacher": "t"})
    assert "'t' has another tokenizer, so" in capsys.readouterr().err
    rise = odds_of_the_good_reply(result.folder) / odds_of_the_good_reply(folders["student"])
    assert rise < 1 / 2 if method.get("swapped") else rise > 2
    first = result.history[0]
    assert first["chunks/length"] > 1 and "overlap" not in first
    is_misled = any("teacher mismatch" in sign for sign in symptoms([result.history]))
    assert is_misled == bool(method.get("swapped"))


@pytest.mark.parametrize("name", ["opd", "direct_opd"])
def test_the_probe_ranks_replies_and_compares_no_distributions(name, folders):
    arm = Arm(
        start="student",
        method={"name": name, "teacher": "t"},
        training={"steps": 1, "max_new_tokens": 24},
    )
    problems = [replace(QUESTION, answer="125", seed=seed) for seed in range(16)]
    resources, test = Resources(folders, ChatSettings()), Sampling(max_new_tokens=24)
    found = Probing(
        Probe(total_rollouts=64, pilot_steps=0), arm, problems, resources, test=test
    ).run()
    assert found["verdict"] == "promising"
    names = [finding["name"].partition("/")[0] for finding in found["findings"]]
    assert names == ["forecast", "forecast", "ranking"]


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ({"name": "opd", "teacher": "t", "tokens": "full"}, "`tokens: full`"),
        ({"name": "opd", "teacher": "t", "tokens": "top_k"}, "`tokens: top_k`"),
        ({"name": "opd", "teacher": "t", "divergence": "jsd"}, "`divergence: jsd`"),
        ({"name": "opd", "teacher": "t", "fixed_share": 0.5}, "`fixed_share`"),
        ({"name": "direct_opd", "teacher": "t", "top_k": 16}, "`top_k`"),
        (
            {"name": "teacher_aligned", "teacher": "t", "aligned": ["a"], "tokens": "full"},
            "`tokens",
        ),
        ({"name": "w2s_opd", "contrasts": [{"teacher": "t"}]}, "`w2s_opd`"),
        *(({"name": n, "teacher": "t"}, f"`{n}`") for n in ("tgpo", "entropy_opd", "relay_opd")),
    ],
    ids=str,
)
def test_what_needs_distributions_is_refused_before_any_weights_are_loaded(
    method, cause, folders, tmp_path, monkeypatch
):
    monkeypatch.delattr("reflectory.engine.loading.resources.load_network")
    message = f"teacher: 't' has another tokenizer.* rules out {cause}.* use `opd`"
    with pytest.raises(ReflectoryError, match=message):
        trained(folders, tmp_path, method)


def test_a_pair_of_two_tokenizers_is_refused(folders, tmp_path):
    with pytest.raises(ReflectoryError, match="two models of 't' have different tokenizers"):
        trained(folders, tmp_path, {"name": "direct_opd", "teacher": "t"}, before="student")


def test_an_override_that_would_be_skipped_is_refused():
    class Squared(Opd):
        def token_loss(self, student, teacher):
            return (student.logprobs - teacher.logprobs).square().mean(-1)

    with pytest.raises(ReflectoryError, match="rules out the `token_loss` of Squared"):
        tiny.objective_of(Squared(teacher="t"), model("byte_level"), t=model("llama"))


@pytest.mark.slow
@pytest.mark.xdist_group("real model")
def test_gpt2_teaches_smollm2_on_emoji_and_chinese(tmp_path):
    from reflectory.engine.loading.sources import ModelSource

    student, teacher = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
    try:
        for name in (student, teacher):
            ModelSource(hub=name).files(weights=True)
    except ReflectoryError as error:
        pytest.skip(f"the models cannot be had here: {error}")
    texts, replies = ["你好，世界 😀", "😀 🎉 👍 谢谢", "我爱你 ❤️ 2048", "🐱 猫 🐶 狗"], []

    def keep(response, truncated):
        replies.append(response)
        return 0.0

    history = reflectory.train(
        student,
        [{"question": f"Repeat this exactly: {text}"} for text in texts],
        keep,
        method={"name": "opd", "teacher": teacher, "rollouts": 6},
        chat={"system": "Be brief."},
        output_dir=tmp_path,
        steps=32,
        prompts_per_step=4,
        learning_rate=2e-5,
        max_new_tokens=10,
    ).history
    for name in ("kl/teacher", "chunks/length", "chunks/masked_share", "chunks/capped_share"):
        print(name, [round(step[name], 3) for step in history])
    for script in ("[\u4e00-\u9fff]", "[\U0001f300-\U0001faff]"):
        print(script, count := sum(bool(re.search(script, reply)) for reply in replies))
        assert count
    divergences = [step["kl/teacher"] for step in history]
    # A step's estimate rests on 240 sampled tokens, so single steps are far apart by chance.
    assert fmean(divergences[-8:]) < 0.9 * fmean(divergences[:8])
    assert all(step["chunks/masked_share"] < 0.3 < step["chunks/length"] for step in history)
