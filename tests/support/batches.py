"""Helpers that build images, prompts, trajectories and engine requests for tests, and collect an engine's answers."""

import json
from concurrent.futures import Future
from functools import reduce

import numpy as np
import PIL.Image

from nemo_ext.config.data import Data
from nemo_ext.core.trajectory import Completion, Image, ImageSpan, Trajectory, TrajectoryGroup
from nemo_ext.data.records import to_sample
from nemo_ext.inference.engine import Request
from nemo_ext.inference.group_inference import GroupInference, PendingTurn
from nemo_ext.inference.interface import Sampling, Seed, Turn


def noise(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prompt(model, text, *pictures):
    """Returns the tokenised prompt for a text and its images. A text-only model gets words in place of each image."""
    if not model.family.vision_shape.layers:
        for picture in pictures:
            text = text.replace("<image>", f"A picture like {np.asarray(picture)[0, :2].tolist()}.", 1)
        pictures = ()
    sample = to_sample({"problem": text, "images": ["x"] * len(pictures)}, "row", "test")
    return model.chat.prompt(sample, [model.chat.resizer(Data())(picture) for picture in pictures])


def answered(prompt, token_ids):
    return prompt.extended(Completion(np.array(token_ids), np.zeros(len(token_ids), np.float32), False, 0))


def mixed_prompts(model):
    first, second, wide = noise(96, 64, 1), noise(96, 64, 2), noise(224, 96, 3)
    return [
        prompt(model, "<image>What is this?", first),
        prompt(model, "<image>What is this?", second),  # the same ids as the one before
        prompt(model, "No picture, only a few words."),
        prompt(model, "Compare <image> with <image>, please.", wide, first),
        prompt(model, "Positions beyond 256: " + "zq" * 130 + "<image>", noise(64, 128, 4)),
        prompt(model, "Two plus two?"),
        prompt(model, "<image><image>The same twice.", second, second),
    ]


def mixed_groups(model, longer_by=0):
    """Returns trajectory groups with random rewards, for a mix of text-only, one-image and multi-image prompts.

    To exercise prefix sharing, a group's answers include duplicates, one that is a prefix of another, and two that
    differ only near the end. `longer_by` appends that many random tokens to each answer.
    """
    random = np.random.default_rng(0)
    groups = []
    for index, each in enumerate(mixed_prompts(model)):
        stem = random.integers(30, 200, 9).tolist()
        answers = [stem, stem[:4], [*stem[:6], 25, 26], random.integers(30, 200, 1 + index).tolist(), stem]
        answers = [answer + random.integers(30, 200, longer_by).tolist() for answer in answers]
        rewards = random.random(len(answers)).tolist()
        groups.append(TrajectoryGroup(str(index), [answered(each, answer) for answer in answers], rewards))
    return groups


def plain(context, targets, images=()):
    """Returns a trajectory made of the token ids `context` and then `targets`, which needs no model or tokenizer.

    Each of `images` is a tuple of its start position, its key and its number of tokens.
    """
    spans = tuple(ImageSpan(start, Image(key, np.zeros((1, 1, 3), np.uint8), (1, size))) for start, key, size in images)
    return Trajectory(np.array([*context, *targets]), np.arange(len(context) + len(targets)) >= len(context), spans)


def requests_for(model, prompts, answers=3, max_new_tokens=40):
    # Many stop ids, so that answers end at different steps.
    sampling = Sampling(max_new_tokens, tuple(range(100, 112)), model.banned_ids, temperature=0.6)
    return [
        Request(number * answers + index, prompt, sampling, Seed(Seed.of(number).value, index))
        for number, prompt in enumerate(prompts)
        for index in range(answers)
    ]


class Sampled:
    """Collects an inference engine's partial outputs into whole answers, as the driver does."""

    def __init__(self, requests):
        group = GroupInference(None, {}, False)
        self._pending = {request.id: PendingTurn(request, Turn(), group, Future()) for request in requests}

    def add(self, progress):
        for output in progress.outputs:
            pending = self._pending[output.request]
            pending.group.record(pending, output)

    def finish(self, engine):
        """Runs the engine until every request has finished, and returns each prompt with its answer as a trajectory."""
        while not all(pending.turn.is_finished for pending in self._pending.values()):
            self.add(engine.advance([]))
        return [reduce(Trajectory.extended, each.turn.parts, each.original.prompt) for each in self._pending.values()]


def answers_to(engine, requests):
    sampled = Sampled(requests)
    sampled.add(engine.advance(requests))
    return sampled.finish(engine)
