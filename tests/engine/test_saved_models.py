"""A saved model gives its tested replies under plain transformers."""

import pytest
import tiny
import torch
from families import tokenizer_of
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.lora import Adapter
from reflectory.engine.loading.pretrained import save_folder, save_model
from reflectory.engine.loading.resources import Resources

SYSTEM = 'Say "né" {{ 1 }} %} \\boxed{}\n{#- reflectory: system -#} 🙂'
SETTINGS = ChatSettings(system=SYSTEM, template_options={"enable_thinking": False})
ASKED = [{"role": "user", "content": "What is 2 + 2?"}]


def published(name, folder):
    """With a start token, and a generation config that samples and penalises repeats."""
    tokenizer = tokenizer_of(name or "qwen2")
    start = [("<s>", tokenizer.bos_token_id)]
    processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    tokenizer.backend_tokenizer.post_processor = processor
    tokenizer.chat_template = name and tokenizer.chat_template
    network = tiny.network(tokenizer=tokenizer)
    network.generation_config.update(do_sample=True, repetition_penalty=5.0, no_repeat_ngram_size=1)
    save_folder(network, tokenizer, folder)
    return folder


def loaded(folder, settings=SETTINGS):
    return Resources({"it": folder}, settings).trainable("it")


def as_tested(model):
    prompt = model.chat.prompt(ASKED[0]["content"], 9999)
    [reply] = tiny.sample(model, [prompt], Sampling(temperature=0, max_new_tokens=24), 0)
    return prompt + reply.tokens


def by_transformers(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")
    network = AutoModelForCausalLM.from_pretrained(folder)
    return network.generate(**inputs, max_new_tokens=24)[0].tolist()


@pytest.mark.parametrize("name", ["qwen3", "gemma", "llama3_2", None])
def test_plain_transformers_repeats_the_test_and_a_second_save_doubles_nothing(name, tmp_path):
    model = loaded(published(name, tmp_path / "start"))
    expected = as_tested(model)
    assert model.chat.tokenizer.decode(expected).count(SYSTEM) == 1
    save_model(model, first := tmp_path / "first")
    assert by_transformers(first) == expected

    again = loaded(first)
    assert as_tested(again) == as_tested(loaded(first, ChatSettings())) == expected
    assert again.chat.observation("5") == model.chat.observation("5")
    save_model(again, second := tmp_path / "second")
    assert len({(folder / "chat_template.jinja").read_bytes() for folder in (first, second)}) == 1

    other = ChatSettings(system="Other.", template_options={"enable_thinking": True})
    assert as_tested(loaded(first, other)) == as_tested(loaded(tmp_path / "start", other))


@pytest.mark.parametrize("merge", [True, False])
def test_so_does_a_model_with_an_adapter(merge, tmp_path):
    save_model(loaded(published("qwen3", tmp_path / "hub")), tmp_path / "start")
    model = loaded(tmp_path / "start")
    Adapter(rank=2).attach(model, 0)
    for parameter in model.network.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.05)
    save_model(model, tmp_path / "out", merge)
    assert (
        by_transformers(tmp_path / "out") == as_tested(model) != by_transformers(tmp_path / "start")
    )


def test_a_pipeline_repeats_it_and_takes_a_callers_own_settings(tmp_path):
    model = loaded(published("qwen3", tmp_path / "start"))
    save_model(model, tmp_path / "out")
    chat = pipeline("text-generation", model=str(tmp_path / "out"), device="cpu")
    [made] = chat(ASKED, max_new_tokens=24, return_tensors=True)
    assert made["generated_token_ids"] == as_tested(model)
    own = [{"role": "system", "content": "Mine."}, *ASKED]
    options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": True}
    text = chat.tokenizer.apply_chat_template(own, **options)
    assert "Mine." in text and SYSTEM not in text and "<think>" not in text
