"""Turns a row's scored answers into the lines that `nemo-ext generate` writes: conversations, or the row itself."""

import hashlib
import io
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import PIL.Image

from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Image, Video
from nemo_ext.data.columns import IMAGES, PROMPT, REPLY, VIDEOS, column_key
from nemo_ext.data.encoder import Example
from nemo_ext.data.generated import FORMAT_VERSION, GENERATED_COLUMN, as_turn
from nemo_ext.data.image_files import MediaFinder
from nemo_ext.data.sample import ImageRef, Message, VideoRef
from nemo_ext.rollout.episode import Transcript
from nemo_ext.rollout.scored_group import ScoredGroup
from nemo_ext.system.atomic import write_atomically

log = logging.getLogger(__name__)

type Keep = Literal["all", "right", "best", "prompts"]
type Line = dict[str, Any]

_CONVERSATION_COLUMNS = {*PROMPT, *IMAGES, *VIDEOS, *REPLY, "system", "history", "tools", "answer"}


@dataclass(frozen=True)
class Selection:
    """The filter that decides which rows and answers `nemo-ext generate` writes."""

    keep: Keep = "all"
    min_accuracy: float | None = None  # bounds on the mean accuracy of a row's answers
    max_accuracy: float | None = None

    @property
    def reads_accuracy(self) -> bool:
        """Whether the filter on generated answers needs to know which answers are right, and not only their rewards."""
        return self.keep == "right" or (self.min_accuracy, self.max_accuracy) != (None, None)

    def takes(self, accuracy: float) -> bool:
        """Returns whether a row's mean accuracy is within `min_accuracy` and `max_accuracy`."""
        least = -math.inf if self.min_accuracy is None else self.min_accuracy
        return least <= accuracy <= (math.inf if self.max_accuracy is None else self.max_accuracy)

    def answers_of(self, group: ScoredGroup) -> list[int]:
        """Returns the indices of those answers to one prompt that `nemo-ext generate` writes, according to `--keep`.

        An answer that was cut off never counts as right or best, since SFT on it would teach the model to stop there.
        Nor does one that made the user's code fail.
        """
        played = [place for place, episode in enumerate(group.episodes) if episode.turns]
        if self.keep == "all":
            return played
        whole = [place for place in played if not (group.episodes[place].truncated or np.isnan(group.rewards[place]))]
        whole = [place for place in whole if not group.scores.is_blamed(place)]
        if self.keep == "best":
            return sorted(whole, key=lambda place: -group.rewards[place])[:1]
        return [place for place in whole if group.scores.accuracy[place] >= 1]


