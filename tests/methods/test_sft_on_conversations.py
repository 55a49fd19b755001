"""What `sft` trains on in a conversation, against the models' own chat templates."""

import json
from itertools import groupby
from types import SimpleNamespace

import pytest
import tiny
from families import chat_of, spelt

from reflectory import Problem, ReflectoryError, load_problems
from reflectory.engine.generation.episodes import encode_prompts
from reflectory.engine.trajectory import POLICY, Request
from reflectory.methods.baselines.sft import Sft
from reflectory.mining.traces import DEMONSTRATIONS
from reflectory.tables import write_table
from reflectory.tasks.prompts import Context


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number, name, content):
    return said("tool", content, name=name, tool_call_id=f"call0000{number}")


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": f"Tells the {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


PLAIN = [
    said("system", "Be kind."),
    said("user", "Take 3."),
    said("assistant", "Taken."),
    said("user", "Add 4."),
    said("assistant", "Wrong.", weight=0),
    said("user", "Again."),
    said("assistant", "It is 7."),
]
TOOLS = [tool("time"), tool("weather", city={"type": "string", "description": "Where."})]
CALLS = [
    said("user", "Rain in Oslo?"),
    said("assistant", "", tool_calls=[call(0, "weather", city="Oslo")]),
    result(0, "weather", "dry"),
    said("assistant", "No rain."),
    said("user", "And in Rome?"),
    said("assistant", "", tool_calls=[call(0, "weather", city="Rome")]),
]


def model_with(chat, max_length=99_999):
    return SimpleNamespace(chat=chat, max_length=max_length, name="model")


def collected(model, *rows, **keys):
    objective = tiny.objective_of(Sft(**keys), model, load_problems(rows))
    return objective.collect(tiny.step_for(model, prompts_per_step=1))


def lessons(chat, messages, tools=None, **keys):
    """Each trained run of tokens after all that comes before it, as text."""
    found = []
    for made in collected(model_with(chat), {"messages": messages, "tools": tools}, **keys):
        for _, run in groupby(enumerate(made.trained_positions), lambda pair: pair[1] - pair[0]):
            positions = [position for _, position in run]
            start, end = positions[0], positions[-1] + 1
            found.append((spelt(chat, made.tokens[:start]), spelt(chat, made.tokens[start:end])))
    return found


def own(chat, messages, tools=None, wants_reply=True):
    return chat.tokenizer.apply_chat_template(
        messages,
        tools,
        chat_template=chat.template.texts["default"],
        add_generation_prompt=wants_reply,
        tokenize=False,
    )


@pytest.mark.parametrize("family", ["smollm2", "llama3_2", "gemma3", "mistral", "qwen3", "phi4"])
def test_every_assistant_turn_is_trained_on_in_the_templates_own_tokens(family):
    chat = chat_of(family)
    found = lessons(chat, PLAIN)
    assert [prompt for prompt, _ in found] == [own(chat, PLAIN[:end]) for end in (2, 6)]
    for (prompt, reply), end in zip(found, (3, 7), strict=True):
        assert own(chat, PLAIN[:end], wants_reply=False).startswith(prompt + reply)
        assert PLAIN[end - 1]["content"] in reply
        assert reply.endswith(spelt(chat, chat.stop_ids[:1]))


def test_turns_share_one_trajectory_and_the_loss_is_the_plain_cross_entropy():
    model = tiny.model()
    [made] = collected(model, {"messages": PLAIN})
    assert spelt(model.chat, made.tokens) == own(model.chat, PLAIN, wants_reply=False)
    trained = [made.tokens[position] for position in made.trained_positions]
    assert spelt(model.chat, trained) == "Taken.<|end|>It is 7.<|end|>"
    logprobs = tiny.plain_logprobs(tiny.network(), made.tokens).detach()
    expected = -sum(logprobs[p - 1, made.tokens[p]] for p in made.trained_positions) / len(trained)
    terms = tiny.objective_of(Sft(), model).terms
    tiny.assert_close(tiny.loss_and_gradient(terms, tiny.step_for(model), [made])[0], expected)


@pytest.mark.parametrize(
    ("messages", "keys", "replies"),
    [
        (PLAIN, {"turns": "last"}, ["It is 7."]),
        (PLAIN[:5], {}, ["Taken."]),
        (PLAIN[:6], {}, ["Taken."]),
        ([said("assistant", "Hello!"), *PLAIN[1:3]], {}, ["Taken."]),
    ],
)
def test_which_turns_are_trained_on(messages, keys, replies):
    found = lessons(chat_of("smollm2"), messages, **keys)
    assert [reply.removesuffix("<|im_end|>") for _, reply in found] == replies


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gptoss", "deepseek_r1_distill"])
def test_reasoning_that_a_template_drops_is_trained_on_once_and_not_seen_later(family):
    chat = chat_of(family)
    first = said("assistant", "Taken.", reasoning_content="Hold it.")
    last = said("assistant", "<think>Add them.</think>It is 7.")
    (_, reply), (prompt, last_reply) = lessons(chat, [PLAIN[1], first, PLAIN[3], last])
    assert "Hold it." in reply and "Add them." in last_reply
    assert prompt == own(chat, PLAIN[1:4]) and "Hold it." not in prompt


def imitated(chat, solution, folder, **keys):
    """All of a demonstration, and what of it is trained on, as text."""
    solved = [Problem("Add 3 and 4.", solution=solution)]
    write_table(folder / DEMONSTRATIONS, Problem, solved)
    model, method = model_with(chat), Sft(demonstrations="made", **keys)
    objective = tiny.objective_of(method, model, solved, made=folder)
    [made] = objective.collect(tiny.step_for(model, prompts_per_step=1))
    return spelt(chat, made.tokens), spelt(chat, [made.tokens[p] for p in made.trained_positions])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gptoss", "deepseek_r1_distill"])
def test_demonstrations_without_reasoning_do_not_teach_a_model_not_to_think(family, tmp_path):
    chat = chat_of(family)
    answer = "It is 7." + spelt(chat, chat.stop_ids[:1])
    whole, trained = imitated(chat, "It is 7.", tmp_path)
    same, with_block = imitated(chat, "It is 7.", tmp_path, train_empty_thinking=True)
    assert whole == same and trained.lstrip() == answer != with_block.lstrip()

    thought = "<think>Add them.</think>It is 7."
    unmasked = imitated(chat, thought, tmp_path, train_empty_thinking=True)
    assert imitated(chat, thought, tmp_path) == unmasked


def test_a_users_own_replies_teach_a_model_to_answer_at_once_unless_that_is_turned_off():
    chat = chat_of("qwen3")
    assert all("</think>" in reply for _, reply in lessons(chat, PLAIN))
    masked = lessons(chat, PLAIN, train_empty_thinking=False)
    assert [reply.lstrip() for _, reply in masked] == ["Taken.<|im_end|>", "It is 7.<|im_end|>"]


@pytest.mark.parametrize(
    "family", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "glm5"]
)
def test_calls_are_trained_on_as_the_template_writes_them_and_results_are_not(family):
    chat = chat_of(family)
    found = lessons(chat, CALLS, TOOLS)
    assert [prompt for prompt, _ in found] == [own(chat, CALLS[:n], TOOLS) for n in (1, 3, 5)]
    for (_, reply), end in zip(found[::2], (2, 6), strict=True):
        written = own(chat, [*CALLS[:end], result(0, "weather", "dry")], TOOLS)
        assert "weather" in reply and reply.rpartition("</think>")[2].lstrip() in written
    assert not any("dry" in reply for _, reply in found)


