"""The same examples in every record shape and container, and files as people really save them."""

import base64
import csv
import functools
import http.server
import io
import json
import threading
from contextlib import suppress

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import example as with_example
from hypothesis import strategies as st

from nemo_ext.config.data import Data, Source
from nemo_ext.core.errors import UserError
from nemo_ext.data import stream
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import RowEncoder
from nemo_ext.data.stream import Stream
from nemo_ext.data.tables import json_table
from tests.support.batches import noise, write_rows
from tests.support.without_ray import quick_nemo_ext

EXAMPLES = [('Say "é", then;\nstop.', "68", "0.png"), ("How much?", "0.72", "1.png")]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "png").mkdir()
    for index in range(2):
        for place in (tmp_path, tmp_path / "png"):
            noise(64, 32 + 32 * index, index).save(place / f"{index}.png")
    return tmp_path


@pytest.fixture
def read(model):
    def read(source, as_prompts=True, **options):
        dataset = Dataset(
            source if isinstance(source, list) else str(source),
            RowEncoder(Data(**options), model.chat, as_prompts=as_prompts),
        )
        return [
            (
                each.tokens.token_ids.tolist(),
                [span.image.key for span in each.tokens.images],
                each.sample.as_prompt().answer,
            )
            for each in dataset.first_examples()
        ]

    return read


@pytest.fixture
def expected(folder, read):
    rows = [
        {"problem": f"<image>{question}", "answer": answer, "images": [image]} for question, answer, image in EXAMPLES
    ]
    return functools.partial(read, write_rows(folder / "clean.jsonl", rows))


def shapes(question, answer, image, folder):
    content, tagged = (folder / image).read_bytes(), f"<image>{question}"
    encoded, user = base64.b64encode(content).decode(), {"role": "user", "content": tagged}

    def openai(part):
        reply = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
        return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": question}]}, reply]}

    return {
        "verl": {
            "prompt": [user],
            "images": [{"bytes": content, "path": None}],
            "reward_model": {"ground_truth": answer},
        },
        "EasyR1": {"problem": tagged, "answer": json.loads(answer), "images": [image]},
        "ms-swift": {"messages": [{"role": "user", "content": question}], "image": encoded, "solution": answer},
        "older ms-swift": {"query": question, "response": answer, "history": [], "images": [image]},
        "LLaVA": {
            "conversations": [{"from": "human", "value": tagged}, {"from": "gpt", "value": answer}],
            "image": image,
        },
        "OpenAI": openai({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}),
        "OpenAI, file": openai({"type": "image", "image": (folder / image).as_uri()}),
        "OpenAI, bare": openai({"type": "image"}) | {"images": [image]},
        "OpenThinkIMG": {"image_path": image, "question": question, "label": answer},
        "ChartQA": {"imgname": image, "query": question, "label": [answer]},
        "turns in a string": {"messages": json.dumps([user]), "answer": answer, "images": [image]},
        "OpenAI, image twice": openai({"type": "image", "image": image}) | {"images": [image]},
        "other case": {"Problem ": tagged, "ANSWER": answer, "Images": f"png\\{image}"},
    }


def write(path, rows):
    def as_text(value):
        return base64.b64encode(value).decode()

    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=1)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2, default=as_text, ensure_ascii=False))
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, default=as_text) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            for row in rows:
                lists = {key: value for key, value in row.items() if isinstance(value, list | dict)}
                writer.writerow(
                    row
                    | {
                        key: value[0] if key == "label" else json.dumps(value, default=as_text)
                        for key, value in lists.items()
                    }
                )
    return path


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".parquet", ".csv", ".tsv"])
def test_every_shape_in_every_container_gives_the_same_tokens_and_pixels(suffix, folder, read, expected, model):
    for (ids, keys, answer), (question, truth, image) in zip(expected(), EXAMPLES, strict=True):
        assert question in model.chat.tokenizer.decode(ids) and answer == truth
        assert keys == [model.chat.resizer(Data())(PIL.Image.open(folder / image)).key]
    for shape in shapes(*EXAMPLES[0], folder):
        path = write(folder / f"rows{suffix}", [shapes(*example, folder)[shape] for example in EXAMPLES])
        assert read(path) == expected(), shape
        assert read(path, as_prompts=False) == expected(as_prompts=False), shape


