"""The ways in which rewards are chosen and called, through the code of `nemo-ext reward`."""

import json

import pytest

from nemo_ext.commands.score_answers import score_answers
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from tests.support.batches import write_rows

THEIRS = """
import time

def verl(predict_str, ground_truth, use_boxed=True):
    return {"score": 0.9 if predict_str == ground_truth else -1, "acc": predict_str == ground_truth, "pred": "text"}

def verl_open(solution_str, ground_truth, **kwargs):
    return kwargs["extra_info"].pop("points") + len(kwargs["data_source"])

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(text == truth) for text, truth in zip(solution_strs, ground_truths)]

def trl(completions, solution, points, **kwargs):
    return [float(text == truth) + more for text, truth, more in zip(completions, solution, points)]

async def trl_chat(prompts, completions, **kwargs):
    assert prompts[0][0]["role"] == "user"
    return [None if turns[0]["content"] == "no" else len(completions) for turns in completions]

def easy_r1(reward_inputs, format_weight=0.1):
    return [{"overall": each["response_length"], "accuracy": 1.0} for each in reward_inputs]

def easy_r1_one(reward_input):
    return {"overall": float(reward_input["response"] == reward_input["ground_truth"])}

def ranking(responses, conversations, prompt_messages, prompt_images, answer):
    assert prompt_images == [] and prompt_messages[-1]["content"].startswith("Say it.")
    assert [each[len(prompt_messages)]["content"] for each in conversations] == responses
    return [text == answer for text in responses]

def short(completions):
    return [1]

def hangs(response):
    open(__file__ + ".calls", "a").write("x")
    time.sleep(600 * (response != "fine"))
    return 1

class Environment:
    def step(self, logs, metadata):
        import types
        return types.SimpleNamespace(rewards=[logs[0][-1]["content"] == metadata[0]["ground_truth"]], terminateds=[1])
"""


@pytest.fixture
def score(tmp_path):
    (tmp_path / "theirs.py").write_text(THEIRS)

    def score(rewards, rows, *overrides):
        listed = json.dumps(rewards).replace("theirs:", f"{tmp_path}/theirs.py:")
        recipe = load_recipe("tiny-grpo", [f"rewards={listed}", "rollout.reward_workers=1", *overrides])
        score_answers(recipe, write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl")
        return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]

    return score


def test_functions_written_for_other_trainers_are_called_as_they_are(score):
    names = ["verl", "verl_batch", "trl", "easy_r1", "easy_r1_one"]
    right, wrong = score(
        [f"theirs:{name}" for name in names],
        [{"response": text, "answer": "yes", "points": 10, "tokens": 7} for text in ("yes", "no")],
    )
    assert right["scores"] == dict(zip(names, [0.9, 1, 11, 7, 1], strict=True))
    assert wrong["scores"] == dict(zip(names, [-1, 0, 10, 7, 0], strict=True))
    assert wrong["details"] == {"verl/acc": 0, "easy_r1/accuracy": 1}


def test_trl_gets_messages_for_a_conversation_and_may_pass_an_answer_over(score):
    rows = [{"prompt": [{"role": "user", "content": "?"}], "response": text, "answer": "yes"} for text in ("yes", "no")]
    assert [line["scores"] for line in score(["exact_match", "theirs:trl_chat"], rows)] == [
        {"exact_match": 1, "trl_chat": 2},
        {"exact_match": 0},
    ]
    assert "1 scores for 2 answers" in score(["theirs:short"], rows)[0]["failures"][0]
    assert "column points" in score(["theirs:trl"], rows)[0]["failures"][0]


def test_rewards_differ_by_source_and_any_accepted_answer_is_right(score):
    rewards = [
        {"function": "math", "sources": ["geo"]},
        {"function": "multiple_choice", "sources": ["quiz"], "weight": 2},
    ]
    rows = [
        {"data_source": "geo", "response": "0.5", "answer": ["a half", "\\frac{1}{2}"]},
        {"data_source": "geo", "response": "3", "answer": [3, 8]},
        {"data_source": "quiz", "response": "B", "answer": "down", "choices": ["up", "down"]},
    ]
    lines = score(rewards, rows)
    assert [line["reward"] for line in lines] == [1, 0, 2] and lines[2]["scores"] == {"multiple_choice": 1}
    with pytest.raises(UserError, match="no task reward applies to the source goe"):
        score(rewards, [*rows, {"data_source": "goe", "response": "1", "answer": "1"}])


def test_a_nemo_rl_environment_gets_its_solution_without_tags(score):
    rows = [{"response": text, "solution": "<answer> 1 </answer>"} for text in "12"]
    assert [line["reward"] for line in score(["theirs:Environment"], rows)] == [1, 0]


def test_a_reward_that_always_hangs_is_soon_left_alone_but_one_prompt_does_not_condemn_it(score, tmp_path, monkeypatch):
    def group(number, response, size):
        return [{"response": response, "id": number}] * size

    monkeypatch.setattr("nemo_ext.envs.circuit_breaker._SECONDS", 0)
    monkeypatch.setattr("nemo_ext.envs.circuit_breaker._CALLS", 4)
    rows = [*group(0, "stuck", 8), *group(1, "fine", 2)] + [row for n in range(2, 50) for row in group(n, "stuck", 2)]
    lines = score(["theirs:hangs"], rows, "rollout.reward_timeout=0.3")
    assert [line["reward"] for line in lines] == [None] * 8 + [1, 1] + [None] * 96
    assert len((tmp_path / "theirs.py.calls").read_text()) == 1 + 2 + 4 and "reward_timeout" in lines[-1]["failures"][0]


def test_a_reward_may_take_a_whole_group_with_its_prompt(score):
    rows = [{"problem": "Say it.", "response": text, "answer": "yes"} for text in ("yes", "no")]
    assert [line["reward"] for line in score(["theirs:ranking"], rows)] == [1, 0]


def test_the_input_is_never_the_output(tmp_path):
    path = write_rows(tmp_path / "in.jsonl", [{"response": "a", "answer": "a"}])
    with pytest.raises(UserError, match="other than the input"):
        score_answers(load_recipe("tiny-grpo"), path, path)


def test_verls_kwargs_hold_its_other_arguments_afresh_for_each_answer(score):
    row = {"response": "a", "answer": "a", "data_source": "maps", "extra_info": {"points": 3}}
    assert [line["reward"] for line in score(["theirs:verl_open"], [row, row])] == [7, 7]
