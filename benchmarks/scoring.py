"""Measures the microseconds that built-in rewards take to score a typical answer, through one reward process.

Usage: python -m benchmarks.scoring
"""

import random
import statistics
import time

from nemo_ext.config.loading import load_recipe
from nemo_ext.envs.rewards.arguments import Problem, Response
from nemo_ext.envs.rewards.pool import Rewards

_REASONING = "<think>" + "The angles of the triangle add up to 180, so x = 180 - 2y. " * 40 + "</think>\n"
_GROUPS, _GROUP_SIZE = 100, 8
_FORMS = {
    "exact_match": ("exact_match", "word{}"),
    "math, numbers": ("math", "{}"),
    "math, expressions": ("math", "{}\\sqrt{{3}}"),
    "multiple_choice": ("multiple_choice", None),
    "relaxed_match": ("relaxed_match", "{}.5"),
    "first_number": ("first_number", "There are {} circles."),
    "box_iou": ("box_iou", "[{}, 100, 950, 600]"),
}


def seconds_for_each(rewards, form, chance):
    """Scores a batch of generated answers, about half of them right, and returns the mean seconds per answer.

    `form` is a format string that turns a number into an answer, or None for multiple choice. Each call draws new
    numbers, so that math-verify's cache does not affect the time.
    """

    def draw():
        return form.format(chance.randrange(900)) if form else chance.choice("ABCD")

    groups = []
    for truth in (draw() for _ in range(_GROUPS)):
        texts = [f"{_REASONING}<answer>{chance.choice([truth, draw()])}</answer>" for _ in range(_GROUP_SIZE)]
        groups.append((Problem("row", "data", truth, {}, [], 1024), [Response(text, 900, False) for text in texts]))
    start = time.perf_counter()
    for scores in [rewards.submit(*group) for group in groups]:
        assert not scores.result().failures
    return (time.perf_counter() - start) / (_GROUPS * _GROUP_SIZE)


def main():
    """Prints the median microseconds per answer for each reward and kind of answer."""
    chance = random.Random(0)
    for title, (name, form) in _FORMS.items():
        recipe = load_recipe("tiny-grpo", [f"rewards=[{name}]", "rollout.reward_workers=1"])
        with Rewards(recipe.rewards, recipe.rollout) as rewards:
            _, *rounds = (seconds_for_each(rewards, form, chance) for _ in range(6))
        print(f"{title:20}{1e6 * statistics.median(rounds):10.0f}")


if __name__ == "__main__":
    main()
