"""Images in rows, as people's files have them."""

import base64
import functools
import gc
import http.server
import io
import json
import struct
import threading
import tracemalloc

import datasets
import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
from PIL import ExifTags, ImageOps

from lit_rlhf import ExperienceDataModule, Source, UsageError, Vision
from lit_rlhf.core import images
from lit_rlhf.core.images import LazyImage
from lit_rlhf.data.examples import ExampleReader
from lit_rlhf.models.networks import Networks
from tests.images.common import load_processor, picture, question, stock_inputs

FIRST, SECOND = picture(0), picture(1, (16, 32))


def png(image, **options):
    image.save(file := io.BytesIO(), **{"format": "PNG", **options})
    return file.getvalue()


def url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def user(*content):
    return [{"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}]


@pytest.fixture
def read(vlm):
    def prompts(source, family="qwen2_5_vl", vision=None, **options):
        (networks := Networks(vlm(family), vision=vision)).load_policy()
        data = ExperienceDataModule(source, shuffle=False, **options)
        data.open(networks.tokenizer, room=None, processor=networks.processor)
        return data.training_prompts(0, data.num_prompts, seed=0)

    return prompts


@pytest.fixture
def write(tmp_path):
    """Rows to a file, beside a folder of pictures and away from the working folder."""
    (tmp_path / "pictures").mkdir()
    FIRST.save(tmp_path / "pictures/a é.png"), SECOND.save(tmp_path / "pictures/b.png")

    def to_file(*rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / "rows.jsonl")

    return to_file


A, B = "pictures/a é.png", "pictures/b.png"
TEXT, BARE = {"type": "text", "text": "which"}, {"type": "image"}
BOTH = {
    "TRL": {"prompt": user(BARE, BARE, TEXT), "images": [A, B]},
    "TRL, text alone": {"prompt": user("which"), "images": [A, B]},
    "indices": {"prompt": user(*({"type": "image", "index": n, "text": None} for n in (1, 0)), TEXT), "images": [B, A]},
    "a string": {"prompt": "which", "Images": [A, B]},
    "a table's cell": {"question": "which", "images": json.dumps([A, B])},
    "LLaMA-Factory": {
        "messages": [*user("<image><image>which"), {"role": "assistant", "content": "a"}],
        "images": [A, B],
    },
    "ShareGPT": {"conversations": [{"from": "human", "value": "<image><image>which"}], "image": [A, B]},
    "OpenAI": {"messages": user(*({"type": "image_url", "image_url": {"url": url(i)}} for i in (FIRST, SECOND)), TEXT)},
    "as JSON": {"messages": json.dumps(user({"type": "image", "path": A}, {"type": "image", "image": B}, TEXT))},
    "mixed parts": {"messages": user({"type": "input_image", "image_url": url(FIRST)}, BARE, TEXT), "image": B},
    "Anthropic": {
        "messages": user(
            *(
                {"type": "image", "source": {"type": "base64", "data": url(i).partition(",")[2]}}
                for i in (FIRST, SECOND)
            ),
            TEXT,
        )
    },
    "an image folder": {"file_names": [A, B], "question": "which"},
    "one of them twice": {"prompt": "which", "image": A, "images": [A, B]},
    "a bare list": user({"type": "image", "image": A}, {"type": "image", "url": url(SECOND)}, TEXT),
}


def pixels(prompt):
    return [np.asarray(each.image.open()).tolist() for each in prompt.images]


def assert_shows_both(vlm, prompt, family="qwen2_5_vl"):
    assert (
        prompt.ids
        == stock_inputs(load_processor(vlm(family)), [question(FIRST, SECOND, "which")])["input_ids"][0].tolist()
    )
    assert pixels(prompt) == [np.asarray(each).tolist() for each in (FIRST, SECOND)]


@pytest.mark.parametrize("form", BOTH)
def test_every_form_gives_the_processors_tokens_and_the_same_pixels(vlm, read, write, form):
    (prompt,) = read(write(BOTH[form]))
    assert_shows_both(vlm, prompt)
    assert prompt.content in ("<image><image>which", user("<image><image>which"))


def test_parquet_datasets_streams_and_objects(vlm, read, write, tmp_path):
    rows = [{"prompt": "which", "images": [{"bytes": png(each), "path": None} for each in (FIRST, SECOND)]}]
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    dataset = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    objects = [{"prompt": "which", "images": (np.asarray(FIRST), tmp_path / B)}]
    streams = [dataset.to_iterable_dataset(), Source(write(BOTH["TRL"]), streaming=True)]
    for source in (str(tmp_path / "rows.parquet"), dataset, table.to_pandas(), objects, *streams):
        assert_shows_both(vlm, read(source)[0])


def test_a_table_whose_rows_have_one_image_or_none(read, write, tmp_path):
    (tmp_path / "rows.csv").write_text(f"Prompt;Image\r\nwhich; {A}\r\nwhich;\r\n", "utf-8-sig")
    assert [prompt.text for prompt in read(str(tmp_path / "rows.csv"), "idefics3")] == [
        "<s>u:<image>which</s>a:",
        "<s>u:which</s>a:",
    ]


@pytest.mark.parametrize("template", ["see <image> and {prompt}", "see {image} and {prompt}"])
def test_a_template_can_place_the_image(read, write, template):
    (prompt,) = read(write({"prompt": "say", "image": A}), template=template, chat=False)
    assert prompt.text == "see <|vision_start|><image><|vision_end|> and say" and len(prompt.images) == 1


def test_a_chat_template_without_parts_gets_the_models_spelling(read, write):
    (prompt,) = read(write({"prompt": "say", "image": A}), chat_template="chatml_tools")
    assert "user\n<|vision_start|><image><|vision_end|>say" in prompt.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "image": "pictures/none.png"}, "there is no image file .*none.png"),
        ({"prompt": "a", "image": "rows.jsonl"}, "rows.jsonl is damaged, or is none of PNG"),
        ({"prompt": "a", "image": "cut.png"}, "cut.png is damaged"),
        ({"prompt": "a", "image": "cut.jpg"}, "cut.jpg is damaged"),
        ({"prompt": "a", "image": "huge.png"}, "huge.png has over 64,000,000 pixels"),
        ({"prompt": "a", "image": url(FIRST)[:-200]}, "damaged"),
        ({"prompt": "a", "image": 7}, "must be a PIL image, a path"),
        ({"prompt": "a", "image": url(picture(0, (900, 2)))}, "processor refuses an image of 900 x 2"),
        ({"prompt": "a", "image": "http://127.0.0.1:9/a.png"}, "set `vision.fetch_urls`"),
        ({"prompt": "<image><image>a", "image": A}, r"1 image\(s\).* but 2 placeholder"),
        ({"prompt": user(BARE, TEXT), "images": [A, B]}, r"2 image\(s\).* but 1 placeholder"),
        ({"prompt": user(BARE, TEXT)}, r"0 image\(s\).* but 1 placeholder"),
        ({"prompt": "<image>a", "images": None}, r"0 image\(s\).* but 1 placeholder"),
        ({"prompt": "<image>a"}, "no image, though others have theirs"),
        ({"prompt": "<image>a", "img_path": A}, "Name 'img_path' in `vision.columns`"),
        ({"prompt": "a", "image": "float.tif"}, "32-bit"),
        ({"messages": user({"type": "image", "image": A, "max_pixels": 9})}, "'max_pixels'.*`vision.processor_kwargs`"),
        ({"messages": [*user("a"), {"role": "assistant", "content": [{"type": "image", "image": A}]}]}, "assistant"),
    ],
)
def test_a_bad_image_is_named_with_its_row(read, write, tmp_path, row, cause):
    for name, kind in (("cut.png", "PNG"), ("cut.jpg", "JPEG")):
        (tmp_path / name).write_bytes(png(picture(0, (64, 64)), format=kind)[:-500])
    PIL.Image.new("F", (4, 4)).save(tmp_path / "float.tif")
    if row.get("image") == "huge.png":
        PIL.Image.new("1", (8001, 8000)).save(tmp_path / "huge.png")
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2: .*{cause}"):
        read(write({"prompt": "a", "image": A}, row))