CLEAN_CSV = 'question,answer,image\n"Say ""é"", then;\nstop.",68,0.png\nHow much?,0.72,1.png\n'
LINES = [
    json.dumps({"question": question, "answer": answer, "image": image}, ensure_ascii=False)
    for question, answer, image in EXAMPLES
]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", CLEAN_CSV.replace("\n", "\r\n"), "utf-8-sig"),
        ("a.csv", CLEAN_CSV.replace("\n", "\r"), "utf-16"),
        (
            "a.csv",
            'sep=;\nQuestion;Answer;Image;\n"Say ""é"", then;\nstop.";68;0.png;\n;;;\nHow much?;0.72;1.png;',
            "utf-8",
        ),
        ("a.CSV", "My questions, 2026\n\n" + CLEAN_CSV.replace(",0.png", ", ['0.png']") + "\n\n", "utf-8"),
        ("a.csv", "Prompt,,\n" + CLEAN_CSV.replace(",68,", ",68.0,").replace("0.72", "['0.72']"), "utf-8"),
        ("a.jsonl", "\r\n\r\n".join(LINES), "utf-8-sig"),
        ("a.json", "\n".join(LINES).replace('"68"', "68.0"), "utf-16"),
        ("a.jsonl", "\n".join(json.dumps(json.loads(line), indent=1) for line in LINES), "utf-8"),
        ("a.jsonl", f" [{','.join(LINES)}]\n", "utf-8-sig"),
    ],
)
def test_ordinary_variations_read_like_a_clean_file(name, text, encoding, folder, read, expected, monkeypatch):
    monkeypatch.setattr(json_table, "_WINDOW", 24)
    (folder / name).write_bytes(text.encode(encoding))
    assert read(folder / name) == expected()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN_CSV.encode("cp1252"), "row 2: the row is not UTF-8"),
        ("a.csv", b"\xef\xbb\xbf" + CLEAN_CSV.encode("cp1252"), "row 2: the row is not UTF-8"),
        ("a.csv", b"question,answer\nOne, two,3", "row 2: the row has 3 cells"),
        ("a.csv", b'question,answer\n"open,3\nnext,4', "line 2: .*quotes"),
        ("a.csv", b"riddle,answer\na,b", "data.columns.prompt"),
        ("a.json", b'[{"problem": "a"},\n{"problem": "b"}', "line 2: .*cut short"),
        ("a.jsonl", b'{"problem": "a", "problem": "b"}', "problem appears twice"),
        ("a.jsonl", b'{"problem": "a", "x": ' + b"[" * 70 + b"]" * 70 + b"}", "more than 64 levels"),
        ("a.json", b"[" * 200_000, "nested too deeply"),
        ("a.parquet", b"PAR1", "not a readable parquet"),
        ("a.xlsx", b"", "must end in one of"),
        ("a.jsonl", b"\n", "has no rows"),
    ],
    ids=range(12),
)
def test_a_file_that_cannot_be_read_gets_its_cause(name, content, message, folder, read):
    (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(folder / name)


KEYS = "messages conversations prompt problem images image role from content value type text image_url bytes tools "
KEYS += "tool_calls function name arguments history response system answer reward_model ground_truth"
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers()
    | st.text(max_size=4)
    | st.sampled_from(
        ["user", "assistant", "function_call", "image", "<image>", "0.png", "data:,x", "\ud800", "{}", "\0"]
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
    max_leaves=14,
)
REUSING_THE_FOLDER = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])


@REUSING_THE_FOLDER
@given(
    st.sampled_from([{}, {"problem": "q"}, {"messages": [{"role": "user", "content": "q"}]}]),
    st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=4),
)
@with_example({"problem": "q"}, {"system": "\ud800"})
def test_any_record_gives_tokens_or_a_clean_error(folder, read, base, changes):
    path = write_rows(folder / "any.jsonl", [base | changes])
    for as_prompts in (False, True):  # most of these rows have no answer, and SFT sets those aside untokenised
        with suppress(UserError):
            ((ids, *_),) = read(path, as_prompts=as_prompts)
            assert ids


@REUSING_THE_FOLDER
@given(
    st.sampled_from([".json", ".jsonl", ".csv", ".parquet"]), st.floats(0, 1), st.integers(0, 9), st.binary(max_size=3)
)
def test_any_damage_to_a_file_gives_tokens_or_a_clean_error(folder, read, suffix, where, cut, inserted):
    path = write(folder / f"damaged{suffix}", [shapes(*example, folder)["LLaVA"] for example in EXAMPLES])
    content = path.read_bytes()
    place = int(where * len(content))
    path.write_bytes(content[:place] + inserted + content[place + cut :])
    with suppress(UserError):
        assert all(ids for ids, *_ in read(path))


def test_a_column_mapping_reads_any_other_shape(folder, read, expected):
    rows = [{"riddle": question, "meta": {"Gold": answer}, "pic": image} for question, answer, image in EXAMPLES]
    columns = {"prompt": "riddle", "answer": "meta.gold", "images": "pic"}
    assert read(write_rows(folder / "odd.jsonl", rows), columns=columns) == expected()


def test_tool_turns_in_llama_factorys_shape_equal_openais(qwen_dir, folder):
    from nemo_ext.models.pretrained import Pretrained

    tool, call = {"name": "zoom", "parameters": {}}, {"name": "zoom", "arguments": {"x": 1}}
    turns = [("human", "Look."), ("function_call", json.dumps(call)), ("observation", "<image>done"), ("gpt", "Red.")]
    theirs = {
        "conversations": [{"from": role, "value": text} for role, text in turns],
        "system": "Hi.",
        "tools": json.dumps([tool]),
    }
    calls = [{"id": "1", "type": "function", "function": call | {"arguments": '{"x":1}'}}]
    messages = [{"role": "system", "content": "Hi."}, {"role": "user", "content": "Look."}]
    messages += [
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "<image>done"},
    ]
    openai = {
        "messages": [*messages, {"role": "assistant", "content": "Red."}],
        "tools": [{"type": "function", "function": tool}],
    }
    chat, path = (
        Pretrained(qwen_dir).chat,
        write_rows(folder / "tools.jsonl", [row | {"images": ["0.png"]} for row in (theirs, openai)]),
    )
    first, second = (
        each.tokens for each in Dataset(str(path), RowEncoder(Data(), chat, as_prompts=False)).first_examples()
    )
    assert first.token_ids.tolist() == second.token_ids.tolist() and len(first.images) == 1
    assert (
        chat.tokenizer.decode(first.token_ids[first.is_target])
        == f"<tool_call>\n{json.dumps(call)}\n</tool_call><|im_end|>Red.<|im_end|>"
    )


