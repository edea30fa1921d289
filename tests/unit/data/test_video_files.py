"""Records with video, and the frames that are taken from their files."""

import base64
import json
import multiprocessing
import socket
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_ext.commands.check_data import check_data
from nemo_ext.commands.plan import make_plan
from nemo_ext.config.data import Data
from nemo_ext.config.loading import load_recipe
from nemo_ext.data import video_files
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import RowEncoder
from nemo_ext.data.image_files import MediaFinder
from nemo_ext.data.rows import BadRow, SetAside
from nemo_ext.data.sample import VideoRef
from nemo_ext.data.video_files import open_clip
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from tests.support.batches import noise, write_rows
from tests.support.clips import number_of, numbered, write_clip
from tests.support.models import recipe_for


@pytest.fixture
def read(model, tmp_path):
    def read(row, **settings):
        row = row if isinstance(row, dict) and {"problem", "messages", "prompt"} & row.keys() else asking(row)
        rows = write_rows(tmp_path / "rows.jsonl", [row])
        return Dataset(str(rows), RowEncoder(Data(**settings), model.chat, as_prompts=True)).usable(0)

    return read


def asking(video):
    return {"problem": "<video>What?", "videos": [video]}


def shown(example, which=0):
    video = example.tokens.images[which].image
    return [number_of(frame) for frame in video.pixels], list(video.milliseconds)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mpg"])
def test_each_container_gives_the_frames_that_transformers_would_sample(suffix, read, tmp_path):
    write_clip(tmp_path / f"a{suffix}", 100)
    expected = np.linspace(0, 99, 8).round().astype(int)
    assert shown(read(f"a{suffix}")) == (expected.tolist(), (40 * expected).tolist())


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "open-gop=1:keyint=24:bframes=3:b-adapt=0:scenecut=0"}),
        ("a.avi", "libx264", {"x264-params": "bframes=3:b-adapt=0"}),
        ("a.avi", "mpeg4", {"bf": "2"}),
    ],
)
def test_open_groups_of_pictures_and_reordered_frames_give_the_right_frames(name, codec, options, read, tmp_path):
    write_clip(tmp_path / name, 100, codec=codec, options=options)
    assert shown(read(name))[0] == np.linspace(0, 99, 8).round().tolist()
    assert shown(read({"video": name, "video_end": 0.52, "nframes": 14}))[0] == list(range(14))


def test_a_clip_that_starts_late_is_whole_and_one_with_sound_can_be_cut_short(read, tmp_path):
    write_clip(tmp_path / "late.mkv", 100, 20 + np.arange(100) / 25)
    assert shown(read("late.mkv"))[0] == np.linspace(0, 99, 8).round().tolist()
    path = write_clip(tmp_path / "a.mkv", [np.asarray(noise(96, 64, seed)) for seed in range(200)], sound=True)
    assert len(shown(read("a.mkv"))[0]) == 16
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    with pytest.raises(SetAside, match="cut short"):
        read("a.mkv")