def test_other_columns_by_name(vlm, read, write):
    rows = write({"prompt": "which", "photo": B, "scan": A, "file_name": "notes.txt"})
    with pytest.raises(UsageError, match="never see the column 'photo'.*`vision.columns`"):
        read(rows)
    assert_shows_both(vlm, read(rows, vision=Vision(columns=["scan", "photo"]))[0])


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("bad", "cause"), [({"bytes": b"no"}, "damaged"), ({"path": "http://127.0.0.1:9/a.png"}, "fetch_urls")]
)
def test_a_datasets_own_decoding_does_not_pass_the_checks(read, listed, bad, cause):
    cells = [{"bytes": png(FIRST), "path": None}, {"bytes": None, "path": None} | bad]
    dataset = datasets.Dataset.from_dict({"prompt": ["a", "b"], "images": [[c] for c in cells] if listed else cells})
    dataset = dataset.cast_column("images", datasets.List(datasets.Image()) if listed else datasets.Image())
    with pytest.raises(UsageError, match=f"index 1: .*{cause}"):
        read(dataset)
    assert "PIL" in str(dataset[0])  # the user's is as it was


def test_a_file_over_the_limit_is_not_read(read, write, monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", 100)
    with pytest.raises(UsageError, match=r"line 1: .* has over 100 bytes"):
        read(write({"prompt": "a", "image": A}))


def test_an_image_that_changes_after_its_row_was_read_is_refused(read, write, tmp_path):
    (prompt,) = read(write({"prompt": "a", "image": A}))
    picture(5).save(tmp_path / A)
    with pytest.raises(UsageError, match="has changed"):
        prompt.images[0].image.open()


def test_a_url_is_fetched_only_on_request(vlm, read, write, tmp_path):
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        home = f"http://127.0.0.1:{server.server_port}"
        rows = write({"prompt": "which", "images": [A, f"{home}/{B}"]})
        with pytest.raises(UsageError, match="fetch_urls"):
            read(rows)
        assert not asked
        assert_shows_both(vlm, read(rows, vision=Vision(fetch_urls=True))[0])
        with pytest.raises(UsageError, match=r"cannot be downloaded.*404"):
            read(write({"prompt": "a", "image": f"{home}/none.png"}), vision=Vision(fetch_urls=True))
        server.shutdown()


def test_photos_and_diagrams_look_as_they_do_on_a_screen():
    (exif := PIL.Image.Exif())[274] = 6
    turned = LazyImage.of(png(FIRST.rotate(90, expand=True), exif=exif))
    assert turned.size == FIRST.size and turned.open().tobytes() == FIRST.tobytes()
    assert LazyImage.of(png(PIL.Image.new("RGBA", (2, 2)))).open().getpixel((0, 0)) == (255, 255, 255)
    assert LazyImage.of(png(PIL.Image.new("I;16", (2, 2), 257 * 100))).open().getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_a_cut_takes_text_and_whole_exchanges_and_never_a_part_of_an_image(vlm, read, family):
    turns = [question(picture(7), "old"), question("yes", role="assistant"), question(FIRST, "ab", SECOND, "which")]
    sizes = [
        len(stock_inputs(load_processor(vlm(family)), [question(FIRST, SECOND, t)])["input_ids"][0])
        for t in ("h", "which")
    ]
    for limit in range(sizes[0], sizes[1] + 4):
        (prompt,) = read([{"prompt": turns}], family, max_prompt_tokens=limit, overlong="cut")
        assert len(prompt.ids) <= limit and [each.image.size for each in prompt.images] == [FIRST.size, SECOND.size]
        if limit == sizes[1]:
            assert_shows_both(vlm, prompt, family)
    with pytest.raises(UsageError, match=r"index 0: .*images and prefill fill them"):
        read([{"prompt": turns}], family, max_prompt_tokens=sizes[0] - 1, overlong="cut")
    with pytest.raises(UsageError, match=f"index 0: the prompt has {sizes[1]} tokens"):
        read([{"prompt": "which", "images": [FIRST, SECOND]}], family, max_prompt_tokens=sizes[1] - 1)


def test_an_image_column_is_refused_for_a_text_model_unless_it_is_ignored(read, base):
    rows = [{"prompt": "ab", "image": "none.png"}]
    assert not read([*rows, {"prompt": "ab", "images": ["none.png"]}], ignore=["image"])[1].images
    (networks := Networks(base)).load_policy()
    with pytest.raises(UsageError, match="never see the column 'image'.*a policy that can see"):
        ExperienceDataModule(rows).open(networks.tokenizer, room=None, processor=networks.processor)


def test_text_that_spells_an_images_token_stays_text(read, write):
    plain, spelled = read(write({"prompt": "a", "image": A}, {"prompt": "<|image_pad|>a", "image": A}))
    assert len(spelled.ids) == len(plain.ids) + len("<|image_pad|>") and spelled.images == plain.images


def test_an_avif_file_in_a_part_with_a_value(read, write, tmp_path):
    PIL.Image.new("RGB", (24, 16), "teal").save(tmp_path / "teal.avif")
    (prompt,) = read(write({"messages": user({"type": "image_url", "value": "teal.avif"})}))
    assert prompt.images[0].image.open().getpixel((5, 5)) == pytest.approx((0, 128, 128), abs=4)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_is_turned_upright_whatever_else_its_exif_holds(orientation):
    def jpeg(*fields):
        directory = struct.pack("<H", len(fields)) + b"".join(struct.pack("<HHI4s", *each) for each in fields)
        return png(FIRST, format="JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + directory + bytes(4))

    turned = (ExifTags.Base.Orientation, 3, 1, struct.pack("<I", orientation))
    resolution_as_text = (ExifTags.Base.XResolution, 2, 3, b"72")
    expected = ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(jpeg(turned))))
    image = LazyImage.of(jpeg(turned, resolution_as_text))
    assert image.size == expected.size and image.open().tobytes() == expected.tobytes()
    assert ImageOps.exif_transpose(image.open()).tobytes() == expected.tobytes(), "it would be turned twice"


