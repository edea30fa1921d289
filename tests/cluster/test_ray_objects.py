"""A fault in Ray's object store, and our patch for it."""

from tests.support.command import nemo_ext


def test_ray_still_loses_an_object_that_two_threads_receive_and_it_is_found_again(tmp_path):
    nemo_ext(cwd=tmp_path, python=("-m", "tests.support.borrowing"))
