"""Drift from a start, against the KL divergence by transformers alone."""

from statistics import fmean

import pytest
import tiny
import torch
from catalogue import talker

from reflectory import ReflectoryError, measure_drift, train
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.new_tokenizers import word_tokenizer
from reflectory.engine.loading.pretrained import save_model, wrap
from reflectory.engine.loading.resources import Resources
from reflectory.evaluation import drift
from reflectory.evaluation.drift import Drift, StartReplies, summarise_drift

FEW = Drift(prompts=("Hello there.", "Name a fish.", "¿Qué hora es?"), max_new_tokens=6)


def exactly(start, model, replies):
    """Each prompt's mean KL, and its share of changed tokens."""
    for prompt, reply in zip(replies.prompts, replies.replies, strict=True):
        with torch.no_grad():
            p, q = (
                tiny.plain_logprobs(one, prompt + reply)[len(prompt) - 1 : -1]
                for one in (start, model)
            )
        changed = p.argmax(-1) != q.argmax(-1)
        yield float((p.exp() * (p - q)).sum(-1).mean()), float(changed.float().mean())


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_it_is_the_kl_along_the_starts_replies(architecture, monkeypatch, tmp_path):
    start, other = talker(architecture), talker(architecture, seed=1)
    networks = (tiny.network(architecture, seed) for seed in (0, 1))
    monkeypatch.setattr(drift, "KEPT_TOKENS", 10**6)
    FEW.replies_of(start).save(tmp_path / "kept")
    replies = StartReplies.load(tmp_path / "kept")
    kl, changed = zip(*exactly(*networks, replies), strict=True)
    found = replies.drift_of(other)
    assert found["kl"] == pytest.approx(kl, rel=1e-3) and min(kl) > 0.01
    assert found["changed"] == pytest.approx(changed)
    assert replies.drift_of(start) == {"kl": [0] * 3, "changed": [0] * 3, "is_readable": True}

    monkeypatch.setattr(drift, "KEPT_TOKENS", 20)
    coarse = FEW.replies_of(start).drift_of(other)["kl"]
    assert all(0 < bound < whole for bound, whole in zip(coarse, kl, strict=True))


def test_the_tasks_system_prompt_is_left_out_even_from_a_model_that_was_saved_with_it(tmp_path):
    chat = ChatSettings(system="Route the ticket.")
    save_model(wrap(tiny.network(), tiny.shared_tokenizer(), chat, "start"), tmp_path)
    for settings in (chat, ChatSettings()):
        start = Resources({"start": tmp_path}, settings).model("start")
        asked = start.chat.tokenizer.decode(FEW.replies_of(start).prompts[0])
        assert asked == "<|user|>Hello there.<|end|><|assistant|>"
        assert "Route" in start.chat.tokenizer.decode(start.chat.prompt("Hi", 99))


def test_a_tiny_model_is_measured_on_what_fits_and_marked_if_it_cannot_read(capsys):
    words = word_tokenizer(list("abcdefghijklmnop"))
    start, other = (tiny.model(seed=n, tokenizer=words, max_position_embeddings=20) for n in (0, 1))
    found = summarise_drift([Drift().replies_of(start).drift_of(other)])
    assert found["value"] > 0 and not found["is_readable"] and 2 < found["prompts"] < 24
    assert "do not fit in the context" in capsys.readouterr().err
    assert Drift(prompts=["a " * 20, "b"]).replies_of(start) is None


def test_the_interval_covers_the_prompts_and_the_seeds():
    def run(shift):
        return {"kl": [shift + n / 100 for n in range(24)], "changed": [0.5], "is_readable": True}

    alike, apart = (summarise_drift([*map(run, shifts)]) for shifts in ([1, 1, 1], [0.5, 1, 1.5]))
    assert alike["value"] == pytest.approx(apart["value"]) == 1 + fmean(range(24)) / 100
    assert 0 <= apart["low"] < 0.5 < 1 < alike["low"] < alike["value"] < alike["high"] < 1.2


def test_from_python_an_adapter_drifts_further_the_more_it_is_trained(tmp_path):
    save_model(tiny.model(), start := tmp_path / "start")
    found = []
    for rate in (1e-3, 3e-2):
        training = {"steps": 2, "learning_rate": rate, "adapter": {"rank": 2, "merge": False}}
        model = train(
            start, tiny.PROBLEMS, method="sft", output_dir=tmp_path / str(rate), **training
        )
        found.append(measure_drift(model, start, FEW.prompts, max_new_tokens=6))
    assert 0 < found[0].value < found[1].value / 10 and "slight" in str(found[0])
    save_model(tiny.model(tokenizer=tiny.new_tokenizer(280)), tmp_path / "other")
    with pytest.raises(ReflectoryError, match="another tokenizer"):
        measure_drift(tmp_path / "other", start)
    with pytest.raises(ReflectoryError, match="prompts"):
        measure_drift(start, start, "One prompt")
