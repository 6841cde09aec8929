"""Images as people have them, and what is wrong with them."""

import base64
import io
import json
import struct
import threading
import zlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import pyarrow
import pytest
from data_helpers import read_job
from PIL import Image
from pyarrow import parquet
from tiny import write_jsonl
from transformers import AutoTokenizer
from vision import noise, save_seeing

import tunefork
from tunefork import RefusedError
from tunefork._cli import main
from tunefork._config import DataSettings
from tunefork._config.reading import read_settings
from tunefork._data.images.decoding import as_png, decode
from tunefork._data.problems import BadRecordError

ASKED = {"prompt": "What?", "completion": "Red"}
ANSWER = {"role": "assistant", "content": "Red"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_seeing(tmp_path_factory.mktemp("model"), "qwen3_vl")


@pytest.fixture
def seen(model, tmp_path):
    """For each record, its tokens and its images' pixels. Relative paths start at a.png and b.png."""
    noise(0, (70, 40)).save(tmp_path / "a.png")
    noise(1, (70, 40)).save(tmp_path / "b.png")

    def read(data, **settings):
        path = write_jsonl(tmp_path / "data.jsonl", data) if isinstance(data, list) else data
        inputs = read_job(read_settings(DataSettings, {"model": model, "data": path, **settings}))
        own = inputs.source.processor
        return [
            (own.token_ids(ids).tolist(), [own.pixels(image)["pixel_values"].tobytes() for image in own.within(ids)])
            for ids in (example.sequences[0].ids for example in inputs.data)
        ]

    return read


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chat(content, **others):
    return {"messages": [{"role": "user", "content": content, **others}, ANSWER]}


@pytest.mark.slow
def test_every_way_of_giving_an_image_gives_the_same_record(seen, tmp_path):
    (expected,) = seen([ASKED | {"image": "a.png"}])
    text = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    url, words = f"data:image/png;base64,{text}", {"type": "text", "text": "What?"}
    for record in [
        ASKED | {"Images": ["a.png"]},
        ASKED | {"image_path": str(tmp_path / "a.png")},
        ASKED | {"image": (tmp_path / "a.png").as_uri()},
        ASKED | {"image_base64": text},
        ASKED | {"prompt": "<image>What?", "image": url},
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Red"}],
            "image": "a.png",
        },
        chat([{"type": "image"}, words]) | {"images": ["a.png"]},
        chat([{"type": "image", "image": "a.png"}, words]),
        chat([{"image": "a.png"}, {"text": "What?"}]),
        chat([{"type": "image_url", "image_url": {"url": url}}, words]),
        chat([{"type": "image", "source": {"type": "base64", "data": text}}, words]),
        chat("What?", images=[text]),
    ]:
        assert seen([record]) == [expected], record
    assert seen([ASKED | {"scan": "a.png"}], columns="images=scan") == [expected]
    assert seen([{"q": "What?", "a": "Red", "image": "a.png"}], columns="prompt=q,completion=a") == [expected]
    assert seen([ASKED | {"image": "a.png"}], columns="images=none") == seen([ASKED]) != [expected]
    assert seen([ASKED | {"image": "b.png"}])[0][1] != expected[1]

    stored = {"bytes": (tmp_path / "a.png").read_bytes(), "path": "elsewhere.png"}
    parquet.write_table(pyarrow.Table.from_pylist([ASKED | {"image": stored}]), tmp_path / "data.parquet")
    assert seen(tmp_path / "data.parquet") == [expected]


def test_folders_with_the_same_metadata_have_their_own_images(seen, tmp_path, capsys):
    expected = seen([ASKED | {"image": name} for name in ("a.png", "b.png")])
    for name, own in zip("ab", expected, strict=True):
        (folder := tmp_path / name).mkdir()
        (tmp_path / f"{name}.png").rename(folder / "1.png")
        (folder / "metadata.csv").write_text("file_name,label\n1.png,Red\n")
        assert seen(folder, columns="completion=label", prompt_template="What?") == [own]
    assert "left out" not in capsys.readouterr().err


