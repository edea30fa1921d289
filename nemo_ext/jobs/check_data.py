"""Reads every row as training would, and reports what it finds."""

import hashlib
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from nemo_ext.config.data import as_sources
from nemo_ext.config.schema import Recipe
from nemo_ext.data.rows import BadRow, Rows

if TYPE_CHECKING:
    from nemo_ext.data.dataset import Dataset


def check_data(recipe: Recipe, file: str, model: str | None) -> dict[str, Any]:
    """Without a model, rows and images are read but not tokenised."""
    dataset = _open_with_model(recipe, file, model) if model else None
    rows = dataset.rows if dataset else Rows(as_sources(file), recipe.data)
    problems, lengths, digest = [], [], hashlib.sha256()
    counts: Counter[str] = Counter()
    for index in range(len(rows)):
        try:
            if dataset:
                example = dataset.encode(index)
                sample, pixels = example.sample, [span.image.key for span in example.tokens.images]
                if reason := dataset.why_unusable(example.tokens):
                    file_name, _, number = sample.id.rpartition(", row ")
                    raise BadRow(file_name, int(number), reason)
                lengths.append((len(example.tokens), sum(span.image.tokens for span in example.tokens.images)))
            else:
                with rows.reading(index) as (sample, finder):
                    pixels = [hashlib.sha256(finder.open(image).tobytes()).hexdigest() for image in sample.images]
        except BadRow as error:
            problems.append({"file": error.file, "row": error.row, "message": error.reason})
            continue
        counts.update(usable=1, images=len(pixels), answers=int(sample.as_prompt().answer is not None))
        digest.update(ascii(([(turn.role, turn.text) for turn in sample.messages], sample.answer, pixels)).encode())
    report = {"rows": len(rows)} | {name: counts[name] for name in ("usable", "images", "answers")}
    return report | {"problems": problems, "digest": digest.hexdigest()[:16]} | _describe(recipe, np.array(lengths))


def _open_with_model(recipe: Recipe, file: str, model: str) -> "Dataset":
    from nemo_ext.jobs.setup import open_data
    from nemo_ext.models.pretrained import Pretrained, locate

    return open_data(file, recipe, Pretrained(locate(model, weights=False)))


def _describe(recipe: Recipe, lengths: np.ndarray) -> dict[str, Any]:
    if not len(lengths):
        return {}
    tokens, image_tokens = lengths.T
    levels = dict(
        zip(
            ("min", "median", "p99", "max"),
            np.percentile(tokens, [0, 50, 99, 100]).round().astype(int).tolist(),
            strict=True,
        )
    )
    described = {"tokens": levels | {"image_share": round(float(image_tokens.sum() / tokens.sum()), 3)}}
    if not recipe.algorithm.is_rl:
        return described
    group, prompt = recipe.algorithm.answers, float(tokens.mean())
    saving = {
        str(answer): round(group * (prompt + answer) / (prompt + group * answer), 2) for answer in (32, 256, 2048)
    }
    return described | {"sharing": {"group_size": group, "decoder_saving_by_answer_tokens": saving}}
