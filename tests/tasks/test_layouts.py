"""What a row asks and what its answer is, in the layouts that data sets and trainers use."""

import json
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectory.errors import ReflectoryError
from reflectory.tasks.reading.fields import USUAL, Columns
from reflectory.tasks.reading.files import DataFiles
from reflectory.tasks.reading.layouts import Layout
from reflectory.workspace.cli.previews import print_grades


@pytest.fixture
def read(tmp_path):
    def read(*rows, **options):
        """Rows are objects, or the lines of a table."""
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (tmp_path / "data").write_text("\n".join(lines), encoding="utf-8")
        return DataFiles(file=str(tmp_path / "data"), **options).entries()

    return read


def chat(**turns):
    return [{"role": role.rstrip("_"), "content": content} for role, content in turns.items()]


Q = "How many legs do 3 hens have?"
STOCK = "Please reason step by step, and put your final answer within \\boxed{}."


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"instruction": "Halve 48, and add this.", "input": 4}, "Halve 48, and add this.\n\n4"),
        ({"instruction": "Is cat in the word?", "input": "cat"}, "Is cat in the word?\n\ncat"),
        ({"instruction": "Sort these.", "input": [3, 1.5]}, "Sort these.\n\n[3, 1.5]"),
        (
            {"instruction": "Shorten: it was a long day", "input": "it was a long day"},
            "Shorten: it was a long day",
        ),
        ({"instruction": Q, "input": "<noinput>"}, Q),
        ({"question": "Which is larger?", "Input": "7 or 9"}, "Which is larger?\n\n7 or 9"),
        ({"question": Q, "Instructions": "Use Roman numerals."}, f"Use Roman numerals.\n\n{Q}"),
        ({"question": Q, "prompt": "Count in pairs."}, f"Count in pairs.\n\n{Q}"),
        ({"question": Q, "prompt": f"One hen has lost a leg. {Q}"}, f"One hen has lost a leg. {Q}"),
        ({"question": Q, "prompt": f"Question: {Q}\n{STOCK}\nAnswer:"}, Q),
        ({"question": Q, "problem": Q, "query": Q}, Q),
        ({"prompt": chat(user="Hens have two legs.", user_=Q)}, f"Hens have two legs.\n\n{Q}"),
        ({"question": Q, "history": "One hen is ill."}, f"One hen is ill.\n\n{Q}"),
        ({"query": Q, "history": "[]"}, Q),
        (
            {"question": "Ida's?", "table": [["Who", "Age"], ["Ida", 9]]},
            "Who | Age\nIda | 9\n\nIda's?",
        ),
        (
            {"question": "Ida's?", "table": {"header": ["Who", "Age"], "rows": [["Ida", 9]]}},
            "Who | Age\nIda | 9\n\nIda's?",
        ),
        (
            {"question": "Ida's?", "table": [{"who": "Ida", "age": 9}]},
            '{"who": "Ida", "age": 9}\n\nIda\'s?',
        ),
        (
            {"pre_text": ["Up."], "table_1": "T", "post_text": ["Down."], "question": Q},
            f"Up.\n\nT\n\nDown.\n\n{Q}",
        ),
        (
            {"question": Q, "context": {"contexts": ["One.", "Two."], "guess": "6"}},
            f"One.\nTwo.\n\n{Q}",
        ),
        (
            {"question": "What does this code print?", "code": "x = 2\nprint(x * 3)"},
            "x = 2\nprint(x * 3)\n\nWhat does this code print?",
        ),
        (
            {"question": "Count the letters in the word.", "word": "garden"},
            "word: garden\n\nCount the letters in the word.",
        ),
        ({"question": "How old?", "text": "Ida is six."}, "Ida is six.\n\nHow old?"),
        ({"question": Q, "text": f"Q: {Q} A: 6"}, Q),
        ({"question": "What is the total?", "total": "6.0"}, "What is the total?"),
    ],
)
def test_a_question_holds_every_part_that_its_answer_depends_on(row, question, read):
    assert read(row | {"answer": 6})[0].question == question


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rules": "A hen counts twice."}, "'rules'"),
        ({"source": "Hens have two legs. " * 5}, "'source'"),
        ({"prompt": "Write a question about a farm. " * 20}, "'prompt'"),
        ({"x": 3, "y": 4}, "'x', 'y'"),
        ({"tools": ["abacus"]}, "'tools'"),
        ({"meta": {"id": 1, "passage": "Hens have two legs."}}, "'meta.passage'"),
        ({"context": [["Hen", ["A bird."]], ["Leg", ["A limb."]]]}, "'context'"),
        ({"ID": 4, "dataSource": "farm", "level": 2, "checked": True, "copy": Q, "hint": ""}, None),
    ],
)
def test_a_field_that_is_not_read_is_named_unless_it_is_metadata(fields, named, read, capsys):
    assert read({"question": Q, "answer": 6} | fields)[0].question == Q
    said = capsys.readouterr().err
    assert f"not read: {named}." in said if named else not said


