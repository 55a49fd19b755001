import catalogue
import pytest
import tiny
from catalogue import first_step, method
from stand_in import completion, question_of, serving

from reflectory import endpoints
from reflectory.engine.trajectory import Request
from reflectory.errors import ReflectoryError
from reflectory.methods.distillation.ovd import likeliest_digits, read_grade

PROBLEMS = catalogue.questions()


@pytest.mark.parametrize(
    ("reply", "grade"),
    [
        ("7", 7),
        ("Grade: 0.", 0),
        ("<think>2?</think>9/9", 9),
        ("Step 1 is right, and step 2 is not.\n\n**Grade from 0 to 9:** 4 out of 9", 4),
        ("8\nIt takes 3 steps.", 8),
        *((bad, None) for bad in ("10", "7.5", "-3", "good", "6 or 7", "7/10", "3\nGrade: 8")),
        *((bad, None) for bad in ("It has 2 errors.", "<think>\n7")),
    ],
)
def test_an_endpoints_grade_is_one_digit_on_a_line_of_its_own(reply, grade):
    assert read_grade(reply) == grade


@pytest.fixture
def graded(tmp_path, monkeypatch):
    """A step with a teacher that gives these grades in turn, and whose own answer is right."""

    def answer(request):
        asked = question_of(request)
        return completion(given[len(asked) % len(given)] if asked.startswith("Grade") else "ok")

    def step(*grades, **settings):
        given[:] = grades
        teacher = {"url": url, "name": "-".join(grades)}
        chosen = method("ovd", teacher=teacher, grade_prompt="Grade {attempt}", kl=0, **settings)
        return first_step(chosen, PROBLEMS, tiny.InMemory())

    given = []
    monkeypatch.setenv(endpoints.REPLIES, str(tmp_path))
    with serving(answer) as url:
        yield step


def own_replies():
    return first_step(method("grpo"), PROBLEMS, tiny.InMemory())[1]


def test_a_reply_is_replaced_on_its_grade_alone(graded):
    own = own_replies()
    assert {t.reward for t in own} == {0, 1}
    assert [t.text for t in graded("7")[1]] == [t.text for t in own]
    step, replies, gradient = graded("6")
    assert {t.text for t in replies} == {"ok"}
    # This teacher is always right, which leaves nothing to learn.
    assert step.metrics()["tied_groups"] == 1 and not gradient.any()


def test_wrong_replies_are_replaced_on_request(graded):
    found = [t.text for t in graded("8", replace_wrong=True)[1]]
    assert found == [t.text if t.reward else "ok" for t in own_replies()]


def test_a_reply_stays_if_its_grade_is_unreadable_and_a_teacher_of_no_grades_is_refused(graded):
    step = graded("0", "fine")[0]
    assert 0 < step.metrics()["unreadable_grades"] < 1
    assert step.metrics()["replaced"] == pytest.approx(1 - step.metrics()["unreadable_grades"])
    with pytest.raises(ReflectoryError, match=r"None of fine's 12 replies .* 'fine'"):
        graded("fine")


@pytest.mark.parametrize("thinks", [False, True])
def test_a_models_grade_is_its_likeliest_digit_after_the_opening(thinks):
    tokenizer = tiny.new_tokenizer()
    if thinks:
        tokenizer.chat_template += "{% if add_generation_prompt %}<think>\n{% endif %}"
    teacher, expected = tiny.model(tokenizer=tokenizer), []
    chat, closed = teacher.chat, "\n</think>\n\n" * thinks
    digits = [chat.encode(f"Grade:{digit}")[-1] for digit in range(10)]
    for problem in tiny.PROBLEMS:
        read = [*chat.prompt(problem.question, 999), *chat.encode(closed), *chat.encode("Grade:")]
        expected.append(int(tiny.plain_logprobs(tiny.network(), read)[-1, digits].argmax()))
    assert len(set(expected)) > 1
    assert likeliest_digits(teacher, [*map(Request, tiny.PROBLEMS)], "Grade:", 256) == expected


def test_the_teacher_may_have_another_tokenizer():
    teacher = tiny.model(seed=1, tokenizer=tiny.new_tokenizer(280))
    teacher.chat.stop_ids += tuple(range(150, 240))
    step, replies, gradient = first_step(method("ovd"), PROBLEMS, tiny.InMemory(teacher=teacher))
    assert step.metrics()["replaced"] > 0 and gradient.any()
    for reply in replies:
        expected = tiny.plain_logprobs(tiny.network(), reply.tokens)[-2, reply.tokens[-1]]
        assert reply.sampler_logprobs[-1] == pytest.approx(expected.item(), abs=1e-4)