def test_a_glob_a_folder_and_a_split_name_the_same_rows(folder, read, expected, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
    (folder / "set" / "data").mkdir(parents=True)
    for index, example in enumerate(EXAMPLES):
        write(folder / "set" / "data" / f"train-0000{index}-of-00002.parquet", [shapes(*example, folder)["verl"]])
    assert read(folder / "set") == read(folder / "set/data/train-*") == expected()
    write(folder / "set" / "data" / "test-00000-of-00001.parquet", [shapes(*EXAMPLES[0], folder)["verl"]])
    with pytest.raises(UserError, match="mixes the splits test, train"):
        read(folder / "set")
    assert read(f"{folder}/set@train") == expected()


def test_urls_are_fetched_only_when_allowed(folder, read, expected):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [
            {"question": q, "answer": a, "image": f"http://127.0.0.1:{server.server_port}/{image}"}
            for q, a, image in EXAMPLES
        ]
        path = write_rows(folder / "urls.jsonl", rows)
        with pytest.raises(UserError, match=r"data\.allow_urls"):
            read(path)
        assert read(path, allow_urls=True) == expected()
        server.shutdown()


def test_a_huge_image_is_refused_from_its_header(folder, read):
    PIL.Image.new("1", (13_000, 13_000)).save(image := io.BytesIO(), "PNG")
    for content in (image.getvalue(), image.getvalue()[:100]):  # decoding the second would give another error
        with pytest.raises(UserError, match="160,000,000 pixels"):
            read(write(folder / "huge.jsonl", [{"problem": "?", "image": content}]))


def numbered(folder, name, count):
    return str(write(folder / name, [{"problem": str(index)} for index in range(count)]))


def test_sources_are_mixed_by_weight_in_every_batch_and_resume(folder, model):
    sources = [
        Source(path=numbered(folder, "few.csv", 3), weight=3),
        Source(path=numbered(folder, "many.jsonl", 50), weight=1),
    ]
    first, second = (
        Stream(Dataset(sources, RowEncoder(Data(), model.chat, as_prompts=True)), 0, True) for _ in range(2)
    )
    for _ in range(3):
        assert sorted(example.sample.source for example in first.take(8)) == ["few"] * 6 + ["many"] * 2
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [example.index for example in first.take(20)] == [example.index for example in second.take(20)]


def test_large_parquet_is_shuffled_a_window_of_row_groups_at_a_time(folder, model, monkeypatch):
    path = folder / "big.parquet"
    pq.write_table(pa.table({"problem": [f"{index:04}" for index in range(400)]}), path, row_group_size=10)
    dataset = Dataset(str(path), RowEncoder(Data(), model.chat, as_prompts=True))
    monkeypatch.setattr(stream, "_WINDOW_BYTES", 5 * dataset.rows.parts[0].table.blocks()[0][1])
    order = [example.index for example in Stream(dataset, 0, True).take(400)]
    assert sorted(order) == list(range(400)) and 1 < len({index // 10 for index in order[:30]}) <= 6
    groups = [index // 10 for index in order[:30]]
    assert len(set(groups[:10])) > 1 and max(groups) - min(groups) > 6  # rows are mixed, from groups that lie apart


def test_bad_rows_are_skipped_and_counted_on_request_and_data_check_lists_them(folder, model, caplog):
    path = folder / "rows.jsonl"
    path.write_text(f'{LINES[0]}\n\nnot json\n{{"problem": "?", "image": "gone.png"}}\n{LINES[1]}\n')
    dataset = Dataset(str(path), RowEncoder(Data(on_bad_row="skip"), model.chat, as_prompts=True))
    assert len(dataset.first_examples()) == 2 and len(dataset.skipped) == 2 and "row 4" in caplog.text
    report = json.loads(quick_nemo_ext("data", "check", path, "--json", "--model", model.folder, cwd=folder))
    assert (report["rows"], report["usable"], report["images"]) == (4, 2, 2)
    assert [(problem["row"], problem["message"][:9]) for problem in report["problems"]] == [
        (3, "invalid J"),
        (4, "the image"),
    ]
    prompt = sum(len(example.tokens) for example in dataset.first_examples()) / 2
    assert report["sharing"]["decoder_saving_by_answer_tokens"]["32"] == round(8 * (prompt + 32) / (prompt + 256), 2)
