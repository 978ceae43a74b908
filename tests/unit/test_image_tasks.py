"""An image gives the same task however it is stored; and one that is missing or broken is reported with its row."""

import base64
import io
import json
import pickle
import tracemalloc

import datasets
import numpy as np
import pandas
import pytest
import torch
from PIL import Image

import burnish
from burnish.core.messages import pictures_in
from burnish.data.tasks import fingerprint
from tests.support.pictures import BASE64, URL, A, B, user
from tests.support.tasks import inputs, read
from tests.support.tiny_vision import picture

PIXELS = np.asarray(A.image())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds a.png and more/b.png, and is not the working folder."""
    (folder := tmp_path / "data, new").joinpath("more").mkdir(parents=True)
    (folder / "a.png").write_bytes(A.data)
    (folder / "more" / "b.png").write_bytes(B.data)
    monkeypatch.chdir(tmp_path)
    return folder


def lines(folder, *rows):
    (path := folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    "image",
    [
        *(A.data, URL, BASE64, A.image(), {"bytes": A.data, "path": "gone.png"}, PIXELS, PIXELS / 255, PIXELS.tolist()),
        *(torch.tensor(PIXELS).permute(2, 0, 1), PIXELS[None], [A], np.array([{"bytes": A.data}])),
    ],
    ids=lambda image: type(image).__name__,
)
def test_every_form_of_an_image_has_the_same_pixels(image):
    (task,) = read([{"prompt": "What?", "Image": image}])
    (seen,) = pictures_in(task["prompt"])
    assert task["prompt"] == [user(seen, "What?")] and task["Image"] in (seen, [seen])
    assert np.array_equal(seen.image(), PIXELS)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<image>or<image>?", "images": ["a.png", "more\\b.png"]},
        {
            "prompt": [{"role": "user", "content": "<image>or<image>?"}],
            "images": [{"image": URL}, {"path": "more/b.png"}],
        },
        {
            "prompt": [user({"type": "image"}, "or", {"type": "image", "text": None}, "?")],
            "images": [URL, "more/b.png"],
        },
        {"prompt": [user({"type": "image", "path": "a.png"}, "or", {"type": "image", "url": "more/b.png"}, "?")]},
        {"prompt": [user({"type": "image_url", "image_url": {"url": URL}}, "or<image>?")], "image": "more/b.png"},
        {"prompt": [user({"type": "input_image", "image_url": URL}, "o", "r", {"image": "more/b.png"}, "?")]},
        {
            "messages": [user({"type": "image", "source": {"type": "base64", "data": BASE64}}, "or<image>?")],
            "image": "more/b.png",
        },
    ],
)
def test_images_go_where_the_row_says(row, folder):
    (task,) = read(lines(folder, row))
    assert task["prompt"] == task.get("messages", task["prompt"]) == [user(A, "or", B, "?")]


def test_tables_and_data_sets(folder):
    (folder / "a.csv").write_text('Question,Images\nq,a.png\nq,"[""a.png"", ""more/b.png""]"\n<image>,\n')
    assert [task["prompt"] for task in read(folder / "a.csv")] == [[user(A, "q")], [user(A, B, "q")], "<image>"]
    cells = [{"bytes": A.data, "path": None}, {"bytes": B.data, "path": "b.png"}]
    features = datasets.Features(prompt=datasets.Value("string"), images=datasets.List(datasets.Image()))
    data_set = datasets.Dataset.from_dict({"prompt": ["q"], "images": [cells]}, features)
    data_set.to_parquet(folder / "a.parquet")
    for source in (
        data_set,
        data_set.to_iterable_dataset(),
        folder / "a.parquet",
        pandas.read_parquet(folder / "a.parquet"),
    ):
        assert read(source)[0]["prompt"] == [user(A, B, "q")]  # the files' own bytes
    assert isinstance(data_set[0]["images"][0], Image.Image)


def test_the_data_settings_keep_the_images(folder):
    data = {"template": "Say {prompt}!", "system": "Hi", "columns": {"image": "meta.file"}}
    row = {"prompt": [user("if", {"type": "image"}, "fits")], "meta": {"file": "a.png"}}
    (task,) = read(lines(folder, row), data=data)
    assert task["prompt"] == [{"role": "system", "content": "Hi"}, user("Say if", A, "fits!")]
    assert task["image"] == task["meta"]["file"] == A
    assert read([{"question": "q", "image": A}], data={"template": "{prompt} <image>"})[0]["prompt"] == [user("q ", A)]


def test_messages_that_are_not_the_prompt_stay_as_they_are():
    other = [{"role": "user", "content": "other"}]
    assert read([{"prompt": "q", "image": A, "messages": other}])[0]["messages"] == other


def test_a_column_called_image_may_hold_something_else():
    rows = [{"prompt": "q", "image": "python:3.11"}, {"prompt": "q", "image": "https://example.invalid/a.png"}]
    assert read(rows, data={"columns": {"images": ""}}) == rows == read(rows, reward=None, env=lambda chat, task: 0)
    with pytest.raises(burnish.BurnishError, match=r'tasks\[0\]: .* data.columns.images = ""'):
        read(rows)


def cut_jpeg():
    picture(3, (64, 64)).image().save(file := io.BytesIO(), "JPEG")
    return file.getvalue()[:-400]


@pytest.mark.parametrize(
    ("row", "content", "words"),
    [
        ({"image": "gone.png"}, b"", "gone.png does not exist in .*data, new or "),
        ({"image": "c.png"}, b"", "c.png is empty"),
        ({"image": "c.png"}, b"<html>", "c.png is not PNG"),
        ({"image": "c.png"}, A.data[:-200], "c.png cannot be decoded"),
        ({"image": "c.png"}, cut_jpeg(), "c.png cannot be decoded"),
        ({"image": "c.png"}, b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ({"image": "https://example.invalid/a.png"}, b"", "none is ever fetched"),
        ({"image": "data:image/png;base64,???"}, b"", "not base64"),
        ({"image": 7}, b"", "an image is 7"),
        ({"image": [[0.5, 3.0]]}, b"", "runs from 0.5 to 3"),
        ({"images": ["a.png", None]}, b"", "an image is None"),
        ({"image": "a.png", "images": ["a.png"]}, b"", "both image and images"),
        ({"image": "a.png", "prompt": "<image><image>"}, b"", "1 image, but 2 <image> marks"),
        ({"images": ["a.png"] * 2, "prompt": [user({"type": "image"})]}, b"", "2 images, but 1 image part"),
        ({"prompt": [user({"type": "image", "path": "gone.png"})]}, b"", "gone.png does not exist"),
        ({"prompt": [user({"type": "video"})]}, b"", "the type video"),
    ],
    ids=lambda value: "",
)
def test_a_bad_image_is_reported_with_its_row(row, content, words, folder):
    (folder / "c.png").write_bytes(content)
    with pytest.raises(burnish.BurnishError, match=f"tasks.jsonl, line 2: .*{words}"):
        read(lines(folder, {"prompt": "q", "image": "a.png"}, {"prompt": "q"} | row))


@pytest.mark.parametrize("listed", [False, True])
def test_a_changed_image_is_noticed(listed, folder):
    rows = [{"prompt": "q", "image": str(folder / "a.png")}]
    source = rows if listed else lines(folder, *rows)
    before = inputs(source).train
    assert fingerprint(before) == fingerprint(inputs(source).train)
    sent = pickle.dumps(before[0][0])
    (folder / "a.png").write_bytes(B.data)
    assert fingerprint(before) != fingerprint(inputs(source).train)
    assert pickle.loads(sent).task["image"].data == A.data  # another machine need not see the file
    with pytest.raises(burnish.BurnishError, match=r"a\.png has changed"):
        before[0][0].task["image"].image()


@pytest.mark.parametrize("form", ["paths", "inline"])
def test_memory_does_not_grow_with_the_images(form, folder):
    rows = []
    for seed in range(40):
        (path := folder / f"{seed}.png").write_bytes(data := picture(seed, (128, 128)).data)
        rows.append({"prompt": "q", "image": str(path) if form == "paths" else base64.b64encode(data).decode()})
    source = rows if form == "paths" else lines(folder, *rows)
    inputs(rows[:1])
    tracemalloc.start()
    held = inputs(source)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert size < 40 * len(data) / 2 and held.train[0][39].task["image"].data == data
