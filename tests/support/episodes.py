"""Plays episodes without Ray: from a script, or on one engine."""

from concurrent.futures import FIRST_COMPLETED, wait

import numpy as np
import torch
from safetensors.torch import save_file

from nemo_ext.jobs.setup import open_data
from nemo_ext.rollout.engine import Sampling
from nemo_ext.rollout.playing import Player
from nemo_ext.tools import builtin
from nemo_ext.trajectory import Completion
from tests.support.batches import write_rows
from tests.support.models import weights_in


class OnEngine:
    def __init__(self, engine):
        self._engine = engine

    def generate(self, requests, later):
        new, unfinished = list(requests), {}
        while new or unfinished or later:
            if new or unfinished:
                unfinished |= {request.id: request for request in new}
                for id, completions in self._engine.advance(new).items():
                    yield unfinished.pop(id), completions
            done = wait(later, 0 if unfinished else None, FIRST_COMPLETED).done
            later -= done
            new = [request for future in done if (request := future.result())]


class Scripted:
    """Each group's episodes say the turns of their scripts, as text or as ids."""

    def __init__(self, chat, scripts):
        self._chat, self._scripts, self.requests = chat, scripts, []

    def advance(self, requests):
        self.requests += requests
        return {request.id: [self._turn(request)] * request.answers for request in requests}

    def _turn(self, request):
        turn = self._scripts[request.group][len(request.prompt.runs()) // 2]
        ids = [*(self._chat.tokenizer.encode(turn) if isinstance(turn, str) else turn), self._chat.end_of_turn_id]
        kept = np.array(ids[: request.sampling.max_new_tokens])
        return Completion(kept, np.zeros(len(kept), np.float32), len(kept) < len(ids), 0)


def play(recipe, model, engine, pictures, folder, answers=1, banned=None, text="Look.", finished=None):
    """A group of episodes for each picture."""
    for index, picture in enumerate(pictures):
        picture.save(folder / f"{index}.png")
    rows = [{"problem": f"<image>{text}", "images": [f"{i}.png"], "answer": "7"} for i in range(len(pictures))]
    examples = open_data(str(write_rows(folder / "rows.jsonl", rows)), recipe, model).first_examples()
    sampling = Sampling(recipe.rollout.max_new_tokens, model.stop_ids, banned or model.banned_ids, 0.6)
    groups = {} if finished is None else finished
    Player(recipe).play(
        OnEngine(engine), model.chat, examples, [answers] * len(rows), "1", sampling, groups.__setitem__
    )
    return [groups[index] for index in range(len(rows))]


class AlwaysLooking:
    """Runs a tool whatever is said, since a random model writes no calls. Each gives a picture of another size."""

    def reset(self, row, images):
        self._picture = images[0]

    def step(self, text):
        edge = 400 + 100 * (len(text) % 5)
        self._picture = builtin.rotate(builtin.zoom(self._picture, 1000, [0, 0, edge, 1000]), 90)
        return ["Closer:", self._picture], 0, False


def make_it_say(model, follows):
    """Changes a model so that after each of these ids it says one of the ids listed, with equal chance."""
    weights = weights_in(model.folder)
    embedding, head = weights[f"{model.family.decoder_prefix}embed_tokens.weight"], weights["lm_head.weight"]
    for axis, (previous, choices) in enumerate(follows.items()):
        embedding[previous] = 10 * torch.eye(embedding.shape[1])[axis]
        head[choices, axis] = 2
    save_file(weights, model.folder / "model.safetensors")
