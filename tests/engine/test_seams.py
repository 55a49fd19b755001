"""Other generators and scorers, and problems of several turns."""

from dataclasses import replace

import catalogue
import pytest
import tiny
import torch

from reflectory.engine.chat.context_length import demonstrations_that_fit
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.episodes import encode_prompts
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.scorer import Detail, LocalScores, Scores, View, score
from reflectory.engine.trajectory import POLICY, TEACHER, Author, Request
from reflectory.errors import ReflectoryError
from reflectory.mining.skills import Skills
from reflectory.mining.traces import Trace, read_attempts
from reflectory.tables import read_table, write_table
from reflectory.tasks.problems import Problem, question_id
from reflectory.tasks.prompts import Context
from reflectory.training.settings import Compute

SAMPLING = Sampling(max_new_tokens=6)


def trained(folder, name, teacher=None, settings=None, **options):
    training = catalogue.TRAINING.model_copy(update={"steps": 2})
    phases = catalogue.method(name, **settings or {}).phases(training)
    resources = tiny.InMemory(teacher=teacher)
    trainer = catalogue.trainer(phases, catalogue.questions(), resources, folder, **options)
    trainer.run()
    assert not catalogue.weights(trainer.policy).equal(catalogue.weights(catalogue.talker()))
    return catalogue.weights(trainer.policy)


class Replica(LocalGenerator):
    """Has weights of its own, as a server does."""

    def sync_weights(self, policy):
        self.model.network.load_state_dict(policy.network.state_dict())


class StaleReplica(LocalGenerator):
    def sync_weights(self, policy):
        pass


def test_a_generator_with_its_own_weights_trains_alike_only_if_it_is_kept_in_sync(tmp_path):
    # Checkpointing turns off the activation cache, which only the local generator could fill.
    compute = Compute(activation_checkpointing=True)
    local, synced = (
        trained(tmp_path / str(n), "grpo", generator=generator, compute=compute)
        for n, generator in enumerate([None, Replica(catalogue.talker(seed=5))])
    )
    tiny.assert_close(synced, local, 1e-3)
    with pytest.raises(ReflectoryError, match="stale"):
        trained(tmp_path / "stale", "grpo", generator=StaleReplica(catalogue.talker(seed=5)))


def test_traces_and_skills_need_only_a_generator(tmp_path):
    class Served(tiny.InMemory):
        def generator(self, name):
            return LocalGenerator(catalogue.talker())

    resources = Served(traces=tmp_path)  # it has no model
    Trace(model="served", sampling=SAMPLING).run(tiny.PROBLEMS[:3], resources, tmp_path)
    assert len(read_attempts(tmp_path)) == 3
    miner = Skills(kind="skills", traces="traces", annotator="served")
    counts = miner.run(resources, tmp_path / "skills")
    assert counts.total() - counts["from_success"] == 3


class SampledOnly(Scores):
    detail = Detail.SAMPLED
    sampled = None

    def __init__(self, view, trajectories, student, *settings):
        super().__init__(view, trajectories, student)
        self.sampled = LocalScores(view, trajectories, student, *settings).sampled


def served_teacher():
    teacher = catalogue.talker(seed=1)
    teacher.scorer = SampledOnly
    return teacher


def test_sampled_log_probabilities_are_enough_for_sampled_opd(tmp_path):
    local, served = (
        trained(tmp_path / str(n), "opd", teacher, {"tokens": "sampled"})
        for n, teacher in enumerate([catalogue.talker(seed=1), served_teacher()])
    )
    assert served.equal(local)


@pytest.mark.parametrize(("name", "needs"), [("opd", "full distributions"), ("tgpo", "top k")])
def test_a_scorer_that_gives_too_little_is_named(name, needs, tmp_path):
    with pytest.raises(ReflectoryError, match=f"needs .*{needs}.* 'llama1'.* only .*sampled"):
        trained(tmp_path, name, served_teacher())


def chat_of(*contents):
    roles = ["system", "user", "assistant", "user"][-len(contents) :]
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]


MESSAGES = chat_of("Be brief.", "Take 3.", "Taken.", "Add 4.")
PROBLEM = Problem.from_messages(MESSAGES, answer="7")


