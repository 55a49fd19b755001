"""Images in rows, tables and requests."""

import base64
import csv
import io
import json
import re
import struct
import zlib

import numpy as np
import polars as pl
import pytest
import seeing
from PIL import Image
from seeing import saved
from stand_in import completion, serving

import reflectory
from reflectory.endpoints import Conversation, Endpoint
from reflectory.errors import ReflectoryError
from reflectory.images import store
from reflectory.images.pictures import picture
from reflectory.images.references import images_in, without_images
from reflectory.tables import read_table, write_table
from reflectory.tasks.problems import Problem
from reflectory.tasks.reading.files import DataFiles

Q = "How many hens are in the yard?"


HEN, FOX = saved(seeing.picture(1)), saved(seeing.picture(2))


SPELT = base64.b64encode(HEN).decode()


@pytest.fixture
def read(tmp_path):
    (tmp_path / "my photos").mkdir()
    for name, content in {"hen.png": HEN, "fox.png": FOX, "my photos/höna 1.png": HEN}.items():
        (tmp_path / name).write_bytes(content)

    def read(*rows, **settings):
        lines = (json.dumps({"answer": "3"} | row) for row in rows)
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        return DataFiles(file=str(tmp_path / "rows.jsonl"), **settings).entries()

    return read


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    "row",
    [
        {"question": Q, "image": "hen.png"},
        {"question": Q, "Image Path": " ./hen.png"},
        {"question": Q, "file_name": "hen.png"},
        {"question": Q, "photo": "my photos\\höna 1.png"},
        {"question": Q, "image": "hen.png", "image_id": 4711, "image_url": "https://a.example/h"},
        {"question": Q, "image": "hen.png", "solution_image": "fox.png"},
        {"question": Q, "image": "gone.png", "decoded_image": SPELT},
        {"question": Q, "images": [{"bytes": None, "path": "hen.png"}]},
        {"question": Q, "images": '["hen.png"]'},
        {"question": Q, "image": f"data:image/png;base64,{SPELT}"},
        {"question": f"<image>\n{Q}", "images": ["hen.png"]},
        {"question": f"<image 1>\n{Q}", "image_1": "hen.png", "image_2": None},
        {"prompt": user({"type": "image"}, Q), "images": ["hen.png"]},
        {"prompt": user({"type": "image", "text": None}, Q), "image": "hen.png"},
        {"prompt": user({"type": "image", "image": "hen.png"}, Q)},
        {"prompt": json.dumps(user({"type": "image", "path": "hen.png"}, Q))},
        {
            "messages": user(
                {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{SPELT}"}}, Q
            )
        },
        {"messages": user({"type": "image", "source": {"type": "base64", "data": SPELT}}, Q)},
        {"messages": [{"role": "user", "content": Q, "images": [SPELT]}]},
        {"conversations": [{"from": "human", "value": f"<image>\n{Q}"}], "image": "hen.png"},
    ],
)
def test_each_usual_layout_gives_the_same_problem(row, read, capsys):
    [entry] = read(row)
    assert (entry.fault, entry.question) == (None, f"{reflectory.image(HEN)}\n{Q}")
    assert "dropped" not in capsys.readouterr().err


def test_tables_and_rows_in_memory_give_it_too(read, tmp_path):
    from datasets import Dataset
    from datasets import Image as Column

    expected = f"{reflectory.image(HEN)}\n{Q}"
    rows = [{"question": Q, "answer": "3", "image": {"bytes": HEN, "path": "elsewhere.png"}}]
    pl.DataFrame(rows).write_parquet(tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Question", "Answer", "Image"], [Q, 3, "hen.png"]]
        )
    for source in (tmp_path / "rows.parquet", tmp_path / "rows.csv", rows):
        assert [problem.question for problem in reflectory.load_problems(source)] == [expected]
    decoded = Dataset.from_list(rows).cast_column("image", Column())
    for source in (decoded, [{"prompt": Q, "answer": 3, "images": [seeing.picture(1)]}]):
        [problem] = reflectory.load_problems(source)
        assert without_images(problem.question) == Q
        assert picture(*problem.images).tobytes() == seeing.picture(1).tobytes()