def test_a_named_field_can_be_added_or_ignored(read, capsys):
    row = {"question": Q, "answer": 6, "rules": "Count twice.", "photo": "hen.jpg", "x": 1}
    entry = read(row, columns={"context": "rules", "ignore": ["photo", "x"]})[0]
    assert entry.question == f"Count twice.\n\n{Q}" and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"question": Q, "image": "4711"}, "not_text"),
        ({"question": Q, "images": [{"bytes": None, "path": "a.png"}]}, "missing_image"),
        ({"question": Q, "figure": "figures/3.PNG"}, "missing_image"),
        ({"question": Q, "extra_info": {"imageUrl": "https://example.org/3"}}, "not_text"),
        ({"question": f"<image>\n{Q}"}, "not_text"),
        ({"question": "What is in <image 1> here?"}, "not_text"),
        (
            {"prompt": chat(user=[{"type": "image", "value": "a"}, {"type": "text", "text": Q}])},
            "missing_image",
        ),
        ({"prompt": [{"role": "user", "content": Q, "images": ["aGVu"]}]}, "missing_image"),
        ({"prompt": f"<|im_start|>user\n<|vision_start|>{Q}<|im_end|>"}, "not_text"),
        (
            {"prompt": Q, "messages": chat(user="One?", assistant="1", user_="Two?")},
            "several_turns",
        ),
        ({"messages": chat(user="One?", narrator="It rains.", user_=Q)}, "unknown_role"),
        ({"messages": chat(user="<image>", assistant="A hen.", user_=Q)}, "not_text"),
        ({"messages": chat(user=Q, function_call="count(hens")}, "unreadable_call"),
        ({"question": Q, "image": None, "images": [], "has_image": False, "img": ""}, None),
        ({"question": "What is HTML's <video> for?"}, None),
    ],
)
def test_a_row_that_cannot_be_posed_whole_is_dropped(row, fault, read):
    assert read(row | {"answer": 6})[0].fault == fault


RIGHT, WRONG = "The answer is 6.", "The answer is 5."


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat(user=Q), "completion": chat(assistant=RIGHT)},
        {"prompt": Q, "response": {"role": "assistant", "content": RIGHT}},
        {"prompt": Q, "completion": f"{RIGHT}<|im_end|>"},
        {
            "prompt": Q,
            "chosen": chat(user=Q, assistant=RIGHT),
            "rejected": chat(user=Q, assistant=WRONG),
        },
        {
            "prompt": chat(user=Q),
            "chosen": chat(assistant=RIGHT),
            "rejected": chat(assistant=WRONG),
        },
        {"chosen": chat(user=Q, assistant=RIGHT), "rejected": chat(user=Q, assistant=WRONG)},
        {
            "chosen": f"\n\nHuman: {Q}\n\nAssistant: {RIGHT}",
            "rejected": f"\n\nHuman: {Q}\n\nAssistant: {WRONG}",
        },
        {
            "conversations": [{"from": "human", "value": Q}],
            "chosen": {"from": "gpt", "value": RIGHT},
        },
        {"input": {"messages": chat(user=Q)}, "preferred_output": chat(assistant=RIGHT)},
        {"input": chat(user=Q), "output": RIGHT},
        {
            "problem": Q,
            "conversations": [
                {"from": "human", "value": f"{Q} {STOCK}"},
                {"from": "gpt", "value": RIGHT},
            ],
        },
        {"conversation": [{"system": "", "input": Q, "output": RIGHT}]},
        {
            "contents": [
                {"role": "user", "parts": [{"text": Q}]},
                {"role": "model", "parts": [{"text": RIGHT}]},
            ]
        },
        {
            "messages": chat(
                user=[{"type": "input_text", "text": Q}],
                assistant=[{"type": "text", "content": RIGHT}],
            )
        },
        {"text": f"### Human: {Q}### Assistant: {RIGHT}"},
        {"text": f"<s>[INST] {Q} [/INST] {RIGHT} </s>"},
        {
            "instruction": Q,
            "output": RIGHT,
            "text": f"### Instruction:\n{Q}\n\n### Response:\n{RIGHT}",
        },
    ],
)
def test_the_reply_is_found_in_trainers_layouts(row, read, capsys):
    entry = read(row)[0]
    assert (entry.question, entry.answer, entry.solution) == (Q, "6", RIGHT)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("reply", "key", "yes", "no"),
    [
        ("completion", "label", True, False),
        ("completion", "label", 1, 0),
        ("response", "Label", "good", "bad"),
        ("response", "label", "yes", "no"),
        ("completion", "chosen", True, False),
        ("output", "kto_tag", "TRUE", "FALSE"),
        ("response", "reward", 1.0, 0.0),
        ("solution", "is_correct", True, False),
        ("solution", "label", True, False),
        ("answer", "label", True, False),
    ],
)
def test_a_verdict_is_no_answer_and_a_rejected_reply_gives_none(reply, key, yes, no, read):
    found = read({"prompt": Q, reply: RIGHT, key: yes}, {"prompt": "And 4?", reply: WRONG, key: no})
    assert [(e.answer, e.solution) for e in found] == [("6", RIGHT), (None, None)]