def test_a_variable_rate_is_sampled_by_true_time(read, tmp_path):
    times = [*np.arange(50) / 50, 3, 6, 9]
    write_clip(tmp_path / "a.mp4", len(times), times)
    assert shown(read({"video": "a.mp4", "nframes": 7})) == (
        [0, 49, 50, 50, 51, 51, 52],
        [0, 980, 3000, 3000, 6000, 6000, 9000],
    )


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_phones_rotation_is_applied(degrees, read, tmp_path):
    lying = [np.rot90(numbered(number), -degrees // 90) for number in (1, 2, 3, 7)]
    write_clip(tmp_path / "a.mp4", lying, fps=2, rotation=degrees)
    example = read("a.mp4")
    assert shown(example)[0] == [1, 2, 3, 7] and example.tokens.images[0].image.grid == (2, 3)


@pytest.mark.parametrize(
    ("own", "settings", "frames", "grid"),
    [
        ({"fps": 1}, {}, [0, 33, 66, 99], (2, 3)),
        ({"nframes": 3, "max_pixels": 2500}, {}, [0, 50, 99], (1, 1)),
        ({"video_start": 1, "video_end": 2}, {}, [25, 33, 42, 50], (2, 3)),
        ({"nframes": 2, "resized_height": 128, "resized_width": 64}, {}, [0, 99], (4, 2)),
        ({"nframes": 50}, {"max_frames": 2}, [0, 99], (2, 3)),
        ({"nframes": 4, "total_pixels": 5000}, {}, [0, 33, 66, 99], (1, 1)),
        ({}, {"fps": 1, "max_tokens": 28}, [0, 33, 66, 99], (1, 1)),
    ],
)
def test_a_rows_own_keys_hold_within_the_recipes_limits(own, settings, frames, grid, read, tmp_path):
    write_clip(tmp_path / "a.mp4", 100)
    example = read({"video": "a.mp4"} | own, video=settings)
    assert (shown(example)[0], example.tokens.images[0].image.grid, example.sample.warnings) == (frames, grid, ())


def test_every_record_shape_gives_the_same_prompt(read, model, tmp_path):
    path = write_clip(tmp_path / "a.mp4", 8, fps=2)
    encoded = base64.b64encode(path.read_bytes()).decode()

    def turn(part):
        return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]}

    tagged = [{"role": "user", "content": "<video>What?"}]
    rows = [
        {"prompt": tagged, "videos": [{"type": "video", "video": f"file://{path}"}]},
        {"messages": tagged, "video": "a.mp4"},
        {"messages": tagged, "videos": [f"data:video/mp4;base64,{encoded}"]},
        {"messages": tagged, "videos": [encoded]},
        {"problem": "What?", "videos": ["a.mp4"]},
        turn({"type": "video", "video": "a.mp4"}),
        turn({"type": "video", "path": "a.mp4"}),
        turn({"type": "video_url", "video_url": {"url": "a.mp4"}}),
        turn({"type": "video"}) | {"videos": ["a.mp4"]},
    ]
    pq.write_table(pa.Table.from_pylist([asking({"bytes": path.read_bytes(), "path": None})]), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text('problem,videos\n<video>What?,"[""a.mp4""]"\n')
    tables = [
        Dataset(str(tmp_path / name), RowEncoder(Data(), model.chat, as_prompts=True))
        for name in ("a.parquet", "a.csv")
    ]
    named = read({"problem": "What?", "clip": "a.mp4"}, columns={"videos": "clip"})
    expected = read("a.mp4").tokens
    for example in (*map(read, rows), *(table.usable(0) for table in tables), named):
        assert example.tokens.token_ids.tolist() == expected.token_ids.tolist() and not example.sample.warnings
        assert example.tokens.images[0].image.key == expected.images[0].image.key


def test_a_list_of_frames_is_kept_whole_at_its_stated_rate_and_the_first_frames_size(read, tmp_path):
    names = [f"{number}.png" for number in range(5)]
    for number, name in enumerate(names):
        PIL.Image.fromarray(numbered(number, width=96 + 32 * number)).save(tmp_path / name)
    for row in (asking(names), {"problem": "<video>What?", "video": names}):
        example = read(row)
        assert shown(example) == ([0, 1, 2, 3, 4], [0, 500, 1000, 1500, 2000])
        assert example.tokens.images[0].image.pixels.shape == (5, 64, 96, 3)
    assert shown(read({"video": names, "sample_fps": 10}))[1] == [0, 100, 200, 300, 400]


def test_videos_and_images_keep_their_order_and_share_the_rows_tokens(read, tmp_path):
    write_clip(tmp_path / "a.mp4", [numbered(1, 320, 320)] * 4, fps=2)
    write_clip(tmp_path / "b.mp4", [numbered(2, 320, 320)] * 3, fps=2)
    noise(64, 64).save(tmp_path / "c.png")
    row = {"problem": "<video> or <image> or <video>?", "videos": ["a.mp4", "b.mp4"], "images": ["c.png"]}
    example = read(row, video={"max_tokens": 200})
    assert (shown(example, 0)[0], shown(example, 2)[0]) == ([1] * 4, [2] * 3)
    first, picture, second = (span.image for span in example.tokens.images)
    assert picture.grid == (2, 2) and 150 < first.tokens + second.tokens <= 200


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asking("gone.mp4"), "the video gone.mp4 is not in"),
        (asking("http://127.0.0.1:9/a.mp4"), "data.allow_urls"),
        ({"problem": "<video><video>", "videos": ["a.mp4"]}, "2 <video> places, but the row lists 1 videos"),
        ({"problem": "<video>", "clip": "a.mp4"}, "data.columns.videos=clip"),
        (asking({"video": "a.mp4", "fps": "fast"}), "fps must be a positive number"),
        (asking({"video": "a.mp4", "video_start": 3, "video_end": 1}), "must be before"),
        (asking({"fps": 1}), "names no file"),
    ],
)
def test_a_malformed_row_says_what_is_wrong(row, message, read):
    with pytest.raises(BadRow, match=message):
        read(row)


