import json
from datetime import datetime
from types import SimpleNamespace

import pytest
import tiny
import torch
import yaml
from families import NAMES, chat_of, offers, spelt, template_of, tokenizer_of
from transformers.utils import chat_template_utils

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.episodes import append_turns
from reflectory.engine.loading.pretrained import save_folder
from reflectory.engine.scorer import View, input_under, score
from reflectory.engine.trajectory import Author, Request, Trajectory
from reflectory.engine.vocabulary import TokenMap
from reflectory.errors import ReflectoryError
from reflectory.methods.distillation.opd import Opd
from reflectory.tasks.environments.tools import Toolbox
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.workspace.config.checks import check_recipe
from reflectory.workspace.scaffold import recipes

# These take only lists of images and texts as a message.
ONLY_LISTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}
# These have no place for tools, or write calls that are not read back.
PLAIN_TOOLS = (
    *("cohere", "deepseek_r1", "deepseekv3", "diffusion_gemma", "gemma", "olmo3_think", "phi"),
    *("lfm2.", "lfm2_v3", "lfm2_2_5_vl_v2", "llama3.", "llama3_1_v2", "mistral.", "mistral_v"),
    *("qwen2.", "qwen2_base", "qwen2_5_vl", "smol", "idefics", "llava"),
)
THINKING = "<think>\nAdd them.\n</think>\n\nIt is 4."


def lookup(query: str, count: int = 1) -> str:
    """Looks something up."""
    return f'"{query}"' * count


TOOLS = json.dumps(Toolbox(lookup).tools)


def stand_in(chat):
    """Of a model: all that a forward input needs."""

    def token_map(student):
        return TokenMap(student.chat, chat, "teacher", torch.device("cpu"))

    return SimpleNamespace(
        chat=chat, max_length=99_999, token_map=token_map, shares_tokens_with=lambda student: True
    )


def written_by(chat, *dialogue):
    asked = Trajectory(Request(Problem("2 + 2?", "4")))
    asked = asked.extended(chat.prompt("2 + 2?", 99_999), Author.PROMPT)
    return append_turns(asked, chat, dialogue, Author.DEMONSTRATION)


def read_by(teacher, student, *dialogue):
    """The teacher's text after the question. Each token is predicted from the one before it."""
    written = written_by(student, *dialogue)
    reading = input_under(View(stand_in(teacher)), written, stand_in(student))
    assert len(reading.logit_positions) == len(written.trained_positions)
    assert reading.logit_positions[-1] == len(reading.input.ids) - 1
    return spelt(teacher, reading.input.ids).partition("2 + 2?")[2]


def checked(folder, monkeypatch, names, **chat):
    monkeypatch.chdir(folder)
    params = yaml.safe_load(recipes()["smoke"].read_text())
    for name in names:
        save_folder(tiny.network(), tokenizer_of(name), folder / name)
    params |= {"models": {name: {"folder": name} for name in names}, "chat": chat}
    params |= {"teachers": {}, "traces": {}, "mined": {}, "students": {}}
    params["evaluation"]["max_new_tokens"] = 8
    (folder / "params.yaml").write_text(yaml.safe_dump(params))
    return check_recipe()