@pytest.mark.parametrize(
    ("rows", "answers"),
    [
        ([{"label": False}], ["false"]),
        ([{"label": False, "explanation": "Hens have two legs each."}], ["false"]),
        ([{"label": 0, "response": WRONG}, {"label": 6, "response": WRONG}], ["0", "6"]),
        ([{"label": 0, "response": WRONG, "choices": ["x", "y"]}], ["A"]),
        ([{"label": "no", "response": "The answer is yes."}], ["no"]),
        ([{"answer": "negative", "label": 0}], ["negative"]),
        ([{"answer": 6, "prediction": 5, "correct": False}], ["6"]),
        ([{"answer": 6, "response": WRONG, "label": False}], ["6"]),
    ],
)
def test_a_label_can_still_be_the_answer(rows, answers, read):
    assert [entry.answer for entry in read(*({"question": Q} | row for row in rows))] == answers


@pytest.mark.parametrize(
    "fields",
    [
        {"answer": "Chaque poule a deux pattes, donc il y en a six.", "answer_value": 6.0},
        {"answer": "每只鸡有两条腿。所以是六条。", "short_answer": "6"},
        {"answer": "Each hen has two, so there are six.", "final_answer": "6"},
        {"answer": "3*2=6", "answerInt": 6},
        {"answer": "We double the three and get 6 legs.", "label": 6},
        {"answer": "Cada una tiene dos: 3 * 2 = 6 patas. La respuesta es 6."},
    ],
)
def test_the_working_is_the_solution_and_not_the_answer(fields, read):
    entry = read({"question": Q} | fields)[0]
    assert (entry.answer, entry.solution) == ("6", fields["answer"])


@pytest.mark.parametrize(
    ("lines", "answers"),
    [
        (["question,Answer 1,Answer 2,Answer 3,Correct", "Q,x,y,z,1", "R,x,y,z,2"], "AB"),
        (["question,answer0,answer1,answer2,label", "Q,x,y,z,1", "R,x,y,z,2"], "BC"),
        (["question,choice1,choice2,choice3,label", "Q,x,y,z,0", "R,x,y,z,1"], "AB"),
        (["question,1,2,3,answer", "Q,x,y,z,3", "R,x,y,z,1"], "CA"),
        (
            ["question,Option 1,Option 2,Option 3,Answer", "Q,x,y,z,Option 3", "R,x,y,z,Option 1"],
            "CA",
        ),
        (["question,Answer A,Answer B,Answer C,Right answer", "Q,x,y,z,Y", "R,x,y,z,z"], "BC"),
        (["question,a,b,c,answer", "Q,x,y,z,(b)", "R,x,y,z,C. z"], "BC"),
        (
            ["question,A,B,C,answer", 'Q,x,y,z,"A,C"', "R,x,y,z,BC", "S,x,y,z,c;a"],
            ["A, C", "B, C", "A, C"],
        ),
        (["question,opt1,opt2,opt3,answer", 'Q,x,y,z,"1,3"', "R,x,y,z,2"], ["A, C", "B"]),
    ],
)
def test_options_in_columns(lines, answers, read):
    found = read(*lines)
    assert found[0].question == "Q\nA. x\nB. y\nC. z"
    assert [entry.answer for entry in found] == list(answers)


