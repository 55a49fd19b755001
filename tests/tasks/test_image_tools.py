"""The image bank, tools that return images, and generated scenes."""

import json

import numpy as np
import pytest
import seeing
from hypothesis import given
from hypothesis import strategies as st

import reflectory
from reflectory.images.pictures import picture
from reflectory.images.references import Reference, images_in, without_images
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.environments.tools import Toolbox
from reflectory.tasks.synthetic.scenes import COLOURS, Scenes

Q = "How many hens are in the yard?"


def bank(size=(64, 64)):
    row = {"question": Q, "answer": "3", "image": seeing.picture(5, size)}
    [problem] = reflectory.load_problems([row], environment="image_bank")
    session = Session(problem)

    def call(name, **arguments):
        return session.step(json.dumps({"name": name, "arguments": arguments}))

    return call


def edges(*percent):
    return dict(zip(("left", "top", "right", "bottom"), percent, strict=True))


def test_a_zoom_into_a_zoom_is_one_crop_of_the_original():
    call = bank()
    assert call("zoom", image=1, **edges(50, 0, 100, 50)).observation.startswith("Image 2: ")
    [twice] = images_in(call("zoom", image=2, **edges(0, 50, 50, 100)).observation)
    [once] = images_in(call("zoom", image=1, **edges(50, 25, 75, 50)).observation)
    assert twice == once and Reference.of(once).box == (32, 16, 48, 32)
    expected = seeing.picture(5, (64, 64)).crop((32, 16, 48, 32)).resize((64, 64))
    assert picture(once).tobytes() == expected.tobytes()


@given(
    st.lists(st.sampled_from([90, 180, 270, "flip", (0, 0, 50, 50), (50, 0, 100, 50)]), max_size=4)
)
def test_any_series_of_tools_shows_what_doing_them_in_turn_would(series):
    call, expected = bank((64, 32)), seeing.picture(5, (64, 32))
    for number, tool in enumerate(["flip", *series], 1):
        if tool == "flip":
            result, expected = call("flip", image=number), expected.transpose(0)
        elif isinstance(tool, int):
            result = call("rotate", image=number, degrees=tool)
            expected = expected.rotate(-tool, expand=True)
        else:
            result = call("zoom", image=number, **edges(*tool))
            expected = expected.crop(
                [n * side // 100 for n, side in zip(tool, expected.size * 2, strict=True)]
            )
    found = picture(*images_in(result.observation))
    assert np.abs(np.int16(found) - np.int16(expected.resize(found.size))).mean() < 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"image": 2, **edges(0, 0, 9, 9)},
        {"image": 0, **edges(0, 0, 9, 9)},
        {"image": 1, **edges(9, 0, 9, 9)},
        {"image": 1, **edges(0, 0, 9, 101)},
    ],
)
def test_a_zoom_that_makes_no_sense_is_an_invalid_action(arguments):
    result = bank()("zoom", **arguments)
    assert result.invalid and not images_in(result.observation)


def test_a_sum_of_digits_is_that_of_the_only_two_shapes_that_the_question_names():
    scenes, random = Scenes(questions=("digit_sum",), most_shapes=10), np.random.default_rng(0)
    for _ in range(100):
        shapes, question, answer = scenes.posed("digit_sum", random)
        named = [shape for shape in shapes if f"the {shape.colour} {shape.kind}" in question]
        assert named == shapes[:2] and int(answer) == sum(shape.digit for shape in named)
    with pytest.raises(ValueError, match="two shapes"):
        Scenes(questions=("digit_sum",), fewest_shapes=1, most_shapes=1)


def test_the_answers_of_scenes_can_be_read_off_their_pixels():
    from scipy import ndimage

    scenes = Scenes(questions=("count", "leftmost"), most_shapes=10, pixels=128, digit_size=0)
    problems = scenes.generate(40, 0, False)
    assert problems == scenes.generate(40, 0, False)
    assert not {*problems} & {*scenes.generate(40, 0, True)}
    for count, leftmost in zip(problems[::2], problems[1::2], strict=True):
        drawn = (np.array(picture(*count.images)) != 255).any(-1)
        assert str(ndimage.label(drawn)[1]) == count.answer
        columns = np.array(picture(*leftmost.images)).transpose(1, 0, 2).reshape(-1, 3)
        first = columns[(columns != 255).any(-1)][0]
        assert f"#{bytes(first).hex()}" == COLOURS[leftmost.answer]


def test_shuffling_gives_every_problem_another_image_and_nothing_else():
    source = {"scenes": {"pixels": 32, "digit_size": 0}, "problems": 9}
    plain, shuffled = (
        reflectory.load_problems(**source, shuffle_images=on) for on in (False, True)
    )
    assert sorted(p.images for p in plain) == sorted(p.images for p in shuffled)
    for before, after in zip(plain, shuffled, strict=True):
        assert before.images != after.images and before.answer == after.answer
        assert without_images(before.question) == without_images(after.question)


def test_a_tool_may_return_an_image_among_texts():
    def look() -> list:
        return [{"type": "image", "image": seeing.picture(1)}, {"type": "text", "text": "A hen."}]

    assert Toolbox(look).step("look()").observation == f"{seeing.image(1)}\nA hen."