def test_a_key_that_is_not_read_is_named(read, tmp_path):
    write_clip(tmp_path / "a.mp4", 4)
    assert read({"video": "a.mp4", "stride": 3}).sample.warnings == ("the key stride of a video is not read",)


@pytest.mark.parametrize(("family", "reason"), [("qwen2_vl", "family takes none"), ("qwen3", "text-only")])
def test_a_model_that_takes_no_video_says_so(family, reason, tmp_path):
    write_demo_model(tmp_path / "model", family=family)
    rows = write_rows(tmp_path / "rows.jsonl", [asking("a.mp4")])
    with pytest.raises(BadRow, match=reason):
        Dataset(str(rows), RowEncoder(Data(), Pretrained(tmp_path / "model").chat, as_prompts=True)).usable(0)


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.webm", "a.mkv", "a.avi"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_clip_that_is_cut_short_is_set_aside_by_name(name, kept, read, tmp_path):
    noisy = [np.asarray(noise(96, 64, seed)) for seed in range(100)]
    path = write_clip(tmp_path / name, noisy, **({"movflags": "faststart"} if name == "fast.mp4" else {}))
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(SetAside, match=f"row 1: has the video {name}, which"):
        read(name)


def test_a_clip_with_damage_inside_is_set_aside(read, tmp_path):
    path = write_clip(tmp_path / "a.mp4", [np.asarray(noise(96, 64, seed)) for seed in range(20)], fps=2)
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 6000] = np.random.default_rng(0).bytes(6000)
    path.write_bytes(content)
    with pytest.raises(SetAside, match=r"a\.mp4"):
        read("a.mp4")


def test_a_long_clip_is_set_aside_before_a_frame_is_decoded(read, tmp_path, monkeypatch):
    write_clip(tmp_path / "long.mp4", 3, times=[0, 2000, 4000])
    assert shown(read({"video": "long.mp4", "video_end": 2000}))[0] == [0, 1]
    monkeypatch.setattr(video_files._File, "_from_key", None)
    with pytest.raises(SetAside, match=r"long\.mp4, and data\.video\.max_seconds is 3600"):
        read("long.mp4")
    write_clip(tmp_path / "few-keys.mp4", [numbered(0)] * 200, key_every=1000)
    monkeypatch.setattr(video_files, "MAX_DECODED_PIXELS", 100 * 96 * 64)
    with pytest.raises(SetAside, match="would take 199 frames of 96 x 64 to decode"):
        read("few-keys.mp4")


def test_a_playlist_opens_nothing_that_it_names(read, tmp_path, monkeypatch):
    write_clip(tmp_path / "other.ts", 50)
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        playlists = {"list.mp4": "ffconcat version 1.0\nfile other.ts\n"}
        for name, target in (("file", "other.ts"), ("http", f"http://127.0.0.1:{server.getsockname()[1]}/a.ts")):
            playlists[f"{name}.m3u8"] = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n"
        for name, text in playlists.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(SetAside, match="cannot be decoded"):
                read(name)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_data_check_and_plan_know_of_video(model, tmp_path):
    write_clip(tmp_path / "a.mp4", 50)
    (tmp_path / "b.mp4").write_text("not a video")
    rows = write_rows(tmp_path / "rows.jsonl", [asking(name) | {"answer": "1"} for name in ("a.mp4", "b.mp4")])
    recipe = recipe_for(model.folder, f"data.train={rows}", "data.video.max_frames=6")
    for folder in (None, str(model.folder)):
        report = check_data(recipe, str(rows), folder, show=bool(folder))
        assert (report["usable"], report["videos"], report["images"]) == (1, 1, 0)
        assert "b.mp4" in json.dumps(report["problems"])
    assert "<0.3 seconds><|vision_start|><|video_pad|>" in report["shown"][0]["text"]
    plan = make_plan(recipe)
    assert any("at most 6 frames" in note for note in plan.notes)
    assert any("a video of 6 frames" in line for line in plan.time.assumptions)
    assert make_plan(load_recipe("qwen3-vl-30b-a3b-grpo-video")).estimate.fits