@pytest.mark.parametrize("name", NAMES)
def test_a_family_works(name, tmp_path, monkeypatch):
    family = name.removesuffix("_training")
    chat = chat_of(name, "Be brief.")
    prompt, tokenizer = chat.prompt("2 + 2?", 99_999), chat.tokenizer
    assert spelt(chat, prompt).count("Be brief.") == 1

    # A conversation with a system prompt of its own, with and without the recipe's
    said = {"system": "Be kind.", "user": "Take 3.", "assistant": "Taken."}
    earlier = [{"role": role, "content": text} for role, text in said.items()]
    messages = [*earlier, {"role": "user", "content": "Add 4."}]
    for own in (chat, chat_of(name)):
        text = spelt(own, own.encode_messages(messages, 99_999).ids)
        assert [text.count(message["content"]) for message in messages] == [1] * 4
        assert "Be brief." not in text

    # A reply, as the publisher's template writes it
    fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Maybe 5.")
    turns = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]
    if family in ONLY_LISTS:
        turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    asked = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template([turns[0], turns[1] | fields], tokenize=False)
    if "Maybe 5." in whole and whole.startswith(asked):
        sampled = tokenizer.encode(whole.removeprefix(asked), add_special_tokens=False)
        text = chat.text_of_reply(sampled)
        assert visible_reply(text).strip() == "4" and "Maybe 5." in text

    # A demonstration is the template's own, wherever that goes on from the prompt.
    for solution, turn in (("4", turns[1]), ("<think>Maybe 5.</think>4", turns[1] | fields)):
        shown = chat.reply(solution)
        assert [token in chat.stop_ids for token in shown].index(True) == len(shown) - 1
        assert visible_reply(chat.text_of_reply(shown)).strip() == "4"
        whole = tokenizer.apply_chat_template([turns[0], turn], tokenize=False)
        is_comparable = ("Maybe" in whole) == ("Maybe" in solution) and whole.startswith(asked)
        if is_comparable and (solution != "4" or not chat.format.starts_open):
            assert whole.removeprefix(asked).startswith(spelt(chat, shown[:-1]))
    if chat.format.starts_open:
        assert visible_reply(chat.text_of_reply(chat.encode("It is 4."))) == ""

    # A teacher reads at most one thinking block, which holds the thought and not the answer.
    students = [(chat, THINKING), (chat, "It is 4.")]
    if "<think>" in chat.format.opening:
        students += [(chat_of("qwen3"), THINKING), (chat_of("deepseek_r1_distill"), THINKING)]
        students += [(chat_of("qwen2_5"), "It is 4.")]
    role = spelt(chat, prompt).partition("2 + 2?")[2].removesuffix(chat.format.prefilled)
    for student, reply in students:
        text = chat.format.tagged(read_by(chat, student, reply).removeprefix(role))
        assert text.count("<think>") <= text.count("</think>") <= 1
        assert "It is 4." in visible_reply(text) and "Add" not in visible_reply(text)
        assert "Add" not in text.partition("<think>")[0]

    # A call to a tool, its result, and a second turn
    assert offers(chat, TOOLS) != f"{family}.".startswith(PLAIN_TOOLS)
    offer = spelt(chat, chat.prompt("2 + 2?", 99_999, tools=TOOLS))
    assert "Looks something up." in offer
    assert ("You may reply with" in offer) != offers(chat, TOOLS)
    call = chat.reply("<think>Not lookup('no').</think>lookup('a, (b)', count=2)", TOOLS)
    assert call[-1] in chat.stop_ids
    result = Toolbox(lookup).step(chat.text_of_reply(call, TOOLS)).observation
    assert result == '"a, (b)""a, (b)"'
    heard = spelt(chat, chat.observation(result, TOOLS))
    if offers(chat, TOOLS):
        function = {"name": "lookup", "arguments": {"query": "a, (b)", "count": 2}}
        calls = [{"id": "call00000", "type": "function", "function": function}]
        turns[1] = {"role": "assistant", "content": "", "tool_calls": calls}
        turns += [
            {"role": "tool", "name": "lookup", "tool_call_id": "call00000", "content": result}
        ]
        options = {"tools": json.loads(TOOLS), "add_generation_prompt": True, "tokenize": False}
        expected = tokenizer.apply_chat_template(turns, **options)
        assert expected.endswith(spelt(chat, call)[-20:] + heard)
    else:
        assert result in heard


@pytest.mark.parametrize(
    ("student", "teacher", "reply", "reading"),
    [
        ("qwen3", "deepseek_r1_distill", THINKING, f"<｜Assistant｜>{THINKING}"),
        ("qwen3", "qwen3_5_nothink", THINKING, f"assistant\n{THINKING}"),
        ("qwen2_5", "deepseek_r1_distill", "It is 4.", "｜><think>\n\n</think>\n\nIt is 4."),
        ("qwen2_5", "qwen3", "It is 4.", "assistant\n<think>\n\n</think>\n\nIt is 4."),
        ("qwen3_5_nothink", "qwen3_5_think", "It is 4.", "t\n<think>\n\n</think>\n\nIt is 4."),
        ("deepseek_r1_distill", "qwen3", THINKING, f"assistant\n{THINKING}"),
        (
            "gemma4_v5",
            "gemma4_v10",
            THINKING,
            "l\n<|channel>thought\nAdd them.\n<channel|>It is 4.",
        ),
    ],
)
def test_a_teacher_reads_one_whole_block_in_every_turn(student, teacher, reply, reading):
    text = read_by(chat_of(teacher), chat_of(student), reply, "Again?", reply)
    first, second = text.split("Again?")
    assert reading in first and second.endswith(reading)