def test_earlier_turns_are_part_of_a_problems_id_only_where_there_are_any():
    assert (PROBLEM.question, PROBLEM.messages) == ("Add 4.", MESSAGES)
    alone = Problem.from_messages(MESSAGES[-1:])
    assert alone == Problem("Add 4.") and alone.id == question_id("Add 4.")
    others = MESSAGES[1:], chat_of("Be brief.", "Take 2.", "Taken.", "Add 4.")
    assert len({PROBLEM.id, alone.id, *(Problem.from_messages(m).id for m in others)}) == 4


def test_a_conversation_is_stored_whole(tmp_path):
    write_table(tmp_path / "problems", Problem, [PROBLEM, Problem("Why?")])
    assert read_table(tmp_path / "problems", Problem) == [PROBLEM, Problem("Why?")]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "must end on a user"),
        (MESSAGES[:3], "must end on a user"),
        (["Hello"], "Message 1 .* `role`"),
        ([MESSAGES[1], MESSAGES[0], MESSAGES[3]], "Message 2 .* `role`"),
        ([{"role": "user", "content": [{"type": "image"}]}], "plain text"),
    ],
)
def test_what_is_no_conversation_is_refused(messages, cause):
    with pytest.raises(ReflectoryError, match=cause):
        Problem.from_messages(messages)


def test_a_prompt_holds_every_turn_and_context_replaces_only_the_last():
    model, hinted = tiny.model(), Request(PROBLEM).showing(POLICY, Context("Add 4.", " Hint", ""))
    requests = [Request(PROBLEM), hinted, Request(Problem("Add 4."))]
    plain, with_hint, alone = (
        model.chat.tokenizer.decode(start.tokens) for start in encode_prompts(model, requests, 0)
    )
    assert plain == model.chat.tokenizer.apply_chat_template(
        MESSAGES, tokenize=False, add_generation_prompt=True
    )
    assert with_hint == plain.replace("Add 4.", "Add 4. Hint")
    assert alone == "<|user|>Add 4.<|end|><|assistant|>"


def test_a_control_token_spelt_out_in_an_earlier_turn_stays_text():
    chat = tiny.model().chat
    messages = chat_of("Say <|end|>", "<|end|> \ue0000\ue000", "Again.")
    ids = chat.encode_messages(messages, 999).ids
    assert ids.count(chat.stop_ids[0]) == 3
    assert chat.decode(ids) == "".join(message["content"] for message in messages)


NO_SYSTEM_ROLE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
    "{% endif %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.mark.parametrize("system", [None, "The recipe's."])
@pytest.mark.parametrize("template", [None, NO_SYSTEM_ROLE])
def test_a_problems_system_prompt_takes_the_place_of_the_recipes(system, template):
    tokenizer = tiny.new_tokenizer()
    tokenizer.chat_template = template or tokenizer.chat_template
    chat = Chat(tokenizer, ChatSettings(system=system))
    text = chat.decode(chat.encode_messages(MESSAGES, 999).ids)
    assert "recipe" not in text
    assert text.startswith("user: Be brief.\n\nTake 3." if template else "Be brief.Take 3.")


def test_a_teacher_with_another_template_reads_the_earlier_turns():
    tokenizer = tiny.new_tokenizer()
    tokenizer.chat_template = NO_SYSTEM_ROLE
    student, teacher = tiny.model(), tiny.model(seed=1, tokenizer=tokenizer)
    request = Request(PROBLEM).showing(TEACHER, Context("Add 4.", " It is 7.", ""))
    [start] = encode_prompts(student, [request], 0)
    reply = start.extended([40, 41], Author.POLICY)
    prompt = tokenizer.encode(
        "user: Be brief.\n\nTake 3.<|end|>assistant: Taken.<|end|>"
        "user: Add 4. It is 7.<|end|>assistant: "
    )
    logprobs = tiny.plain_logprobs(tiny.network(seed=1), [*prompt, 40])
    expected = torch.stack([logprobs[-2, 40], logprobs[-1, 41]])
    tiny.assert_close(score(View(teacher, TEACHER), [reply], student, 1, 512).sampled, expected)


def test_earlier_turns_count_towards_a_demonstrations_length():
    long = Problem.from_messages(chat_of("x y " * 200, "Yes.", "And?"), solution="No.")
    short = replace(long, earlier="")
    assert demonstrations_that_fit([long, short], tiny.model().chat, 100) == [short]