class RowWriter:
    """Converts scored groups to the output lines of `nemo-ext generate`.

    An image or video file that a row named stays where it is, and the lines refer to it. Other media are written to a
    folder beside the output.
    """

    def __init__(self, out: Path, selection: Selection) -> None:
        self._media, self._selection = out.with_name(f"{out.name}.media"), selection

    def lines(self, group: ScoredGroup) -> Iterator[Line]:
        """Yields the output lines for one row: a conversation for each selected answer, or with `--keep prompts` the
        row.

        Nothing is yielded for a row outside the accuracy bounds. The row's accuracy is the mean over its answers that
        have a reward, since an answer whose reward failed is not known to be wrong.
        """
        example, has_a_reward = group.example, ~np.isnan(group.rewards)
        accuracies = group.scores.accuracy[has_a_reward & group.scores.has_accuracy]
        if self._selection.reads_accuracy and has_a_reward.any() and not group.scores.has_accuracy:
            log.warning("No task reward scored %s, so it is left out", example.sample.id)
            return
        if self._selection.reads_accuracy and ((accuracies < 0) | (accuracies > 1)).any():
            raise UserError(
                f"the first task reward scores outside 0 to 1 on {example.sample.id}, so it does not say what is "
                "right; have it return acc, or use --keep best"
            )
        accuracy = float(accuracies.mean()) if len(accuracies) else None
        if self._selection != Selection() and not (has_a_reward.any() and self._selection.takes(accuracy or 0)):
            return
        mark = {"format_version": FORMAT_VERSION, "row": example.sample.id, "row_accuracy": accuracy}
        if self._selection.keep == "prompts":
            own = example.sample.row[GENERATED_COLUMN] if example.sample.is_generated else {}
            yield self._portable(example.sample.row, example) | {GENERATED_COLUMN: own | mark}
            return
        row = {
            name: value for name, value in example.sample.row.items() if column_key(name) not in _CONVERSATION_COLUMNS
        }
        columns = self._portable(row, example)
        for place in self._selection.answers_of(group):
            yield columns | self._conversation(group, place, mark)

    def _conversation(self, group: ScoredGroup, place: int, mark: Line) -> Line:
        """Returns the output columns for the answer at index `place`: its messages, reward, scores and origin."""
        sample, episode, reward = group.example.sample, group.episodes[place], group.rewards[place]
        # Assistant turns in the prompt, such as worked examples, carry no loss. Only sampled turns are to be learnt.
        given = tuple(
            replace(each, loss_excluded_by="loss") if each.role == "assistant" else each for each in sample.messages
        )
        transcript = episode.transcript(replace(sample, messages=given))
        return {
            "messages": self._turns(transcript, group.example),
            "tools": transcript.tools,
            "answer": sample.answer,
            "data_source": sample.source,
            "response": episode.response().text,
            "reward": None if np.isnan(reward) else float(reward),
            "scores": group.scores.by_name(place, list(group.scores.names)),
            "truncated": bool(episode.truncated),
            GENERATED_COLUMN: mark | {"sample": place, "accepted": list(sample.accepted)},
        }

    def _turns(self, transcript: Transcript, example: Example) -> list[Line]:
        """Returns a transcript's messages as JSON, with file paths in place of their images and videos."""
        keys = (span.image.key for span in example.tokens.images)
        from_the_row, images = dict(zip(keys, example.sample.media, strict=True)), iter(transcript.images)

        def content_of(message: Message) -> str | list[Line]:
            if all(isinstance(part, str) for part in message.parts):
                return message.text
            parts = []
            for part in filter(None, message.parts):
                if isinstance(part, str):
                    parts.append({"type": "text", "text": part})
                else:
                    image = next(images)
                    parts.append(self._part(from_the_row.get(image.key) or self._as_png(image), example.finder))
            return parts

        return [as_turn(message, content_of(message)) for message in transcript.messages]

    def _as_png(self, image: Image) -> ImageRef:
        """Encodes as PNG an image that a tool or an agent showed the model. Raises UserError for a video."""
        if isinstance(image, Video):
            raise UserError("a video that a tool or an agent showed cannot be written as a row; use --keep prompts")
        file = io.BytesIO()
        PIL.Image.fromarray(image.pixels).save(file, "PNG", compress_level=1)
        return ImageRef(file.getvalue())

    def _part(self, ref: ImageRef | VideoRef, finder: MediaFinder) -> Line:
        """Returns the JSON content part for an image or a video, with its file and any options that the row gave it."""
        if isinstance(ref, ImageRef):
            part: Line = {"type": "image", "image": self._file(ref.location or "", finder, "image")}
            own = vars(ref.size) if ref.size else {}
        else:
            is_a_list = isinstance(ref.location, tuple)
            files = [self._file(file, finder, "image" if is_a_list else "video") for file in ref.files]
            part, own = {"type": "video", "video": files if is_a_list else files[0]}, vars(ref.options)
        return part | {key: value for key, value in own.items() if value is not None}

    def _portable(self, row: Line, example: Example) -> Line:
        """Returns a copy of a row that JSON can hold, and whose media can be found from the output's folder.

        Relative paths become absolute, bytes are written to files, and NaN becomes None.
        """
        kinds = dict.fromkeys(example.sample.images, "image")
        for video in example.sample.videos:
            kinds |= dict.fromkeys(video.files, "image" if isinstance(video.location, tuple) else "video")

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: moved(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [moved(item) for item in value]
            if isinstance(value, bytes) or (isinstance(value, str) and value in kinds):
                return self._file(value, example.finder, kinds.get(value, "file"))
            if isinstance(value, str):
                for name in (name for name in kinds if isinstance(name, str)):
                    # A path may also stand inside Qwen-VL's <img> tags, or in a list that a CSV cell holds as text.
                    for left, right in (("<img>", "</img>"), '""', "''"):
                        if f"{left}{name}{right}" in value and (left == "<img>" or value.lstrip().startswith("[")):
                            value = value.replace(f"{left}{name}{right}", f"{left}{moved(name)}{right}")
            return None if isinstance(value, float) and math.isnan(value) else value

        return moved(row)

    def _file(self, location: str | bytes, finder: MediaFinder, kind: str) -> str:
        """Returns the absolute path or URL of a media file. Bytes are first written to the media folder, named by their
        hash.
        """
        source = finder.find(location, kind)
        if not isinstance(source, bytes):
            return source if isinstance(source, str) else str(source.absolute())
        path = self._media / f"{hashlib.sha256(source).hexdigest()[:32]}{_suffix(source, kind)}"
        if not path.exists():
            self._media.mkdir(exist_ok=True)
            write_atomically(path, source, flush=False)
        return str(path.absolute())


def _suffix(content: bytes, kind: str) -> str:
    if kind != "image":
        return ".mp4" if kind == "video" else ".bin"
    with PIL.Image.open(io.BytesIO(content)) as picture:
        return f".{str(picture.format).lower()}"