@pytest.mark.parametrize(
    "answer", [["A", "C"], ["z", "x"], [0, 2], "A and C", "AC", "A C", "[0, 2]"]
)
def test_several_options_to_select_are_one_answer(answer, read):
    entry = read({"question": "Q", "choices": ["x", "y", "z"], "answer": answer})[0]
    assert (entry.answer, entry.aliases, entry.fault) == ("A, C", (), None)


def test_options_may_carry_their_own_flags(read):
    options = [{"text": text, "correct": text != "y"} for text in "xyz"]
    assert read({"question": "Q", "options": options})[0].answer == "A, C"


def test_a_number_that_is_both_an_option_and_a_position_is_refused(read):
    with pytest.raises(ReflectoryError, match="choice_answers"):
        read("question,Answer 1,Answer 2,Correct Answer", "Q,2,1,1")


@pytest.mark.parametrize(
    "layout",
    [
        lambda wrong: {f"distractor{n}": text for n, text in enumerate(wrong, 1)},
        lambda wrong: {f"Wrong Answer {x}": text for x, text in zip("ABC", wrong, strict=True)},
        lambda wrong: {"incorrect_answers": wrong},
    ],
)
def test_wrong_options_are_shuffled_with_the_right_one(layout, read):
    def rows(seed):
        for n in range(400):
            wrong = random.Random(seed + n).sample(["1,000", "2", "3"], 3)
            yield {"question": f"Question {n}?", "correct_answer": "4.0"} | layout(wrong)

    found = read(*rows(0))
    assert all(f"\n{entry.answer}. 4.0" in entry.question for entry in found)
    assert all(sorted(entry.choices) == ["1,000", "2", "3", "4.0"] for entry in found)
    assert all(70 < count < 130 for count in Counter(entry.answer for entry in found).values())
    assert [entry.question for entry in read(*rows(1))] == [entry.question for entry in found]


@pytest.mark.parametrize(
    "reference",
    [
        '{"name": "Ida", "height": 1.50}',
        '{"value": 3, "unit": "kg"}',
        '[{"text": "Ida", "type": "person"}]',
        '{"note": "the answer is 4"}',
        '{"ids": [1, 2], "more": null}',
    ],
)
def test_json_can_be_the_reference(reference, read):
    cell = reference.replace('"', '""')
    assert read("question,answer", f'Q,"{cell}"')[0].answer == reference
    assert read("input,output", f'Q,"{cell}"')[0].answer == reference
    assert read(f'{{"question": "Q", "answer": {reference}}}')[0].answer == reference


@pytest.mark.parametrize(
    "rows",
    [
        ["question,answer", 'Who came?,"[""Ida"", ""Ida Berg""]"'],
        ["question,answer", "Who came?,\"['Ida', 'Ida Berg']\""],
        [{"question": "Who came?", "answer": ["Ida", "Ida Berg"]}],
    ],
)
def test_a_list_of_texts_gives_aliases_however_it_is_saved(rows, read, capsys):
    [entry] = read(*rows)
    assert (entry.answer, entry.aliases) == ("Ida", ("Ida Berg",))
    assert "counts as a right answer by itself" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("question", "key", "value"),
    [
        ("Decode KHOOR with the key.", "key", 3),
        ("Translate 'dog'.", "target_language", "French"),
        ("Was the year a leap year?", "year", 1900),
    ],
)
def test_a_needed_field_is_named_though_it_looks_like_metadata(question, key, value, read, capsys):
    read({"question": question, key: value, "level": 2, "answer": "x"})
    assert f"not read: '{key}'." in capsys.readouterr().err


def test_a_file_of_dropped_rows_is_not_said_to_lack_answers(read, capsys):
    assert read({"question": "Which?", "image": "a.png", "answer": "3"})[0].fault == "missing_image"
    assert "no answers" not in capsys.readouterr().err


def test_a_chain_of_thought_beside_the_options_is_the_solution(read):
    row = {"question": "Q", "options": ["x", "y"], "answer": "B", "cot_content": "It is not x."}
    assert read(row)[0].solution == "It is not x."


