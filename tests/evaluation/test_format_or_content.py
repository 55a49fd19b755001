"""An arm that learns only the answer's format is no better than a prompt, and one with more is."""

import csv
import random
from dataclasses import replace
from itertools import product

import pytest
import tiny
import torch
from torch.nn.utils.rnn import pad_sequence

from reflectory import Problem, ReflectoryError, compare, evaluate, train
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.new_tokenizers import word_tokenizer
from reflectory.engine.loading.pretrained import save_as_tested
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.page import write_report
from reflectory.evaluation.report.verdict import verdicts
from reflectory.evaluation.rivals.prompts import RivalPrompt
from reflectory.runs.models import model_folder

COLOURS = ["red", "green", "blue", "grey"]
THINGS = ["hat", "cup", "pen", "box", "key", "bag", "mat", "jar"]
NAMES = [first + last for first, last in product("bdfgklmnprst", ("ana", "eno", "iku"))]
KNOWN = THINGS[:4]  # pre-training teaches the wrong colour for the others


def is_right(response, answer):
    return response.strip() == answer


def problems(names, things=THINGS):
    answers = {thing: COLOURS[THINGS.index(thing) % 4] for thing in things}
    return [
        Problem(f"{name} {thing}", answers[thing], answers[thing])
        for name in names
        for thing in things
    ]


def pretrained(folder):
    """It answers in the style of the earlier turns. Without any, it mostly hedges."""
    tokenizer = word_tokenizer([*COLOURS, *THINGS, *NAMES, "perhaps"])
    network = tiny.network(tokenizer=tokenizer, attention_dropout=0, initializer_range=0.05)
    chat, draw = Chat(tokenizer, ChatSettings()), random.Random(0)
    believed = {thing: COLOURS[(n + (thing not in KNOWN)) % 4] for n, thing in enumerate(THINGS)}

    def document():
        style, things = "perhaps " * (draw.random() < 0.8), draw.choices(THINGS, k=6)
        *earlier, last = (
            Problem(f"{draw.choice(NAMES)} {t}", solution=style + believed[t]) for t in things
        )
        messages = RivalPrompt("", "", tuple(earlier)).messages(last)
        return torch.tensor([*chat.encode_messages(messages, 99).ids, *chat.solution(last)])

    documents = pad_sequence([document() for _ in range(400)], True, -100)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-2)
    for _ in range(150):
        batch = documents[draw.sample(range(len(documents)), 16)]
        network(batch.clamp(min=0), labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    save_as_tested(network, chat, folder)
    return folder


def reported(folder, start, **arms):
    """The rows and the verdict of a report on these results of `evaluate`."""
    prompts = {"exam": start.rival.prompt}
    rival = EvaluatedModel("rival", "rival", [{"exam": start.rival.replies}], prompts=prompts)
    subjects = [EvaluatedModel("base", "start", [{"exam": start.replies}], rival=rival)]
    for name, result in arms.items():
        trained = "sft", "base", {f"{name}-0": []}
        subjects.append(EvaluatedModel(name, "student", [{"exam": result.replies}], *trained))
    return (rows := write_report(folder, subjects, {}, {})), verdicts(rows)


def test_on_a_tiny_transformer_that_follows_examples(tmp_path):
    start = pretrained(tmp_path / "start")
    tested, lessons = problems(NAMES[:10]), problems(NAMES[10:])

    def taught(name, rows):
        training = {"steps": 30, "prompts_per_step": 8, "learning_rate": 3e-3}
        return train(start, rows, method="sft", output_dir=tmp_path / name, **training)

    models = {"format": taught("a", problems(NAMES[10:], KNOWN)), "content": taught("b", lessons)}
    before = evaluate(start, tested, is_right, rivals_from=lessons, max_new_tokens=4)
    after = {
        name: evaluate(one, tested, is_right, max_new_tokens=4) for name, one in models.items()
    }
    (base, form, content), said = reported(tmp_path, before, **after)

    assert base["accuracy"] < 0.25 and base["rival"]["value"] == 0.5
    assert form["gain_low"] > 0.1 and form["over_rival_low"] < 0 < form["over_rival_high"]
    assert "format (sft) improved on base" in said[0]
    assert "not shown to be any better than a prompt" in said[0]
    assert content["over_rival_low"] > 0.3 and "also beats base with its best prompt" in said[1]
    assert "4 solved examples. It gets 50.0%" in said[2]

    assert "not shown to be any better than a prompt" in str(compare(after["format"], before))
    direct = compare(
        models["content"], start, tested, is_right, rivals_from=lessons, max_new_tokens=4
    )
    assert direct == compare(after["content"], before) and "also beats" in str(direct)
    assert direct.over_rival == pytest.approx(content["over_rival"])


@pytest.mark.slow
def test_on_smollm2(tmp_path, public_data):
    """Shuffled labels can teach only that a reply is one of the eight words."""
    teams = {
        "delivery": "card_arrival",
        "pin": "change_pin",
        "transfer": "failed_transfer",
        "cash": "atm_support",
        "identity": "verify_my_identity",
        "exchange": "exchange_rate",
        "refund": "request_refund",
        "fraud": "lost_or_stolen_card",
    }
    try:
        start = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    except ReflectoryError as error:
        pytest.skip(f"SmolLM2 cannot be had here: {error}")

    def messages(split, each):
        with (public_data / f"intents/banking77_{split}.csv").open() as file:
            rows = [*csv.DictReader(file)]
        texts = {t: [r["text"] for r in rows if r["category"] == i] for t, i in teams.items()}
        return [Problem(text, team, team) for team in teams for text in texts[team][:each]]

    tested, lessons = messages("test", 12), messages("train", 30)
    words = random.Random(0).sample([problem.answer for problem in lessons], len(lessons))
    shuffled = [replace(p, answer=w, solution=w) for p, w in zip(lessons, words, strict=True)]
    chat = {"system": f"Name the team for this message: {', '.join(teams)}."}
    test = {"chat": chat, "max_new_tokens": 6}
    before = evaluate(start, tested, "exact", rivals_from=lessons, rivals={"problems": 32}, **test)
    after = {}
    for name, rows, steps in ("format", shuffled, 6), ("content", lessons, 24):
        training = {"steps": steps, "prompts_per_step": 8, "learning_rate": 1e-4}
        model = train(start, rows, method="sft", output_dir=tmp_path / name, chat=chat, **training)
        after[name] = evaluate(model, tested, "exact", **test)
    (base, form, content), said = reported(tmp_path, before, **after)
    print(*said, sep="\n")
    assert base["rival"]["examples"] == 8 and base["rival"]["value"] > base["accuracy"]
    assert form["gain"] > 0 >= form["over_rival_low"] and "also beats" not in said[0]
    assert content["over_rival_low"] > 0 and "also beats" in said[1]


def test_mistaken_calls_are_refused_before_a_model_is_loaded():
    tested = problems(NAMES[:1])
    with pytest.raises(ReflectoryError, match="`rivals` needs `rivals_from`"):
        evaluate("./nowhere", tested, rivals={"examples": 2})
    with pytest.raises(ReflectoryError, match=r"None of the `rivals_from` .*in_test_set"):
        evaluate("./nowhere", tested, rivals_from=tested)
    pairs = [{"prompt": "Hello", "chosen": "Good day.", "rejected": "Go away."}]
    with pytest.raises(ReflectoryError, match="Pairs and thumbs have no rival"):
        evaluate("./nowhere", pairs, rivals_from=pairs)
