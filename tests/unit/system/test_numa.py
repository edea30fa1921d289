"""Binding a trainer rank to the cores of its GPU's NUMA node."""

import os
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from nemo_ext.system.numa import bind_to, local_cores
from nemo_ext.trainer import starting

SOCKETS = ["0-55,112-167"] * 4 + ["56-111,168-223"] * 4  # as on a DGX H100
FIRST, EVERY = {*range(56), *range(112, 168)}, set(range(224))


def write_devices(folder, lists):
    addresses = [f"0000:{0x1B + index:02x}:00.0" for index in range(len(lists))]
    for address, cores in zip(addresses, lists, strict=True):
        (folder / address).mkdir()
        (folder / address / "local_cpulist").write_text(f"{cores}\n")
    return addresses


@pytest.mark.parametrize("reserved", [set(), {0, 1, 112, 113}])
def test_each_gpu_gets_the_jobs_cores_on_its_own_socket(reserved, tmp_path):
    near = local_cores(write_devices(tmp_path, SOCKETS), EVERY - reserved, tmp_path)
    assert near == [FIRST - reserved] * 4 + [EVERY - FIRST] * 4


@pytest.mark.parametrize(
    ("lists", "allowed"),
    [(SOCKETS, FIRST), (SOCKETS[:4], EVERY), ([""] * 8, EVERY)],
    ids=["cores on one socket", "GPUs on one socket", "no cores listed"],
)
def test_no_rank_is_bound_where_that_would_waste_cores(lists, allowed, tmp_path):
    assert local_cores(write_devices(tmp_path, lists), allowed, tmp_path) is None


def test_no_rank_is_bound_where_the_system_hides_its_devices(tmp_path):
    assert local_cores(["0000:1b:00.0"], EVERY, tmp_path) is None


def test_a_rank_binds_its_running_threads_too_and_starts_no_more_than_it_has_cores(tmp_path, monkeypatch, capsys):
    allowed, threads, done = os.sched_getaffinity(0), torch.get_num_threads(), threading.Event()
    if len(allowed) < 2:
        pytest.skip("needs two cores")
    write_devices(tmp_path, sorted(allowed))  # one GPU for each core
    monkeypatch.setattr(starting, "local_cores", partial(local_cores, devices=tmp_path))
    gpus = [SimpleNamespace(pci_domain_id=0, pci_bus_id=0x1B + each, pci_device_id=0) for each in range(len(allowed))]
    monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    (earlier := threading.Thread(target=done.wait)).start()
    try:
        torch.set_num_threads(2)
        starting._bind_near_gpu(1)
        assert os.sched_getaffinity(0) == os.sched_getaffinity(earlier.native_id) == {sorted(allowed)[1]}
        assert torch.get_num_threads() == 1 and "Bound to" in capsys.readouterr().out
    finally:
        done.set()
        bind_to(allowed)
        torch.set_num_threads(threads)