def test_a_teacher_has_no_opinion_on_a_tag_that_its_prompt_writes():
    student = tiny.model(tokenizer=tokenizer_of("qwen3"))
    tokenizer = tokenizer_of("qwen3")
    tokenizer.chat_template = template_of("qwen3_5_think")
    teacher = tiny.model(seed=1, tokenizer=tokenizer)
    written = written_by(student.chat, THINKING)
    theirs, own = (score(View(m), [written] * 2, student, 0.7, 999) for m in (teacher, student))
    length = len(written.reply)
    assert theirs.knows_token.tolist() == ([False] * 2 + [True] * (length - 2)) * 2
    tags = torch.tensor([0, 1, length + 1])
    tiny.assert_close(theirs.at(tags).logprobs, own.at(tags).logprobs)

    terms = tiny.objective_of(Opd(teacher="t"), student, t=teacher).terms
    step = tiny.step_for(student)
    on_tags, on_more = (
        tiny.loss_and_gradient(terms, step, [written.paused_after(count)])[1] for count in (2, 3)
    )
    assert on_tags.norm() < 1e-4 * on_more.norm()

    prompt = teacher.chat.prompt("2 + 2?", 999)
    rest = teacher.chat.reply(THINKING)
    network = tiny.network(seed=1, tokenizer=tokenizer)
    expected = tiny.plain_logprobs(network, prompt + rest, 0.7)[len(prompt) - 1 : -1]
    tiny.assert_close(theirs.sampled[2:length], expected[range(len(rest)), rest])


@pytest.mark.parametrize("name", ["gemma4_v5", "qwen3_5_think", "gptoss"])
def test_a_tokenizers_own_parser_reads_calls(name):
    from trl.chat_template_utils import add_response_schema

    plain = chat_of(name)
    chat = Chat(add_response_schema(tokenizer_of(name)), ChatSettings(), plain.stop_ids)
    assert offers(chat, TOOLS)
    text = chat.text_of_reply(chat.reply("<think>Hm.</think>lookup('a', 2)", TOOLS), TOOLS)
    assert "Hm." in text
    assert json.loads(visible_reply(text))["arguments"] == {"query": "a", "count": 2}


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "qwen3_5_nothink", "gptoss"])
def test_opening_words_stand_where_a_demonstration_has_them(name):
    chat = chat_of(name)
    begun = chat.prompt("Why?", 9999, opening="Well,")
    assert begun == chat.prompt("Why?", 9999) + chat.reply("Well,")[:-1]
    assert visible_reply(chat.format.tagged(spelt(chat, begun))).endswith("Well,")


def test_thinking_tags_that_are_control_tokens_stay_in_the_text():
    tokenizer = tokenizer_of("qwen3")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    chat = Chat(tokenizer, ChatSettings())
    assert chat.text_of_reply(chat.reply(THINKING)) == THINKING


@pytest.mark.parametrize("name", ["llama3_2", "gptoss", "mistral_medium_3_5_v2"])
def test_a_prompt_does_not_depend_on_the_day(name, monkeypatch):
    today = spelt(chat_of(name), chat_of(name).prompt("Hi", 99_999))
    later = SimpleNamespace(now=lambda: datetime(2040, 6, 7))
    monkeypatch.setattr(chat_template_utils, "datetime", later)
    assert spelt(chat_of(name), chat_of(name).prompt("Hi", 99_999)) == today
    assert "15 Jan 2026" in today or "2026-01-15" in today


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        (["qwen3"], {"enable_thinkng": False}, "Did you mean 'enable_thinking'"),
        (["qwen3"], {"effort": "low"}, "template_options.effort: no model's chat template"),
        (["deepseek_r1_distill"], {"enable_thinking": False}, "would change nothing"),
        (["qwen3", "deepseek_r1_distill"], {"enable_thinking": False}, None),
        (["smollm2"], {"enable_thinking": False}, None),
    ],
)
def test_an_option_that_no_template_reads_is_refused(names, options, cause, tmp_path, monkeypatch):
    if cause is None:
        assert checked(tmp_path, monkeypatch, names, template_options=options).models
    else:
        with pytest.raises(ReflectoryError, match=cause):
            checked(tmp_path, monkeypatch, names, template_options=options)
