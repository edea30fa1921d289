"""Record shapes, images and the order of rows."""

import numpy as np
import PIL.Image
import pytest

from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.core.stored import InMemory
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import RowEncoder
from nemo_ext.data.image_files import MediaFinder, decode_image
from nemo_ext.data.media import MediaReaders
from nemo_ext.data.stream import Stream
from nemo_ext.data.tokenizer import Tokenizer
from tests.support.batches import noise, write_rows


@pytest.fixture
def open_rows(model, tmp_path):
    noise(256, 256).save(tmp_path / "big.png")
    noise(64, 32).save(tmp_path / "small.png")

    def open_rows(rows, as_prompts=True, **settings):
        return Dataset(
            str(write_rows(tmp_path / "rows.jsonl", rows)),
            RowEncoder(Data(**settings), model.chat, as_prompts=as_prompts),
        )

    return open_rows


def test_several_images_keep_their_order_across_parts_and_columns(open_rows, tmp_path):
    parts = [
        {"type": "image"},
        {"type": "text", "text": " or ", "image": None},
        {"type": "image", "image": "small.png"},
    ]
    rows = [
        {"problem": "<image> or <image>", "images": [f"{tmp_path.name}/big.png", str(tmp_path / "small.png")]},
        {"messages": [{"role": "user", "content": parts}], "image": "big.png"},
    ]
    first, second = (example.tokens for example in open_rows(rows).first_examples())
    assert [span.image.tokens for span in first.images] == [span.image.tokens for span in second.images] == [64, 2]
    assert np.array_equal(first.token_ids, second.token_ids)


def test_length_counts_image_tokens_and_long_rows_are_set_aside_by_name(open_rows, caplog):
    rows = [{"problem": "<image>a", "images": ["big.png"]}, {"problem": "b"}]
    assert {example.sample.row["problem"] for example in Stream(open_rows(rows, max_tokens=32), 0, True).take(5)} == {
        "b"
    }
    assert caplog.text.count("rows.jsonl, row 1 has 75 tokens") == 1
    assert open_rows(rows, max_tokens=32, max_pixels=64 * 64).example(0).tokens.images[0].image.tokens == 4
    with pytest.raises(UserError, match=r"no row .* is usable"):
        open_rows(rows[:1], max_tokens=32).first_examples()


def test_sft_rows_with_no_room_or_no_target_are_set_aside_and_counted(open_rows):
    rows = [{"problem": "q" * 24, "answer": "a"}, {"problem": "q"}, {"problem": "q", "answer": "a"}]
    dataset = open_rows(rows, as_prompts=False, max_tokens=32)
    assert len(dataset.first_examples()) == 1 and sorted(dataset.set_aside) == [0, 1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"problem": "<image><image>", "images": ["big.png"]}, "2 <image> places, but the row lists 1"),
        ({"problem": "a", "images": ["gone.png"]}, "gone.png is not in"),
        ({"problem": "a", "images": ["rows.jsonl"]}, "cannot read the image"),
        ({"problem": "a", "images": ["https://example.invalid/a.png"]}, "is a URL"),
        ({"problem": "a", "audio": "a.wav"}, "audio"),
        ({"riddle": "a"}, "the row has riddle"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "unknown role 'robot'"),
        ({"problem": "<image>a", "img": "big.png"}, "set data.columns.images=img"),
        ({"problem": " "}, "the prompt is empty"),
        ({"messages": []}, "no user turn"),
        ("text", "must be a JSON object"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(row, message, open_rows):
    with pytest.raises(UserError, match=f"rows.jsonl, row 2: .*{message}"):
        open_rows([{"problem": "fine"}, row]).first_examples()


def test_each_epoch_has_every_row_in_a_new_seeded_order(open_rows):
    dataset = open_rows([{"problem": str(index)} for index in range(20)])

    def draw(seed):
        return [example.sample.id for example in Stream(dataset, seed, True).take(40)]

    order = draw(0)
    assert len(set(order[:20])) == len(set(order[20:])) == 20
    assert order[:20] != order[20:] and order == draw(0) != draw(1)


@pytest.mark.parametrize("size", [(2048, 9), (332, 27), (1, 1), (3, 5000)])
def test_extreme_shapes_become_whole_tokens(size, model):
    image = model.chat.resizer(Data())(noise(*size))
    assert image.tokens >= 1 and image.pixels.shape == (32 * image.grid[0], 32 * image.grid[1], 3)
    assert len(model.family.vision_inputs(model.image_processor, [image])["hidden_states"]) == 4 * image.tokens


def test_transparency_is_flattened_on_white_and_exif_rotation_applied(tmp_path):
    strokes = PIL.Image.new("RGBA", (4, 2), (0, 0, 0, 0))
    strokes.putpixel((0, 0), (0, 0, 0, 255))
    strokes.save(tmp_path / "strokes.png")
    assert np.array(decode_image(tmp_path / "strokes.png"))[0, :2].tolist() == [[0] * 3, [255] * 3]
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    noise(40, 20).save(tmp_path / "turned.jpg", exif=exif)
    assert decode_image(tmp_path / "turned.jpg").size == (20, 40)


def test_a_file_that_a_media_worker_lacks_is_decoded_here_and_no_row_outlives_the_workers(
    open_rows, model, tmp_path, caplog
):
    (tmp_path / "other-node").mkdir()
    noise(64, 32).save(tmp_path / "other-node" / "small.png")

    def on_another_node(finder, ref, video_tokens):
        decoded = MediaReaders(model.chat, Data()).decode_here(
            MediaFinder([tmp_path / "other-node"]), ref, video_tokens
        )
        rest, bulk = decoded.split(1)
        return rest.referring_to(list(map(InMemory, bulk)))

    def image_of(row):
        return dataset.example(row).tokens.images[0].image

    dataset = open_rows([{"problem": "?", "images": [name]} for name in ("small.png", "big.png", "absent.png")])
    small, big = image_of(0), image_of(1)
    with dataset.decoding_with(on_another_node, at_once=2):
        assert isinstance(image_of(0).content, InMemory) and np.array_equal(image_of(0).pixels, small.pixels)
        assert not caplog.text
        assert image_of(1).key == big.key and "what a media worker cannot read" in caplog.text
        with pytest.raises(UserError, match=f"absent.png is not in {tmp_path};"):
            image_of(2)
        assert not dataset.will_set_aside(0)  # which prefetches the row
    assert isinstance(image_of(0).content, np.ndarray)


@pytest.mark.parametrize("folder", ["model_dir", "qwen_dir"])
def test_an_array_of_ids_is_decoded_as_transformers_does(folder, request):
    tokenizer, random = Tokenizer.load(request.getfixturevalue(folder)), np.random.default_rng(0)
    assert tokenizer._token_bytes is not None
    # The first 256 ids are single bytes, so most runs of them are not UTF-8. A model's last ids have no token.
    for ids in (np.arange(tokenizer.size + 9), random.integers(0, 256, 20_000), np.array([], np.int64)):
        assert tokenizer.decode_array(ids) == tokenizer.decode(ids.tolist())
