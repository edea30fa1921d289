"""SFT on several turns of a model that thinks, against transformers on each turn alone."""

import numpy as np
import torch
import transformers

from nemo_ext.run.setup import open_data
from tests.support.batches import noise, write_rows
from tests.support.models import recipe_for
from tests.support.ranks import gradients, on_ranks
from tests.support.reference import Reference, relative_errors
from tests.support.thinking import asks, replies, thinking_copy


def measured(trainer, worker, groups):
    (items,) = trainer.algorithm.annotate(groups)
    (packs,) = trainer.micro_batches(items)
    assert sum(len(batch.pack.token_ids) for batch in packs) < sum(len(item.trajectory) for item in items)
    logprobs = trainer.logprobs([item.trajectory for item in items], trainer.distribution, [0] * len(items))
    return np.concatenate(logprobs), gradients(trainer, worker, items)


def test_each_turn_has_the_logprobs_and_the_gradient_of_that_turn_rendered_alone(model, tmp_path):
    thinker = thinking_copy(model, tmp_path / "model")
    pictures = {"whole.png": noise(96, 64, 1), "part.png": noise(64, 64, 2)}
    for name, picture in pictures.items():
        picture.save(tmp_path / name)
    turns = [
        *(asks("Which sign is it?", "whole.png"), replies("Too far away.", "Come closer.")),
        *(asks("Like this?", "part.png"), replies("A lens would help.", "Use the lens.")),
        *(asks("STOP", role="tool"), replies("It is legible.", "A stop sign.")),
        *(asks("Thanks."), replies("Be polite.", "You are welcome.")),
    ]
    reference, processor = Reference(thinker.folder), transformers.AutoProcessor.from_pretrained(thinker.folder)
    expected = []
    for place in range(1, len(turns), 2):
        before, alone = (
            processor(
                text=processor.apply_chat_template(turns[:end], tokenize=False, add_generation_prompt=opens),
                images=list(pictures.values())[: 1 if place == 1 else 2],
                return_tensors="pt",
            )
            for end, opens in ((place, True), (place + 1, False))
        )
        start, ids = before["input_ids"].shape[1], alone["input_ids"][0, :-1]  # a line break follows the turn's end
        logits = reference.model(**alone).logits[0, start - 1 : len(ids) - 1]
        expected.append(logits.log_softmax(1).gather(1, ids[start:, None])[:, 0])
    logprobs = torch.cat(expected)
    (-logprobs.mean()).backward()

    recipe = recipe_for(thinker.folder, base="tiny-sft")
    example = open_data(str(write_rows(tmp_path / "rows.jsonl", [{"messages": turns}])), recipe, thinker).usable(0)
    ours, our_gradients = on_ranks(recipe, measured, [example.as_group()])
    gap, errors = np.abs(ours - logprobs.detach().numpy()).max(), relative_errors(our_gradients, reference.gradients())
    print(f"log-probs {gap:.1e}, gradients {max(errors.values()):.1e}")
    assert len(example.branches) == 3 and gap < 1e-5 and max(errors.values()) < 1e-4