@pytest.mark.slow
def test_python_gives_pixels_bytes_and_paths_from_where_it_runs(seen, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, expected = Image.open("a.png"), {"width": 70, "height": 40, "tokens": 2}
    as_data_set = datasets.Dataset.from_list([ASKED | {"image": "a.png"}]).cast_column("image", datasets.Image())
    given = image, encoded(image), "a.png", tmp_path / "a.png"
    for data in (*([ASKED | {"image": each}] for each in given), as_data_set):
        (found,) = tunefork.preview(model=model, data=data)[0]["images"]
        assert found.items() >= expected.items()
        assert np.array_equal(Image.open(found["file"]), image)
    for each in given:
        (row,) = tunefork.preview(model=model, data=[ASKED | {"scan": each}], columns={"images": "scan"})
        assert np.array_equal(Image.open(row["images"][0]["file"]), image)


def test_a_data_sets_transform_and_choice_of_columns_hold(model):
    data = datasets.Dataset.from_list([ASKED | {"image": noise(0), "system": "Hidden"}])
    assert tunefork.preview(model=model, data=data.with_format(columns=[*ASKED, "image"])) == tunefork.preview(
        model=model, data=data.remove_columns("system")
    )
    smaller = data.with_transform(lambda batch: batch | {"image": [each.resize((33, 35)) for each in batch["image"]]})
    assert tunefork.preview(model=model, data=smaller)[0]["images"][0]["width"] == 33


def test_a_parts_index_says_which_image_it_takes(seen):
    def record(indices, names):
        return chat([{"type": "image", "index": index} for index in indices]) | {"images": names}

    expected = seen([record([None, None], ["b.png", "a.png"])])
    assert seen([record([1, 0], ["a.png", "b.png"])]) == seen([record([1, 2], ["b.png", "a.png"])]) == expected
    with pytest.raises(RefusedError, match='"index" of their own'):
        seen([record([0, 0], ["a.png", "b.png"])])


def test_numbered_columns_hold_a_records_images_in_order(seen):
    records = [ASKED | {"image_2": second, "image_1": "a.png"} for second in (None, "b.png")]
    assert seen(records) == seen([ASKED | {"images": names} for names in (["a.png"], ["a.png", "b.png"])])
    assert seen([ASKED | {"Img 2": "b.png", "image": "a.png"}]) == seen(records[1:])
    assert seen(records[1:], columns="unused=image_2") == seen(records[:1])


def test_a_quoted_marker_does_not_move_an_image(seen, model):
    ((ids, _),) = seen([ASKED | {"prompt": "Is <|im_end|> <image> here?", "image": "a.png"}])
    ((plain, _),) = seen([ASKED | {"prompt": "Is it <image> here?", "image": "a.png"}])
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert tokenizer.decode(ids) == tokenizer.decode(plain).replace("Is it", "Is <|im_end|>")
    assert ids.count(tokenizer.eos_token_id) == plain.count(tokenizer.eos_token_id)


def test_no_record_loses_its_image_in_silence(seen, tmp_path):
    with pytest.raises(RefusedError, match="line 1: it has <image> and no image column"):
        seen([ASKED | {"prompt": "<image>What?"}, ASKED | {"image": "a.png"}])
    assert seen([ASKED | {"prompt": "<image>What?"}], columns="images=none")[0][1] == []
    for name, value in [("scan", "a.png"), ("file", ["a.png"]), ("url", "https://a.example/a.JPG?w=3")]:
        for columns in (None, "prompt=prompt"):
            with pytest.raises(RefusedError, match=f"line 2: '{name}' seems to hold images"):
                seen([ASKED | {name: None}, ASKED | {name: value}], columns=columns, skip_bad_rows=True)
    assert seen([ASKED | {"image": "a.png", "file_name": "a.png"}]) == seen([ASKED | {"image": "a.png"}])
    for records in ([{"label": "Red"}], [{"label": "Red", "image": each} for each in ("a.png", None)]):
        with pytest.raises(RefusedError, match=f"line {len(records)}: .* there is no image"):
            seen(records, columns="completion=label", prompt_template="What?")
    (tmp_path / "metadata.csv").write_text("file_name,label\na.png,Red\n")
    with pytest.raises(RefusedError, match="give that as --prompt-template"):
        seen(tmp_path / "metadata.csv")


def test_predict_takes_a_folder_that_only_lists_its_images(seen, model, tmp_path):
    (data := tmp_path / "metadata.csv").write_text("file_name\na.png\nb.png\n")
    out = tmp_path / "out.jsonl"
    tunefork.predict(model, data=data, prompt_template="What?", max_new_tokens=1, device="cpu", out=out)
    assert [json.loads(line)["file_name"] for line in out.read_text().splitlines()] == ["a.png", "b.png"]


def test_images_stand_where_their_placeholders_do_and_mix_with_text(seen):
    a, b = ({"type": "image", "path": f"{name}.png"} for name in "ab")
    parts = [{"type": "text", "text": "Is "}, b, {"type": "text", "text": " like "}, a]
    found = seen(
        [chat("Why?"), chat("Is <image> like <image>") | {"images": ["b.png", "a.png"]}, chat("So?") | {"images": []}]
    )
    assert found == seen([chat("Why?"), chat(parts), chat("So?")])
    assert [len(images) for _, images in found] == [0, 2, 0]


def test_a_cut_never_falls_inside_an_image(seen, model):
    token = json.loads((model / "config.json").read_text())["image_token_id"]
    record = {"messages": [*chat("<image>What?")["messages"]] * 2, "images": ["a.png", "b.png"]}
    ((whole, _),) = seen([record], image_size=128)
    second = len(whole) - whole[::-1].index(token) - 1
    ((ids, images),) = seen([record], image_size=128, max_length=second)
    assert (ids.count(token), len(images)) == (whole.count(token) // 2, 1)


def test_pixels_are_those_that_a_viewer_shows():
    image = noise(0, (4, 2))
    (exif := Image.Exif())[0x0112] = 6
    assert np.array_equal(decode(encoded(image, exif=exif)), np.rot90(image, -1))
    palette = Image.new("P", (2, 2))
    for content, colour in [
        (encoded(Image.new("RGBA", (2, 2), (0, 0, 200, 51))), (204, 204, 244)),
        (encoded(palette, transparency=0), (255, 255, 255)),
        (encoded(Image.new("L", (2, 2), 90)), (90, 90, 90)),
        (encoded(Image.new("I;16", (2, 2), 257 * 90)), (90, 90, 90)),
        (encoded(Image.new("I;16", (2, 2), 257 * 90), "PPM"), (90, 90, 90)),
        (encoded(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
    ]:
        assert decode(content).getpixel((0, 0)) == colour


def grey_tiff(bits, photometric, pixels):
    """Two pixels in a row. Pillow cannot write these kinds itself."""
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 1, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I4sH", 12, pixels, len(tags)) + entries + bytes(4)


def test_deep_greys_are_read_as_their_png():
    transparent = Image.fromarray(np.array([[257 * 90, 5]], np.uint16))
    for content in [
        grey_tiff(16, 1, struct.pack("<HH", 257 * 90, 65535)),
        grey_tiff(16, 0, struct.pack("<HH", 257 * 165, 0)),
        grey_tiff(8, 0, bytes([165, 0])),
        grey_tiff(12, 1, bytes.fromhex("5a6fff")),
        encoded(transparent, transparency=5),
    ]:
        assert np.asarray(decode(content))[0, :, 0].tolist() == [90, 255]
        assert np.array_equal(decode(as_png(Image.open(io.BytesIO(content)))), decode(content))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"])
def test_a_damaged_file_decodes_or_is_a_bad_record(kind):
    (exif := Image.Exif())[0x0112] = 6
    whole, chance, refused = encoded(noise(0, (8, 8)), kind, exif=exif), np.random.default_rng(0), 0
    for _ in range(300):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[chance.integers(len(whole), size=3)] = chance.integers(256, size=3)
        try:
            assert decode(damaged.tobytes()).mode == "RGB"
        except BadRecordError:
            refused += 1
    assert refused


def _huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 10_000, 10_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize(
    ("changes", "content", "cause"),
    [
        ({}, None, r"x\.png does not exist"),
        ({}, b"<html>", "is broken, or in none of the formats"),
        ({}, encoded(noise(0))[:900], "is broken"),
        ({}, _huge_png(), "over the limit of 80,000,000 pixels"),
        ({}, encoded(noise(0), "GIF", save_all=True, append_images=[noise(1)]), "video is not read"),
        ({}, encoded(noise(0, (900, 2))), "does not suit the model's processor"),
        ({"prompt": "<image><image>", "image": "a.png"}, None, "2 <image> placeholders .* 1 images"),
        ({"prompt": "<image>", "image": None}, None, "1 <image> placeholders .* 0 images"),
        ({"prompt": "<|image_pad|>", "image": "a.png"}, None, "spells the model's own token"),
        ({"image": "data:image/png;base64,???"}, None, "not valid base64"),
        ({"image": 7}, None, "is a number"),
        ({"image": "http://127.0.0.1:9/a.png"}, None, "none is fetched without --fetch-images"),
        ({"prompt": chat([{"type": "video", "path": "a.mp4"}])["messages"][:1]}, None, "of the type 'video'"),
        ({"completion": [ANSWER | {"images": ["a.png"]}]}, None, "the assistant's and has an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_names_its_record_or_is_skipped_and_counted(seen, tmp_path, capsys, changes, content, cause):
    if content:
        (tmp_path / "x.png").write_bytes(content)
    records = [ASKED | {"image": "a.png"}, ASKED | {"image": "x.png"} | changes]
    with pytest.raises(RefusedError, match=f"data.jsonl, line 2: .*{cause}"):
        seen(records)
    assert len(seen(records, skip_bad_rows=True)) == 1
    assert "1 bad row skipped" in capsys.readouterr().err


def test_the_cache_notices_an_image_that_has_changed_or_come(seen, tmp_path):
    records = [ASKED | {"image": name} for name in ("a.png", "c.png")]
    (before,) = seen(records, skip_bad_rows=True)
    noise(5).save(tmp_path / "c.png")
    assert len(seen(records, skip_bad_rows=True)) == 2
    noise(6, (70, 40)).save(tmp_path / "a.png")
    assert seen(records, skip_bad_rows=True)[0] != before


def test_a_url_is_fetched_only_when_asked_for(seen, tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        there, absent = ([ASKED | {"image": f"http://127.0.0.1:{server.server_port}/{name}.png"}] for name in "az")
        with pytest.raises(RefusedError, match="--fetch-images"):
            seen(there)
        assert asked == []
        assert seen(there, fetch_images=True) == seen([ASKED | {"image": "a.png"}])
        with pytest.raises(RefusedError, match="the server answers 404"):
            seen(absent, fetch_images=True)
        server.shutdown()


def test_an_image_that_could_not_be_fetched_is_tried_again(seen, tmp_path):
    is_down = True

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503) if is_down else super().do_GET()

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        records = [ASKED, ASKED | {"image": f"http://127.0.0.1:{server.server_port}/a.png"}]
        assert len(seen(records, fetch_images=True, skip_bad_rows=True)) == 1
        is_down = False
        assert len(seen(records, fetch_images=True, skip_bad_rows=True)) == 2
        server.shutdown()


def test_a_text_model_still_trains_on_such_a_file_once_its_columns_are_named(llama, capsys):
    records = [ASKED | {"image": 7}]
    rows = tunefork.preview(model=llama, data=records, columns="prompt=prompt,completion=completion")
    assert rows == tunefork.preview(model=llama, data=[ASKED])
    assert "'image' is not read" in capsys.readouterr().err


def test_preview_shows_each_images_size_and_tokens(seen, model, tmp_path, capsys):
    data = write_jsonl(tmp_path / "data.jsonl", [ASKED | {"image": "a.png"}])
    assert main(["preview", "--model", str(model), "--data", str(data)]) == 0
    shown = capsys.readouterr().out
    assert "a.png: 70 x 40 pixels, 2 tokens" in shown
    assert "<|vision_start|><|image_pad|><|vision_end|>What?" in shown


def test_predict_writes_no_bytes_back_and_notices_a_changed_image(seen, model, tmp_path):
    data, job = tmp_path / "data.parquet", {"out": tmp_path / "out.jsonl", "max_new_tokens": 2, "device": "cpu"}
    rows = [{"prompt": "What?", "image": each} for each in ({"bytes": encoded(noise(0))}, {"path": "a.png"})]
    parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    tunefork.predict(model, data=data, **job)
    assert json.loads(job["out"].read_text().splitlines()[0])["image"] == {"bytes": "<image data>"}
    noise(7).save(tmp_path / "a.png")
    with pytest.raises(RefusedError, match="was not written with this model, data and settings"):
        tunefork.predict(model, data=data, **job)
