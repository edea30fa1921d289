import pytest
from nemo_ext.rewards.scoring import Rewards

from nemo_ext.config.schema import Reward
from nemo_ext.data.records import to_sample
from nemo_ext.errors import UserError
from nemo_ext.rewards.builtin import answer_format, exact_match


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("<think><answer>1</answer></think><answer> Red </answer>", "red", 1),
        ("so \\boxed{5\\sqrt{3}}.", "<answer>5\\sqrt{3}</answer>", 1),
        ("80", "80", 1),
        ("<answer>1</answer> no, <answer>2</answer>", "1", 0),
        ("<answer>-1.5</answer>", "15", 0),
        ("red or blue", "red", 0),
    ],
)
def test_exact_match(response, answer, score):
    assert exact_match(response, answer) == score


def test_format():
    assert (
        answer_format("Well. <answer>1</answer>\n")
        == answer_format("<think>a</think> <answer>1</answer>", think=True)
        == 1
    )
    assert answer_format("<answer>1</answer> more") == answer_format("<answer>1</answer><answer>2</answer>") == 0
    assert answer_format("<answer>1</answer>", think=True) == 0
    assert answer_format("42", pattern=r"\d+") == 1


def by_row(response, row, bonus=0):
    return 1 / len(response) + row["points"] + bonus


def test_a_users_function_gets_the_arguments_that_it_names():
    rewards = Rewards([Reward(function="exact_match"), Reward(function=f"{__name__}:by_row", options={"bonus": 10})])
    sample = to_sample({"problem": "?", "answer": "ab", "points": 3}, "file, row 4", "test")
    assert dict(zip(rewards.names, rewards("ab", sample), strict=True)) == {"exact_match": 1, "by_row": 13.5}
    with pytest.raises(UserError, match=r"by_row failed on file, row 4: ZeroDivisionError"):
        rewards("", sample)


@pytest.mark.parametrize(
    ("function", "message"),
    [("exact", "unknown reward"), ("no.such:thing", "cannot import"), ("json:dumps", "cannot be called")],
)
def test_an_unusable_reward_is_refused_at_the_start(function, message):
    with pytest.raises(UserError, match=message):
        Rewards([Reward(function=function)])