def test_rows_with_one_question_and_other_images_are_told_apart(vlm):
    (networks := Networks(vlm("gemma3"))).load_policy()

    def opened(seeds):
        data = ExperienceDataModule([{"prompt": "a", "image": picture(seed)} for seed in seeds], val_share=0.25)
        data.open(networks.tokenizer, room=None, processor=networks.processor)
        return data

    assert opened(range(8)).num_prompts == 6 and opened(range(8)).fingerprint() != opened(range(1, 9)).fingerprint()


def test_examples_keep_no_image_in_memory(vlm, tmp_path, monkeypatch):
    monkeypatch.setattr("lit_rlhf.reading.pools._BLOCK", 2)
    monkeypatch.setattr("lit_rlhf.reading.pools._BYTES_IN_MEMORY", 1)
    rows = [{"prompt": "a", "completion": "b", "image": png(picture(seed, (200, 200)))} for seed in range(40)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "rows.parquet")
    (networks := Networks(vlm("gemma3"))).load_policy()
    reader = ExampleReader(networks.tokenizer, processor=networks.processor)
    reader.demonstrations(rows[:1])
    tracemalloc.start()
    found = reader.demonstrations(file)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < file.stat().st_size / 10 and found[33].images[0].image.open() == picture(33, (200, 200))


