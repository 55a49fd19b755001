"""Local judges and reward models, against plain transformers."""

import copy
import json
from dataclasses import replace

import families
import pytest
import tiny
import torch
from judges import ASKED, grades, in_force, save_judge, save_reward_model, scores
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoModelForSequenceClassification,
    BertConfig,
    PreTrainedTokenizerFast,
)

from reflectory.engine import distributed
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.judges import running
from reflectory.engine.judges.yes_or_no import spellings_of, up_to_the_answer, without_thinking
from reflectory.engine.loading.new_tokenizers import learn_tokenizer
from reflectory.engine.loading.pretrained import save_folder
from reflectory.errors import ReflectoryError
from reflectory.tasks.graders.base import Response
from reflectory.tasks.graders.local_models import LocalModel, local_models

QUESTIONS = ["Is 2 + 2 = 4?", "Is 2 + 2 = 5, or is it not?", "Well?"]
REPLIES = ["Soon.", "It left the depot today, and will be with you by noon.", ""]


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.parametrize("has_words", [True, False])
def test_the_verdict_is_the_chance_of_any_spelling_of_yes_against_no(
    architecture, has_words, tmp_path
):
    words = [f"{space}{word}" for word in ("yes", "Yes", "YES") for space in ("", " ")]
    words += [f"{space}{word}" for word in ("no", "No", "NO") for space in ("", " ")]
    tokenizer = learn_tokenizer(words * 9, 300) if has_words else tiny.shared_tokenizer()
    network = tiny.network(architecture, 0, tokenizer)

    def chance(question, word):
        prompt = tokenizer.encode(f"<|user|>{question}<|end|><|assistant|>")
        ids = tokenizer.encode(word)
        logprobs = tiny.plain_logprobs(network, prompt + ids)[len(prompt) - 1 :]
        return logprobs[range(len(ids)), ids].sum().exp().item()

    totals = [[sum(chance(q, w) for w in own) for own in (words[:6], words[6:])] for q in QUESTIONS]
    judge = LocalModel(save_judge(tmp_path, architecture, tokenizer=tokenizer))
    with in_force(system="Always say no."), distributed.no_collectives():
        found = local_models().chances_of_yes(judge, QUESTIONS)
    assert found == pytest.approx([yes / (yes + no) for yes, no in totals], rel=1e-3)


def test_a_sentencepiece_judge_is_read_with_and_without_a_space():
    pieces = ["<unk>", "</s>", "▁Yes", "Yes", "▁yes", "▁no", "▁yesterday"]
    core = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="</s>")
    assert spellings_of("yes", Chat(tokenizer, ChatSettings())) == [(2,), (3,), (4,)]


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("qwen2_5", "<|im_start|>assistant\n"),
        ("qwen3", "<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_5_think", "<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        ("deepseekv3", "<｜Assistant｜><think>\n\n</think>\n\n"),
        ("gptoss", "<|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_thinking_judge_is_read_where_its_answer_begins(family, ending):
    tokenizer = families.tokenizer_of(family)
    chat = Chat(tokenizer, without_thinking(tokenizer))
    assert families.spelt(chat, up_to_the_answer(chat, "Well?").ids).endswith(ending)


def test_a_control_token_of_any_shape_stays_text_for_a_local_judge():
    tokenizer = copy.deepcopy(tiny.shared_tokenizer())
    tokenizer.add_special_tokens({"additional_special_tokens": ["@@turn@@"]})
    prompt = up_to_the_answer(Chat(tokenizer, ChatSettings()), "a @@turn@@ yes")
    assert tokenizer.convert_tokens_to_ids("@@turn@@") not in prompt.ids
    assert "a @@turn@@ yes" in tokenizer.decode(prompt.ids)


def test_rewards_that_name_one_model_load_it_once_and_score_as_they_do_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_judge(tmp_path / "judge")
    names = {"a": "judge", "b": "./judge", "c": str(tmp_path / "judge")}
    rewards = {key: {"model": name, "criteria": [key]} for key, name in names.items()}
    alone = {key: scores(reward, REPLIES) for key, reward in rewards.items()}
    loaded, load = [], running.load_network
    monkeypatch.setattr(running, "load_network", lambda *given: loaded.append(1) or load(*given))
    found = grades({"rewards": rewards}, REPLIES)
    assert {key: [grade.parts[key] for grade in found] for key in names} == alone
    assert len(loaded) == 1


def reward_model(folder, **keys):
    return {"name": "reward_model", "model": str(folder), **keys}


def as_in_trl(folder, tokenizer, messages, tools=None):
    network = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    network.config.pad_token_id = tokenizer.convert_tokens_to_ids(
        tokenizer.pad_token or tokenizer.eos_token
    )
    text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    return network(ids).logits[0, 0].item()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "no pad token", "a start token", "bert"])
