"""The example in docs/how-to/tracking.md."""

import re
from pathlib import Path

import pytest
import tiny

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.pretrained import save_model, wrap
from reflectory.engine.loading.resources import Resources
from reflectory.evaluation.benchmarks import Evaluation, read_responses

PAGE = (Path(__file__).parents[2] / "docs/how-to/tracking.md").read_text()
CODE = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
WITH_OPTION = "{% if mood %}{{ mood }}{% endif %}"


@pytest.mark.parametrize(
    "chat",
    [ChatSettings(), ChatSettings(system="Be 'brief'.", template_options={"mood": "Gladly."})],
)
def test_it_gives_the_replies_of_the_evaluation(chat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = tiny.new_tokenizer()
    tokenizer.chat_template = WITH_OPTION + tokenizer.chat_template
    network = tiny.network(tokenizer=tokenizer)
    network.generation_config.update(do_sample=True, repetition_penalty=1.3)  # as publishers do
    save_model(wrap(network, tokenizer, chat, "start"), folder := Path("models/students/ARM-SEED"))
    tested = Resources({"student": folder}, chat).model("student")
    Evaluation(max_new_tokens=12).run(
        LocalGenerator(tested), {"exam": tiny.PROBLEMS[:4]}, Path("responses")
    )

    attempts = read_responses(Path("responses"))["exam"]
    assert len({attempt.response for attempt in attempts}) > 1
    for attempt in attempts:
        asking = re.sub('"Tom .*?"', repr(attempt.question), CODE).replace("512", "12")
        exec(asking, {"print": (printed := []).append})
        assert printed == [attempt.response]