def test_several_images_go_to_their_marks(read, tmp_path):
    hen, fox = reflectory.image(HEN), reflectory.image(FOX)
    turns = [("user", "<image>What?"), ("assistant", "A hen."), ("user", "And <image>?")]
    numbered, plain, chat, short = read(
        {"question": "Is <image 2> in <image 1>?", "image_2": "fox.png", "image_1": "hen.png"},
        {"question": Q, "images": ["hen.png", "fox.png"]},
        {
            "messages": [{"role": r, "content": c} for r, c in turns],
            "images": ["hen.png", "fox.png"],
        },
        {"question": "<image> or <image>?", "images": ["hen.png"]},
    )
    assert numbered.question == f"Is {fox} in {hen}?"
    assert plain.question == f"{hen}\n{fox}\n{Q}"
    assert (images_in(chat.earlier), chat.question) == ([hen], f"And {fox}?")
    assert short.fault == "missing_image"
    named = {"columns": {"images": "scan"}, "image_folder": str(tmp_path / "my photos")}
    assert read({"question": Q, "scan": "höna 1.png"}, **named)[0].question == f"{hen}\n{Q}"
    assert read({"question": Q, "image": "hen.png"}, columns={"ignore": "image"})[0].question == Q


def claiming(width, height):
    """A PNG of a few bytes whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + HEN[24:29]
    return HEN[:12] + header + struct.pack(">I", zlib.crc32(header)) + HEN[33:]


def paged(kind):
    return saved(seeing.picture(1), kind, save_all=True, append_images=[seeing.picture(2)])


def test_a_phones_photo_with_a_second_frame_is_one_image():
    assert picture(reflectory.image(paged("MPO"))).size == seeing.picture(1).size


@pytest.mark.parametrize(
    ("content", "fault", "cause"),
    [
        (None, "missing_image", "No such file"),
        (b"", "broken_image", "format"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "broken_image", "format"),
        (HEN[:200], "broken_image", "damaged"),
        (claiming(9000, 9000), "image_too_large", "9,000 by 9,000"),
        (claiming(90000, 90000), "image_too_large", "pixels"),
        (claiming(2000, 2), "image_too_large", "too thin"),
        *((paged(kind), "several_frames", "several pages") for kind in ("TIFF", "GIF", "PNG")),
    ],
    ids=range(10),
)
def test_a_bad_image_drops_its_row_and_says_which_and_why(
    content, fault, cause, read, tmp_path, capsys
):
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    good, bad = read({"question": Q, "image": "hen.png"}, {"question": Q, "image": "bad.png"})
    assert (good.fault, bad.fault) == (None, fault)
    assert re.search(f"rows.jsonl: line 2 is dropped .*{cause}", capsys.readouterr().err)


def test_an_address_is_never_fetched(read):
    asked = []
    with serving(lambda request: asked.append(request) or (200, HEN, {})) as url:
        assert read({"question": Q, "image": f"{url}/hen.png"})[0].fault == "missing_image"
    assert not asked


def test_an_image_is_shown_as_a_viewer_shows_it():
    upright, exif = seeing.picture(1, (8, 4)), Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    sideways = saved(upright.rotate(90, expand=True), exif=exif)
    assert picture(reflectory.image(sideways)).tobytes() == upright.tobytes()
    assert (
        picture(reflectory.image(saved(Image.new("RGBA", (4, 4))))).getpixel((0, 0)) == (255,) * 3
    )
    deep = Image.fromarray(np.full((4, 4), 100 * 257, np.uint16))
    assert picture(reflectory.image(saved(deep))).getpixel((0, 0)) == (100,) * 3


def test_a_table_takes_along_the_images_that_only_this_machine_has(tmp_path, monkeypatch):
    problem = Problem("Look.", dialogue=("look", seeing.image(41)))
    write_table(tmp_path / "traces" / "some.parquet", Problem, [problem])
    monkeypatch.setenv(store.NEW_IMAGES, str(tmp_path / "empty"))
    with pytest.raises(ReflectoryError, match="dvc pull"):
        picture(problem.dialogue[1])
    [found] = read_table(tmp_path / "traces" / "some.parquet", Problem)
    assert picture(found.dialogue[1]).tobytes() == seeing.picture(41).tobytes()


def test_an_endpoint_is_sent_the_pixels_and_its_kept_replies_depend_on_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exif, sent = Image.Exif(), []
    exif[0x010E] = "my home address"
    photo = reflectory.image(saved(seeing.picture(3), "JPEG", exif=exif, comment="my home address"))

    def answer(request):
        sent.append(request.body["messages"])
        return completion(f"reply {len(sent)}")

    def shown(part):
        return base64.b64decode(part["image_url"]["url"].partition(",")[2])

    asked = [f"{image}\n{Q}" for image in (reflectory.image(HEN), photo)]
    results = [{"role": "tool", "content": f"See {photo}", "tool_call_id": n} for n in "ab"]
    with serving(answer) as url:
        endpoint = Endpoint(url=url, name="seer", concurrency=1)
        assert [r.text for r in endpoint.write(asked)] == ["reply 1", "reply 2"]
        assert [r.text for r in endpoint.write(asked[::-1])] == ["reply 2", "reply 1"]
        endpoint.converse([Conversation(results)])
    image, text = sent[0][0]["content"]
    assert text == {"type": "text", "text": Q}
    assert Image.open(io.BytesIO(shown(image))).tobytes() == seeing.picture(1).tobytes()
    assert b"home" not in shown(sent[1][0]["content"][0])
    assert [message["role"] for message in sent[2]] == ["tool", "tool", "user"]
    assert len(sent[2][2]["content"]) == 2 and "<image:" not in json.dumps(sent)


def test_no_image_of_the_answer_is_shown_and_none_of_the_question_is_lost(read, capsys):
    both, hen = {"image_1": "hen.png", "image_2": "fox.png"}, reflectory.image(HEN)
    turns = [("user", "<image>Solve it."), ("assistant", "Like <image>, so 3.")]
    explained, edited, drawn, sides, options = read(
        {"question": "<image 1> Find x.", "explanation": "See <image 2>.", **both},
        {"question": Q, "gt_image": "fox.png", "input_image": "hen.png"},
        {"messages": [{"role": r, "content": c} for r, c in turns], "images": [*both.values()]},
        {"question": Q, "left_image": "hen.png", "right_image": "fox.png"},
        {"question": Q, "choices": ["hen.png", "fox.png"], "answer": "A"},
    )
    assert images_in(explained.question) == images_in(edited.question) == [hen]
    assert explained.solution is None and drawn.fault == options.fault == "not_text"
    said = capsys.readouterr().err
    assert sides.fault == "several_image_columns" and "right_image" in said
    assert said.count("'gt_image' are not shown") == 1


def test_a_reward_function_still_gets_the_rows_other_columns(read, tmp_path):
    read({"question": Q, "image": "hen.png", "image_width": 24})
    [problem] = reflectory.load_problems(tmp_path / "rows.jsonl")
    assert json.loads(problem.row)["image_width"] == 24


def test_rows_in_memory_lose_only_the_one_whose_image_is_bad(capsys):
    rows = [{"prompt": Q, "answer": 3, "docker_image": "python:3.11"}]
    rows += [{"prompt": Q, "answer": 3, "image": content} for content in (b"xx", HEN)]
    assert [len(problem.images) for problem in reflectory.load_problems(rows)] == [0, 1]
    assert "broken_image, first: problems[1]" in capsys.readouterr().err


@pytest.mark.parametrize("levels", [np.int32([[0, 30000, 60000]]), np.float32([[0, 0.5, 1]])])
def test_an_image_with_no_fixed_white_keeps_its_shades(levels):
    shown = np.array(picture(reflectory.image(saved(Image.fromarray(levels), "TIFF"))))
    assert shown[0, :, 0].tolist() == pytest.approx([0, 127, 255], abs=1)