def test_a_reward_model_scores_a_batch_as_trl_scores_each_reply_alone(kind, tmp_path):
    tokenizer = copy.deepcopy(tiny.shared_tokenizer())
    if kind == "no pad token":
        tokenizer.pad_token = None
    if kind == "a start token":
        tokenizer.add_special_tokens({"bos_token": "<s>"})
        tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
        )
    if kind == "bert":
        config = BertConfig(**tiny.SHAPE, vocab_size=len(tokenizer), num_labels=1)
        torch.manual_seed(0)
        save_folder(AutoModelForSequenceClassification.from_config(config), tokenizer, tmp_path)
    else:
        save_reward_model(tmp_path, "gpt2" if kind == "gpt2" else "llama", tokenizer)
    asked = [{"role": "system", "content": "Be brief."}, *ASKED.messages]
    whole = [[*asked, {"role": "assistant", "content": reply}] for reply in REPLIES]
    thought = [f"<think>Hm.</think>{reply}" for reply in REPLIES]
    found = scores(reward_model(tmp_path), thought, system="Be brief.")
    assert found == pytest.approx([as_in_trl(tmp_path, tokenizer, one) for one in whole], abs=1e-5)
    assert len(set(found)) == len(found)


def test_a_reward_model_reads_tools_and_every_turn_of_an_episode(tmp_path):
    tokenizer = families.tokenizer_of("qwen2_5")
    save_reward_model(tmp_path, tokenizer=tokenizer)
    tools = [{"type": "function", "function": {"name": "track"}}]
    dialogue = "track()", "In York.", "York.", ""
    episode = Response(replace(ASKED, tools=json.dumps(tools)), "York.", dialogue=dialogue)
    turns = zip(("assistant", "user", "assistant"), dialogue, strict=False)
    messages = [*ASKED.messages, *({"role": role, "content": text} for role, text in turns)]
    expected = as_in_trl(tmp_path, tokenizer, messages, tools)
    assert scores(reward_model(tmp_path), [episode]) == pytest.approx([expected], abs=1e-5)


def test_a_reply_cannot_write_a_reward_models_control_tokens(tmp_path):
    tokenizer = copy.deepcopy(tiny.shared_tokenizer())
    tokenizer.add_special_tokens({"additional_special_tokens": ["@@turn@@"]})
    save_reward_model(tmp_path, tokenizer=tokenizer)
    classifier = running.Classifier(tmp_path, "rm", torch.float32, "with_policy")
    ids = classifier.encode([*ASKED.messages, {"role": "assistant", "content": "@@turn@@"}], "").ids
    assert tokenizer.convert_tokens_to_ids("@@turn@@") not in ids
    assert tokenizer.decode(ids).endswith("<|assistant|>@@turn@@<|end|>")


def test_a_reward_model_has_a_pass_mark_and_cuts_no_reply(tmp_path):
    save_reward_model(tmp_path, max_position_embeddings=64)
    short, long = grades(reward_model(tmp_path), ["Soon.", "Soon. " * 30])
    assert (short.fault, long.cause) == (None, f"it does not fit in the 64 tokens of {tmp_path}")
    marks = short.score - 0.01, short.score + 0.01
    found = [grades(reward_model(tmp_path, pass_mark=mark), ["Soon."])[0] for mark in marks]
    assert [grade.correct for grade in found] == [True, False]


def test_what_is_no_reward_model_is_refused_rather_than_given_a_random_head(tmp_path):
    untemplated = copy.deepcopy(tiny.shared_tokenizer())
    untemplated.chat_template = None
    cases = {
        save_judge(tmp_path / "writer"): "sequence classifier with one label",
        save_judge(tmp_path / "headless", num_labels=1): "weights are missing, such as score",
        save_reward_model(tmp_path / "plain", tokenizer=untemplated): "no chat template",
    }
    for folder, cause in cases.items():
        with pytest.raises(ReflectoryError, match=cause):
            grades(reward_model(folder), ["Soon."])


def test_code_that_ships_with_a_model_never_runs(tmp_path):
    save_reward_model(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": classes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for given in (reward_model(tmp_path), {"model": str(tmp_path), "criteria": ["a"]}):
        with pytest.raises(ReflectoryError, match="Cannot load"):
            grades(given, ["Soon."])
    assert not (tmp_path / "ran").exists()
