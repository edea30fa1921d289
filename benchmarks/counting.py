"""Accuracy on the counting task with plain transformers: python -m benchmarks.counting RUN [MODEL]

RUN is a run of smolvlm-256m-grpo-counting, whose held-out pictures are used. MODEL is by default its export.
"""

import json
import sys
from pathlib import Path

import PIL.Image
import torch
import transformers

from nemo_ext.demo.counting import QUESTION
from nemo_ext.envs.rewards.builtin import first_number


def main(run, model=None):
    (rows,) = Path(run).glob("assets/data/counting-validation-*/*.jsonl")
    processor = transformers.AutoProcessor.from_pretrained(Path(run) / "hf")  # at the training resolution
    model = transformers.AutoModelForImageTextToText.from_pretrained(model or Path(run) / "hf", dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    scores = []
    for row in map(json.loads, rows.read_text().splitlines()):
        inputs = processor(text=prompt, images=[PIL.Image.open(rows.parent / row["images"][0])], return_tensors="pt")
        answer = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        scores.append(first_number(processor.decode(answer, skip_special_tokens=True), str(row["answer"])))
    print(f"{sum(scores):.0f} of {len(scores)} right: {sum(scores) / len(scores):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