def test_a_process_can_be_forked_while_a_thread_that_has_read_a_video_lives(read, tmp_path):
    """The driver may fork after it has read videos, since Ray starts its daemons by forking, as after a restart."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(write_clip, tmp_path / "a.mp4", 10).result()
        thread.submit(read, "a.mp4").result()
        child = multiprocessing.get_context("fork").Process(target=int)
        child.start()
        child.join(20)
        child.kill()
    assert child.exitcode == 0


def frames_of(path):
    with open_clip(MediaFinder([path.parent]), VideoRef(path.name), 2) as clip:
        return list(clip.pictures(range(len(clip.times))))


def write_marked_clip(path, picture, mark):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("png", rate=2)
        (stream.codec_context.width, stream.codec_context.height), stream.codec_context.pix_fmt = picture.size, "rgb24"
        mark(stream)
        file.mux([*stream.encode(av.VideoFrame.from_image(picture)), *stream.encode()])
    return path


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize(("across", "down"), [(False, False), (True, False), (False, True)])
def test_a_frame_is_turned_and_mirrored_as_its_display_matrix_says(degrees, across, down, tmp_path):
    stored = noise(48, 32)
    path = write_marked_clip(tmp_path / "a.mov", stored, lambda each: each.set_display_rotation(degrees, across, down))
    expected = np.rot90(np.asarray(stored), degrees // 90)[:: -1 if down else 1, :: -1 if across else 1]
    assert np.array_equal(frames_of(path)[0], expected)


@pytest.mark.parametrize(
    ("ratio", "degrees", "size"), [((3, 2), 0, (72, 32)), ((1, 2), 0, (24, 32)), ((2, 1), 90, (32, 96))]
)
def test_pixels_are_made_square_before_a_frame_is_turned(ratio, degrees, size, tmp_path):
    def mark(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(*ratio)
        stream.set_display_rotation(degrees)

    assert frames_of(write_marked_clip(tmp_path / "a.mov", noise(48, 32), mark))[0].size == size


def test_a_folder_is_its_frames_in_the_order_of_their_numbers(read, tmp_path):
    (tmp_path / "clip").mkdir()
    with pytest.raises(BadRow, match="is a folder with no images"):
        read("clip")
    for number in (10, 2, 1, 9, 100):
        PIL.Image.fromarray(numbered(number)).save(tmp_path / f"clip/frame{number}.png")
    for other in ("notes.txt", "._frame1.png"):
        (tmp_path / "clip" / other).write_text("no frame")
    assert shown(read({"video": "clip", "sample_fps": 4})) == ([1, 2, 9, 10, 100], [0, 250, 500, 750, 1000])
    with pytest.raises(BadRow, match="the image clip is a folder"):
        read({"problem": "What?", "image": "clip"})


@pytest.mark.parametrize("name", ["a.webp", "a.png"])
def test_an_animated_image_is_a_video_with_its_own_times(name, read, tmp_path):
    first, *others = (PIL.Image.fromarray(numbered(number)) for number in range(4))
    first.save(tmp_path / name, save_all=True, append_images=others, duration=[400, 500, 600, 500], lossless=True)
    for entry in (name, base64.b64encode((tmp_path / name).read_bytes()).decode()):
        assert shown(read({"problem": "What?", "video": entry})) == ([0, 1, 2, 3], [0, 400, 900, 1500])
    assert "only its first frame" in read({"problem": "What?", "image": name}).sample.warnings[0]
    with pytest.raises(BadRow, match="itself an animation"):
        read({"problem": "What?", "videos": [name, name]})