def test_examples_whose_images_would_be_lost_or_change_their_size_are_refused(vlm):
    class Cropped(list):
        def __getitem__(self, index):
            return {"prompt": "a", "completion": "b", "image": picture(0, (next(widths), 16))}

    (networks := Networks(vlm("qwen2_5_vl"))).load_policy()
    reader, widths = ExampleReader(networks.tokenizer, processor=networks.processor), iter([16, 32])
    (found,) = reader.demonstrations(Source(Cropped([None])))
    with pytest.raises(UsageError, match="index 0: its image has another size"):
        found.images[0].image.open()
    sides = [[question(picture(n), "q"), question("ab"[n], role="assistant")] for n in (0, 1)]
    with pytest.raises(UsageError, match="no part of the prompt"):
        reader.pairs([{"prompt": "q", "chosen": sides[0], "rejected": sides[1]}])


def test_plain_texts_among_rows_with_images_need_a_decision_on_the_chat_template(read, write):
    rows = write({"prompt": "plain"}, {"prompt": "what", "image": A})
    with pytest.raises(UsageError, match="line 1: .*Set `chat`"):
        read(rows)
    assert all(prompt.text.startswith("<s>u:") for prompt in read(rows, chat=True))


@pytest.mark.parametrize("spelling", ["relative", "absolute", "URL", "link"])
@pytest.mark.parametrize("streaming", [False, True])
def test_a_data_file_reaches_outside_its_folder_only_under_a_named_root(read, tmp_path, spelling, streaming):
    for name in ("data", "private"):
        (tmp_path / name).mkdir()
    FIRST.save(private := tmp_path / "private/id.png")
    (tmp_path / "data/link.png").symlink_to(private)
    cell = {"relative": "../private/id.png", "absolute": str(private), "URL": private.as_uri(), "link": "link.png"}
    (tmp_path / "data/rows.jsonl").write_text(json.dumps({"prompt": "ab", "image": cell[spelling]}))
    source = Source(tmp_path / "data/rows.jsonl", streaming=streaming)
    with pytest.raises(UsageError, match="lies outside the data's folder.*`vision.image_roots`"):
        read(source)
    assert read(source, vision=Vision(image_roots=[str(tmp_path / "private")]))[0].images
    assert read([{"prompt": "ab", "image": str(private)}])[0].images  # the caller's own rows
