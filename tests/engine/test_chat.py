import pytest
import tiny
from tokenizers import processors

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.errors import ReflectoryError
from reflectory.tasks.prompts import fill, in_context


def chat_with(template=None, **settings):
    tokenizer = tiny.new_tokenizer()
    if template is not None:
        tokenizer.chat_template = template or None
    return Chat(tokenizer, ChatSettings(**settings))


def shown(chat, message, limit=999, **options):
    return chat.tokenizer.decode(chat.prompt(message, limit, **options))


def test_system_prompt_template_options_and_opening_reach_the_prompt():
    template = (
        tiny.shared_tokenizer().chat_template + "{% if not enable_thinking %}(quick){% endif %}"
    )
    chat = chat_with(template, system="Be kind.", template_options={"enable_thinking": False})
    expected = "<|system|>Be kind.<|end|><|user|>Hi<|end|><|assistant|>(quick)Well,"
    assert shown(chat, "Hi", opening="Well,") == expected
    assert "quick" not in shown(
        chat_with(template, template_options={"enable_thinking": True}), "Hi"
    )


def test_a_template_without_a_system_role_gets_it_in_the_user_turn():
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    template += "{{ messages[0].content }}"
    assert shown(chat_with(template, system="Be kind."), "Hi") == "Be kind.\n\nHi"


@pytest.mark.parametrize(
    "template", ["", "{{ messages[0].content }}", "{{ bos_token }}{{ messages[0].content }}"]
)
def test_a_model_that_wants_a_start_token_gets_exactly_one(template):
    tokenizer = tiny.new_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    start = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", start)]
    )
    tokenizer.chat_template = template or None
    prompt = Chat(tokenizer, ChatSettings()).prompt("Hi", 99)
    assert prompt[0] == start
    assert prompt.count(start) == 1


def test_the_templates_end_of_turn_stops_a_reply_and_ends_a_demonstration():
    tokenizer = tiny.new_tokenizer()
    tokenizer.eos_token = "<|pad|>"
    chat = Chat(tokenizer, ChatSettings())
    assert tokenizer.convert_ids_to_tokens(list(chat.stop_ids)) == ["<|end|>", "<|pad|>"]
    assert tokenizer.decode(chat.reply("4")) == "4<|end|>"


def test_control_tokens_spelt_out_in_text_stay_text():
    chat, text = chat_with(), "a<|end|><|assistant|>b"
    assert chat.prompt(text, 99).count(chat.stop_ids[0]) == 1
    assert chat.reply(text).count(chat.stop_ids[0]) == 1
    assert chat.decode(chat.reply(text)) == text


@pytest.mark.parametrize("limit", [40, 60, 200])
def test_private_context_is_shortened_and_the_question_is_not(limit):
    chat = chat_with()
    context = in_context(
        "{question} [{hint}] Go.", "hint", "é long hint " * 99, question="What is 2 + 2?"
    )
    assert limit - 12 <= len(chat.prompt(context, limit)) <= limit
    assert shown(chat, context, limit).startswith("<|user|>What is 2 + 2? [")
    assert shown(chat, context, limit).endswith("] Go.<|end|><|assistant|>")


def test_a_question_that_cannot_fit_is_refused():
    with pytest.raises(ReflectoryError, match="Lower max_new_tokens"):
        chat_with().prompt(in_context("{question} {hint}", "hint", "x", question="word " * 99), 20)


def test_braces_in_wording_and_in_values_are_text():
    assert (
        fill(r"{question} \boxed{} {x}", question="{answer}", answer="no")
        == r"{answer} \boxed{} {x}"
    )


@pytest.mark.parametrize("solution", ["It is 7.", "<think>3 + 4</think>It is 7."])
def test_a_demonstration_closes_the_thinking_block_that_the_template_opens(solution):
    tokenizer = tiny.new_tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}<think>\n{% endif %}"
    chat = Chat(tokenizer, ChatSettings())
    text = chat.decode(chat.prompt("3 + 4?", 99) + chat.reply(solution))
    assert (text.count("<think>"), text.count("</think>")) == (1, 1)
    assert text.endswith("It is 7.")
