"""The order of training in asynchronous RL: finished groups go first, unless that would make another miss its deadline.

A group's deadline is the last step that may train on it, by `rollout.max_staleness`. The queue of groups is in the
order of their prompts, so deadlines never decrease along it. Taking the queue in that order meets every deadline,
since a prompt is admitted only if it does. A step may pass over unfinished groups only if that stays true for the
groups that it leaves. So no group is ever dropped, and each is trained on by its deadline.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class QueuedGroup:
    """What the order of training needs to know about a group that no step has taken yet."""

    deadline: int  # the last step that may train on the group
    is_finished: bool = False
    is_useless: bool = False  # whether dynamic sampling drops the group; known only once it has finished


@dataclass(frozen=True)
class Order:
    """Assigns queued groups to training steps. Unfinished groups are assumed to survive dynamic sampling."""

    useful_groups: int  # a step is complete with this many groups that dynamic sampling keeps,
    max_groups: int  # or with this many in all

    def choose(self, queue: Sequence[QueuedGroup], step: int, reorderable: int) -> list[int] | None:
        """Returns the queue indices of the groups that `step` trains on, or None if the step has to wait.

        They are the oldest finished groups. Only the first `reorderable` of the queue may pass an unfinished one.
        """
        chosen: list[int] = []
        useful = 0
        for index, group in enumerate(queue):
            if index >= reorderable and len(chosen) < index:
                return None
            if group.is_finished:
                chosen.append(index)
                useful += not group.is_useless
                if self._is_complete(len(chosen), useful):
                    # The head of the queue is always taken. After a resume with a lower bound, no choice may meet all
                    # deadlines, and none would come closer.
                    is_head = len(chosen) == index + 1
                    return chosen if is_head or self._leaves_time(queue, set(chosen), step) else None
        return None

    def first_incomplete_step(self, queue: Iterable[QueuedGroup], step: int) -> tuple[int, int]:
        """Returns the first step that the queue cannot fill, counting from `step`, and how many groups it lacks."""
        groups = useful = 0
        for group in queue:
            groups, useful = groups + 1, useful + (not group.is_useless)
            if self._is_complete(groups, useful):
                step, groups, useful = step + 1, 0, 0
        return step, min(self.useful_groups - useful, self.max_groups - groups)

    def _leaves_time(self, queue: Sequence[QueuedGroup], chosen: set[int], step: int) -> bool:
        """Whether the steps after `step` meet all deadlines by taking the groups that are not `chosen` in order."""
        left = [group for index, group in enumerate(queue) if index not in chosen]
        return all(own <= group.deadline for group, own in zip(left, self._steps(left, step + 1), strict=True))

    def _steps(self, queue: Iterable[QueuedGroup], step: int) -> Iterator[int]:
        """Yields the step that trains on each group, if the steps from `step` on take them in order."""
        groups = useful = 0
        for group in queue:
            yield step
            groups, useful = groups + 1, useful + (not group.is_useless)
            if self._is_complete(groups, useful):
                step, groups, useful = step + 1, 0, 0

    def _is_complete(self, groups: int, useful: int) -> bool:
        return useful == self.useful_groups or groups == self.max_groups