def test_what_stands_beside_a_list_of_rows_belongs_to_each(read):
    whole = {"instruction": "Reply in words.", "examples": [{"input": Q, "target": "six"}] * 2}
    assert [entry.question for entry in read(whole)] == [f"Reply in words.\n\n{Q}"] * 2


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            ["Tom a 3 chats, et en donne 1. Combien ?\t2", "Given x, output, or y: why?\t7"],
            ["2", "7"],
        ),
        (["Wie viel ist die Hälfte von 3?;1,5", "Und die Hälfte davon?;0,75"], ["1.5", "0.75"]),
        (
            ["q1,What is the opposite of output?,input", "q2,What does a query get?,answer"],
            ["input", "answer"],
        ),
        (["Which one purrs?,dog,cat,B,pets", "Which one barks?,dog,cat,A,pets"], ["B", "A"]),
        (["Plants need,light,salt,A", "Fish have,fur,fins,B"], ["A", "B"]),
        (["Week 3", "2+2,4", "3*3,9"], ["4", "9"]),
        (["小明有三个苹果，吃了一个，还剩几个？,2"], ["2"]),
        (
            ["What do programs read?,Inputs,Output,Cats,A", "Which one purrs?,Dogs,Cats,Hens,B"],
            ["A", "B"],
        ),
        (
            ['"Which word is\nanswer\nin French?",oui,réponse,B', "Which one purrs?,Cats,Hens,A"],
            ["B", "A"],
        ),
    ],
)
def test_a_table_with_no_header_is_read_unaided(lines, expected, read):
    assert [entry.answer for entry in read(*lines)] == expected


@pytest.mark.parametrize(
    "lines",
    [
        ["Frage,Antwort", "Was ist 2 + 2?,4"],
        ["What is 2 + 2?,4,easy", "What is 3 + 3?,6,easy"],
        ["If x is 2 and y is 3, what is x + y?", "If a hen has 2 legs, how many have 3 hens?"],
        ["What is 2 + 2?,4,easy,sums,1", "What is 3 + 3?,6,easy,sums,2"],
        ["Hund,dog", "Katze,cat"],
    ],
)
def test_columns_that_are_not_evident_are_asked_for(lines, read):
    with pytest.raises(ReflectoryError, match="by position from 0"):
        read(*lines)


@pytest.mark.parametrize("header", [[], ["Antwort,Stufe,Frage"], ["0,1,2"], ["answer,,question"]])
def test_columns_can_be_given_by_position(header, read):
    found = read(
        *header,
        "1,easy,What is 3 - 2?",
        "0,hard,What is 2 - 2?",
        columns={"question": 2, "answer": "0"},
    )
    assert [(e.question, e.answer) for e in found] == [
        ("What is 3 - 2?", "1"),
        ("What is 2 - 2?", "0"),
    ]


def test_options_can_be_given_by_position_and_a_position_must_exist(read):
    lines = "B,Purrs,dog,cat,", "A,Barks,dog,cat,hen"
    found = read(*lines, columns={"question": 1, "answer": 0, "choices": [2, 3, 4]})
    assert (found[0].question, found[0].answer) == ("Purrs\nA. dog\nB. cat", "B")
    with pytest.raises(ReflectoryError, match="lacks the answer column 7"):
        read(*lines, columns={"question": 1, "answer": 7})


def test_evident_options_are_kept_when_only_the_question_and_answer_are_given(read):
    found = read("Which one purrs?,dog,cat,B", columns={"question": 0, "answer": 3})
    assert (found[0].question, found[0].answer) == ("Which one purrs?\nA. dog\nB. cat", "B")


NAMES = st.sampled_from(sorted({*" ".join(USUAL.values()).split(), "system", "history", "table"}))
TEXTS = st.sampled_from(["", "x", "A", "1", "true", "[INST] Q [/INST]", '["x"]', RIGHT, "user"])
INNER = st.sampled_from(
    ["role", "content", "text", "value", "type", "label", "rows", "stem", "name"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | TEXTS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(INNER, values, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(NAMES, VALUES, max_size=5), st.booleans())
def test_any_row_is_read_or_refused_with_advice(row, has_question):
    row = {"question": Q} | row if has_question else row
    try:
        entry = Layout(Columns(), [row]).entry("here", row)
    except ReflectoryError as error:
        assert "columns" in str(error) or "differ" in str(error)
    else:
        assert entry.fault or isinstance(entry.question, str)


def test_the_grade_command_reads_a_list_of_options_as_one_answer(tmp_path, capsys):
    row = {"question": "Which?", "choices": ["x", "y", "z"], "answer": ["A", "C"]}
    rows = [row | {"response": f"The answer is {given}."} for given in ("A, C", "A", "C")]
    (tmp_path / "rows").write_text("\n".join(map(json.dumps, rows)))
    print_grades(tmp_path / "rows", "auto")
    grades = [json.loads(line)["correct"] for line in capsys.readouterr().out.splitlines()]
    assert grades == [True, False, False]