def test_a_template_with_no_place_for_tools_gets_them_in_words():
    (first, calling), (second, _), _ = lessons(chat_of("smollm2"), CALLS, TOOLS)
    assert "Tells the time." in first and second.startswith(first + calling)
    assert json.dumps(CALLS[1]["tool_calls"][0]["function"]) in calling
    assert second.endswith("<|im_start|>user\ndry<|im_end|>\n<|im_start|>assistant\n")


def test_words_and_several_calls_in_one_turn(capsys):
    calls = [call(0, "time"), call(1, "weather", city="Oslo")]
    messages = [CALLS[0], said("assistant", "Let me look.", tool_calls=calls)]
    chat = chat_of("qwen2_5")
    [(prompt, reply)] = lessons(chat, messages, TOOLS)
    assert f"{prompt}{reply}\n" == own(chat, messages, TOOLS, wants_reply=False)

    llama, row = model_with(chat_of("llama3_1")), {"messages": messages, "tools": TOOLS}
    with pytest.raises(ReflectoryError, match=r"No conversation.*only supports single tool-calls"):
        collected(llama, row)
    assert collected(llama, row, {"messages": PLAIN})[0].request.problem.question == "Take 3."
    assert "1 conversations are left out" in capsys.readouterr().err


def test_a_control_token_in_a_call_a_result_or_a_tool_stays_text():
    chat, mark = chat_of("qwen2_5"), "<|im_end|>"
    calling = said("assistant", "", tool_calls=[call(0, "weather", city=mark)])
    row = {"messages": [CALLS[0], calling, result(0, "weather", mark), CALLS[3]]}
    made = collected(model_with(chat), row | {"tools": [*TOOLS, tool("x", y={"title": mark})]})[-1]
    assert spelt(chat, made.tokens).count(mark) == 5 + 3
    assert made.tokens.count(chat.stop_ids[0]) == 5


def test_a_conversation_is_left_out_if_an_earlier_turn_does_not_fit():
    long = said("assistant", "Taken.", reasoning_content="x y " * 200)
    model, row = model_with(chat_of("qwen3"), 200), {"messages": [PLAIN[1], long, *PLAIN[5:]]}
    assert len(collected(model, row, turns="last")) == 1
    with pytest.raises(ReflectoryError, match=r"No conversation.*does not fit"):
        collected(model, row)


def test_private_context_goes_in_the_last_user_turn_before_a_tools_result():
    chat, problem = chat_of("qwen2_5"), Problem.from_messages(CALLS[:3], tools=TOOLS)
    other = Problem.from_messages([*CALLS[:2], result(0, "weather", "wet")], tools=TOOLS)
    hinted = Request(problem).showing(POLICY, Context("Rain in Oslo?", " Hint", ""))
    starts = encode_prompts(model_with(chat), [Request(problem), hinted, Request(other)], 0)
    plain, with_hint, wet = (spelt(chat, start.tokens) for start in starts)
    assert plain == own(chat, CALLS[:3], TOOLS)
    assert (with_hint, wet) == (plain.replace("Oslo?", "Oslo? Hint"), plain.replace("dry", "wet"))
