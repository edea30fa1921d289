"""The message that explains a hang."""

import pytest

from nemo_ext.runtime.hangs import describe_hang


@pytest.mark.parametrize(
    ("waiting", "expected"),
    [
        (2, "rank 2 is in spin (mine.py:7); rank 0 (like 1 more) waits for the others"),
        (1, "rank 1 (like 1 more) is in spin (mine.py:7); rank 0 waits for the others"),
    ],
)
def test_the_rank_that_is_not_waiting_comes_first_in_the_diagnosis(waiting, expected, tmp_path):
    logs = {}
    for rank in range(3):
        file, function = ("torch/distributed/c10d.py", "all_reduce") if rank < waiting else ("mine.py", "spin")
        earlier = 'Thread 0x1\n  File "runtime/host.py", line 1 in long_ago\n'
        dump = f'Thread 0x1\n  File "{file}", line 7 in {function}\n  File "runtime/host.py", line 9 in call\n'
        (tmp_path / str(rank)).write_text(earlier + dump)
        logs[f"rank {rank}"] = (tmp_path / str(rank), len(earlier))
    assert expected in describe_hang(logs)
