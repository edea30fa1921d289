"""The model, the shapes and the timing method that the benchmarks share."""

import json
import statistics
import time
from dataclasses import dataclass

import numpy as np
import PIL.Image
import torch
import transformers

from nemo_ext.config.data import Data
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.trajectory import Completion, TrajectoryGroup
from nemo_ext.data.records import to_sample
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained

GROUP_SIZE = 8
VOCABULARY = 8192
_TEMPLATE_TOKENS = 10


@dataclass(frozen=True)
class Shape:
    image_side: int  # pixels; a token covers 32 x 32
    text_tokens: int
    answer_tokens: int
    prompts: int  # in a step


SHAPES = {
    "image-heavy": Shape(512, 34, 32, 4),
    "document": Shape(1024, 966, 128, 1),
    "long-answer": Shape(256, 54, 256, 4),
}


def write_model(folder, is_hybrid=False):
    """4 layers of width 512 with 16 experts, and a 4-layer vision tower of width 256."""
    write_demo_model(folder, family="qwen3_5_moe" if is_hybrid else "qwen3_vl_moe")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<{index}>" for index in range(VOCABULARY - len(tokenizer))])
    tokenizer.save_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    processor.size = {"shortest_edge": 32 * 32, "longest_edge": 1024 * 1024}
    processor.save_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config.update({"num_hidden_layers": 4, "hidden_size": 512, "vocab_size": VOCABULARY})
    config.text_config.update({"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64})
    config.text_config.update({"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 192})
    config.text_config.rope_parameters["mrope_section"] = [12, 10, 10]
    config.vision_config.update({"depth": 4, "hidden_size": 256, "intermediate_size": 1024, "num_heads": 4})
    config.vision_config.update({"out_hidden_size": 512, "deepstack_visual_indexes": [0, 1, 2]})
    if is_hybrid:
        config.text_config.rope_parameters["mrope_section"] = [3, 3, 2]
        config.text_config.shared_expert_intermediate_size = 192
        config.vision_config.deepstack_visual_indexes = []
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return Pretrained(folder)


def random_problem(shape, random):
    """A picture, and a question of exactly the shape's number of tokens."""
    picture = PIL.Image.fromarray(random.integers(0, 256, (shape.image_side, shape.image_side, 3), np.uint8))
    return picture, "".join(f"<{index}>" for index in random.integers(0, 7000, shape.text_tokens))


def write_problems(folder, shape, count):
    random = np.random.default_rng(0)
    with (folder / "rows.jsonl").open("w") as rows:
        for index in range(count):
            picture, question = random_problem(shape, random)
            picture.save(folder / f"{index}.png", compress_level=1)
            print(json.dumps({"problem": question, "images": [str(folder / f"{index}.png")]}), file=rows)
    return folder / "rows.jsonl"


def rl_overrides(folder, shape, prompts, steps):
    """For the model and the problems in this folder. The reward is a hash, so it varies within every group."""
    return (
        f"model.path={folder / 'model'} data.train={folder / 'rows.jsonl'} data.validation=null run.steps={steps} "
        f"run.dir={folder / 'run'} algorithm.prompts_per_step={prompts} algorithm.group_size={GROUP_SIZE} "
        f"rollout.max_new_tokens={shape.answer_tokens} rewards=[nemo_ext.demo.rewards:arbitrary] "
        "train.lr=1e-6 checkpoint.every=0 rollout.reward_workers=1"
    ).split()


def step_recipe(folder, name):
    """For whole steps of one of the shapes. A random model's answers nearly all run to the limit."""
    shape = SHAPES[name]
    image_tokens = (shape.image_side // 32) ** 2
    more = (
        f"train.micro_batch_tokens={3100 if name == 'document' else 1200} plan.image_tokens={image_tokens} "
        f"plan.prompt_tokens={image_tokens + shape.text_tokens + _TEMPLATE_TOKENS} "
        f"plan.answer_tokens={shape.answer_tokens}"
    )
    return load_recipe("tiny-grpo", [*rl_overrides(folder, shape, shape.prompts, steps=1000), *more.split()])


def random_groups(model, shape, prompts):
    random, groups = np.random.default_rng(0), []
    for index in range(prompts):
        picture, question = random_problem(shape, random)
        sample = to_sample({"problem": question, "images": ["picture"]}, str(index), "benchmark")
        prompt = model.chat.prompt(sample, [model.chat.resizer(Data())(picture)])
        answers = random.integers(400, model.shape.vocab, (GROUP_SIZE, shape.answer_tokens))
        trajectories = [prompt.extended(Completion(ids, np.zeros(len(ids), np.float32), True, 0)) for ids in answers]
        groups.append(TrajectoryGroup(sample.id, trajectories, random.random(GROUP_SIZE).tolist()))
    return groups


def alternate(contenders, rounds):
    """Seconds for each contender, taking turns after one round of warm-up."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: values[1:] for name, values in seconds.items()}


def spread(values):
    return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"
