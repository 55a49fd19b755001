"""Aligning the tokens of two tokenizers by their bytes."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import families
import pytest
import spellings
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from spellings import LOSSLESS, as_written, model
from tokenizers import AddedToken

from reflectory.engine.chat.chunks import ChunkAlignment, align_turn
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.spelling import Spelling
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.episodes import append_turns, encode_prompts
from reflectory.engine.loading.new_tokenizers import word_tokenizer
from reflectory.engine.trajectory import Author, Request
from reflectory.errors import ReflectoryError
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.chains import WORDS as CHAIN_WORDS

WORDS = [
    "你好",
    "世",
    "龘",
    "😀",
    "👍🏽",
    "👨‍👩‍👧",
    " ",
    "   ",
    "\n",
    "\t",
    "é",
    "e\u0301",
    "is",
    "The",
    ".",
]
TEXT = st.lists(st.sampled_from(WORDS) | st.integers(0, 10**15).map(str), max_size=12).map(
    lambda words: "It" + "".join(words)
)
KINDS = st.sampled_from(LOSSLESS)


def aligned(student, teacher, written):
    """The bytes of each chunk on both sides, and whether it is scored."""
    ours, theirs = student.spelling, teacher.spelling
    tokens, chunks = align_turn(written, ours, theirs)
    return [
        (
            b"".join(ours.bytes_of(written[place]) for place in chunk.ours),
            b"".join(theirs.bytes_of(tokens[place]) for place in chunk.theirs),
            chunk.is_scored,
        )
        for chunk in chunks
    ]


def masked(student, teacher, written):
    return b"".join(ours for ours, _, scored in aligned(student, teacher, written) if not scored)


@settings(max_examples=150)
@given(KINDS, KINDS, TEXT)
def test_chunks_cover_both_spellings_of_a_text_exactly_once(ours, theirs, text):
    student, teacher = model(ours), model(theirs)
    written = as_written(student.chat, text)
    tokens, chunks = align_turn(written, student.spelling, teacher.spelling)
    assert tokens == as_written(teacher.chat, text)
    assert [place for chunk in chunks for place in chunk.ours] == [*range(len(written))]
    assert [place for chunk in chunks for place in chunk.theirs] == [*range(len(tokens))]
    assert all(chunk.is_scored and chunk.is_usual for chunk in chunks)
    assert [chunk.stops for chunk in chunks] == [False] * (len(chunks) - 1) + [True]

    (first, other_first, _), *others, _ = aligned(student, teacher, written)
    assert first.removeprefix(b" ") == other_first.removeprefix(b" ")
    assert all(own == other for own, other, _ in others)
    assert first.removeprefix(b" ") + b"".join(own for own, *_ in others) == text.encode()


@given(KINDS, TEXT)
def test_with_one_tokenizer_every_chunk_is_one_token(kind, text):
    spelling, written = model(kind).spelling, as_written(model(kind).chat, text)
    tokens, chunks = align_turn(written, spelling, spelling)
    assert tokens == written and len(chunks) == len(written)


@settings(max_examples=150)
@given(KINDS, st.sampled_from([*LOSSLESS, "normalising"]), st.data())
def test_any_tokens_at_all_are_covered_and_paid_only_as_the_same_bytes(ours, theirs, data):
    student, teacher = model(ours), model(theirs)
    ids = [i for i in range(student.chat.vocabulary_size) if i not in student.chat.stop_ids]
    written = data.draw(st.lists(st.sampled_from(ids), min_size=1, max_size=12))
    written += student.chat.stop_ids[: data.draw(st.integers(0, 1))]
    tokens, chunks = align_turn(written, student.spelling, teacher.spelling)
    assert [place for chunk in chunks for place in chunk.ours] == [*range(len(written))]
    assert not {*tokens[:-1]} & {*teacher.chat.stop_ids}
    spelt = zip(chunks, aligned(student, teacher, written), strict=True)
    for chunk, (own, other, is_scored) in [*spelt][1:-1]:
        assert own == other or not (is_scored and chunk.is_usual)


def test_a_cut_falls_wherever_both_end_and_nowhere_else():
    student = tiny.model(tokenizer=spellings.of_pieces("▁is", "▁", "1", "25", "."))
    teacher = tiny.model(tokenizer=spellings.of_pieces("▁is", "▁12", "5", "."))
    found = aligned(student, teacher, as_written(student.chat, " is 125."))
    assert [ours for ours, *_ in found] == [b" is", b" 125", b".", b"</s>"]


@pytest.mark.parametrize(
    ("text", "changed"), [("it deﬁnes.", "ﬁ"), ("it is好.", "好"), ("it  is", "  is")]
)
def test_text_that_the_teacher_changes_or_cannot_spell_is_an_odd_spelling(text, changed):
    student = model("byte_level")
    written = as_written(student.chat, text)
    _, chunks = align_turn(written, student.spelling, model("normalising").spelling)
    assert all(chunk.is_scored for chunk in chunks)
    odd = [written[place] for chunk in chunks if not chunk.is_usual for place in chunk.ours]
    assert student.chat.decode(odd) == changed


def test_text_that_the_teacher_drops_is_masked():
    student = model("byte_level")
    assert masked(student, model("normalising"), as_written(student.chat, "it is\n")) == b"\n"


def test_invalid_bytes_are_an_odd_spelling_of_a_replacement_character():
    student, teacher = model("gemma"), model("byte_level")
    half = student.chat.tokenizer.convert_tokens_to_ids("<0xE4>")
    written = [*student.chat.encode("It"), half, *as_written(student.chat, " is")]
    tokens, chunks = align_turn(written, student.spelling, teacher.spelling)
    assert [written[p] for c in chunks if c.is_scored and not c.is_usual for p in c.ours] == [half]
    assert teacher.chat.decode(tokens) == "It\ufffd is"


def test_a_character_that_was_cut_off_is_masked_and_not_invalid():
    student = model("gemma")
    written = student.chat.encode("It 🐱")[:-1]
    assert masked(student, model("byte_level"), written) == "🐱".encode()[:3]


def test_the_last_chunk_of_a_reply_that_was_cut_off_is_masked():
    student, teacher = model("byte_level"), model("gemma")
    found = aligned(student, teacher, student.chat.encode("It is 125"))
    assert [is_scored for *_, is_scored in found] == [True] * (len(found) - 1) + [False]
    assert b"".join(theirs for _, theirs, _ in found) == b"It is 125"


@pytest.mark.parametrize("kind", ["llama", "prefixed_byte_level", "normalising"])
def test_a_control_token_that_is_spelt_out_stays_text(kind):
    student, teacher = model("byte_level"), model(kind)
    written = [*student.chat.encode("it is </s> <model>."), student.chat.stop_ids[0]]
    tokens, _ = align_turn(written, student.spelling, teacher.spelling)
    assert teacher.spelling.controls.keys() & tokens[:-1] == set()
    assert kind == "normalising" or teacher.chat.decode(tokens).strip() == "it is </s> <model>."


def test_a_control_token_is_matched_by_its_spelling_or_masked():
    student = model("gemma")
    control = student.chat.tokenizer.convert_tokens_to_ids("<user>")
    written = [*student.chat.encode("It."), control, *as_written(student.chat, "7")]
    assert (b"<user>", b"<user>", True) in aligned(student, model("prefixed_byte_level"), written)
    assert (b"<user>", b"", False) in aligned(student, model("byte_level"), written)
    assert masked(student, model("byte_level"), written) == b"<user>"


def test_only_the_oddly_spelt_chunk_is_unusual():
    student, teacher = model("gemma"), model("byte_level")
    letters = student.chat.tokenizer.convert_tokens_to_ids([*"▁is"])
    written = [*student.chat.encode("It"), *letters, *as_written(student.chat, ".")]
    assert len(student.chat.encode(" is")) == 1
    _, chunks = align_turn(written, student.spelling, teacher.spelling)
    assert [written[p] for chunk in chunks if not chunk.is_usual for p in chunk.ours] == letters


def test_the_labs_two_tokenizers_align_word_by_word():
    spaced, plain = (tiny.model(tokenizer=word_tokenizer(CHAIN_WORDS, s)) for s in (True, False))
    assert aligned(spaced, plain, spaced.chat.reply("7 9"))[:2] == [
        (b"7", b" 7", True),
        (b" 9", b" 9", True),
    ]
    tokens, chunks = align_turn(plain.chat.reply("7 9"), plain.spelling, spaced.spelling)
    assert tokens == spaced.chat.reply("7 9")
    assert all(chunk.is_scored and chunk.is_usual for chunk in chunks)


def test_a_tokenizer_that_cannot_be_aligned_is_named():
    with pytest.raises(ReflectoryError, match=r"old/model.*no tokenizer\.json"):
        Spelling(SimpleNamespace(tokenizer=SimpleNamespace(name_or_path="old/model")))


@cache
def of_family(name, is_teacher):
    """A teacher has the template on a tokenizer with byte fallback."""
    chat = families.chat_of(name)
    if is_teacher:
        tokenizer = spellings.new_tokenizer("gemma")
        for token in chat.tokenizer.added_tokens_decoder.values():
            tokenizer.add_tokens([AddedToken(token.content, special=token.special)])
        tokenizer.chat_template = chat.tokenizer.chat_template
        stops = chat.tokenizer.convert_ids_to_tokens(list(chat.stop_ids))
        chat = Chat(tokenizer, ChatSettings(), tokenizer.convert_tokens_to_ids(stops))
    return SimpleNamespace(
        chat=chat, spelling=Spelling(chat), max_length=9999, shares_tokens_with=lambda _: False
    )


def played(speaker, *dialogue):
    [start] = encode_prompts(speaker, [Request(Problem("2 + 2?"))], 0)
    return append_turns(start, speaker.chat, dialogue, Author.POLICY)


def read_by(teacher, student, trajectory):
    """The teacher's whole input as text, and the student's tokens that it does not score."""
    reply = ChunkAlignment(trajectory, student, teacher)
    prompt = teacher.chat.prompt("2 + 2?", 9999, prefilled=reply.prefilled)
    assert [p for chunk in reply.chunks for p in chunk.ours] == trajectory.trained_positions
    lost = [trajectory.tokens[p] for c in reply.chunks if not c.is_scored for p in c.ours]
    return families.spelt(teacher.chat, prompt + reply.tokens), families.spelt(student.chat, lost)


THINKERS = ["qwen3", "deepseek_r1_distill", "gptoss", "mistral_medium_3_5"]
THOUGHT = "<think>\nAdd 😀 them\n</think>\n\nIt is 四"


@pytest.mark.parametrize("theirs", THINKERS)
@pytest.mark.parametrize("ours", THINKERS)
def test_the_teacher_reads_an_episode_as_if_it_had_thought_and_played_it(ours, theirs):
    student, teacher = of_family(ours, False), of_family(theirs, True)
    dialogue = THOUGHT, "Again? <|im_end|>", THOUGHT
    text, lost = read_by(teacher, student, played(student, *dialogue))
    assert text == families.spelt(teacher.chat, played(teacher, *dialogue).tokens)
    assert text.count("Add 😀 them") == 2
    is_written_for_it = teacher.chat.format.prefilled and not student.chat.format.prefilled
    assert lost == (2 * student.chat.format.opening if is_written_for_it else "")


@pytest.mark.parametrize("theirs", [*THINKERS, "gemma4_v10", "llama3_2", "phi3", "mistral"])
def test_an_answer_with_no_thought_gets_the_markup_that_the_teacher_expects(theirs):
    student, teacher = of_family("qwen2_5", False), of_family(theirs, True)
    text, lost = read_by(teacher, student, played(student, "It is 4"))
    assert (text, lost) == (families.spelt(teacher.chat, played(teacher, "It is 4").tokens), "")


def test_a_teacher_that_does_not_think_has_no_say_on_the_markers():
    student, teacher = of_family("qwen3", False), of_family("qwen2_5", True)
    text, lost = read_by(teacher, student, played(student, THOUGHT))
    assert THOUGHT in text and lost == "<think>\n\n</think>\n\n"


def test_an_observation_with_no_stored_text_is_read_as_plain_text():
    student, teacher = of_family("qwen2_5", False), of_family("llama3_2", True)
    episode = replace(played(student, "One", "Again?", "Two"), dialogue=())
    text, lost = read_by(teacher, student, episode)
    assert text.index("One") < text.index("Again?") < text.index("Two") and not lost
