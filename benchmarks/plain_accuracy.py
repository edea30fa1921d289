"""Measures the held-out accuracy of a trained SmolVLM with plain transformers, as a check on a run's own figure.

Usage: python -m benchmarks.plain_accuracy MODEL ROWS

MODEL is the run's `hf/` folder. ROWS is the JSONL file of its counting or fashion validation split, under
`assets/data/`.
"""

import json
import sys
from pathlib import Path

import PIL.Image
import transformers

from nemo_ext.demo.fashion import names_the_class
from nemo_ext.envs.rewards.builtin import first_number

# For each validation split: the task's reward function, and its recipe's limit on an answer's tokens.
TASKS = {"counting-validation": (first_number, 8), "fashion-validation": (names_the_class, 4)}


def main(folder, rows):
    """Answers each row of the JSONL file `rows` greedily with the model in `folder`, and prints the accuracy."""
    reward, most_tokens = TASKS[rows.stem]
    processor = transformers.AutoProcessor.from_pretrained(folder)  # the export keeps the training resolution
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    scores = []
    for row in map(json.loads, rows.read_text().splitlines()):
        content = [{"type": "image"}, {"type": "text", "text": row["problem"].removeprefix("<image>")}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        picture = PIL.Image.open(rows.parent / row["images"][0]).convert("RGB")
        inputs = processor(text=prompt, images=[picture], return_tensors="pt")
        answer = model.generate(**inputs, max_new_tokens=most_tokens, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        scores.append(reward(processor.decode(answer, skip_special_tokens=True), str(row["answer"])))
    print(f"{sum(scores):.0f} of {len(scores)} right: {sum(scores) / len(scores):.3f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
