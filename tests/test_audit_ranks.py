import socket
from pathlib import Path

import pytest
import torch
from audits import MODULE, baylime, explain, launch, numbered, results

from baylime_torch.audit.folder import Folder
from baylime_torch.audit.identity import claim
from baylime_torch.audit.ranks import Rank, find_rank

TORCHRUN = ("-m", "torch.distributed.run", "--master-addr", "127.0.0.1")
COMMAND = (*MODULE, "photos", "--no-figures", "--device", "cpu")


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """The results of one process."""
    monkeypatch.chdir(tmp_path)
    numbered(7)
    explain("photos", "--out", "alone", "--device", "cpu")
    return results("alone")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return "--master-port", str(server.getsockname()[1])


def test_two_processes_equal_one_and_a_bad_image_ends_neither(alone, port):
    # Process 1 has only files that fail at once, so it is through while process 0 still works.
    for number in range(7):
        Path(f"photos/{number:02}x.png").write_text("broken")
    process = launch(*TORCHRUN, *port, "--nproc-per-node", "2", *COMMAND)
    output = process.communicate()[0]
    assert process.returncode != 0 and "[2/2] 7 of 7 images failed" in output
    assert results("out") == alone


def test_two_nodes_equal_one_process(alone, port):
    nodes = [launch(*TORCHRUN, *port, "--nnodes", "2", "--node-rank", n, *COMMAND) for n in "01"]
    outputs = [node.communicate()[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert "4 for this process" in outputs[0] and "3 for this process" in outputs[1]
    assert results("out") == alone


def test_slurm_tasks_share_a_run_that_one_process_can_finish(alone, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_STEP_NUM_TASKS", "3")
        for task in "02":
            patch.setenv("SLURM_PROCID", task)
            said = explain("photos", "--device", "cpu").stdout
    assert "The audit is incomplete: this is process 3 of 3, and 2 images" in said
    assert "at least 2 images" in baylime("report", "out").stdout and "RANK=0 WORLD_SIZE=1" in said
    monkeypatch.setenv("SLURM_PROCID", "0")
    for name, value in (("SLURM_STEP_NUM_TASKS", "3"), ("RANK", "0"), ("WORLD_SIZE", "1")):
        monkeypatch.setenv(name, value)
    assert "5 already finished" in explain("photos", "--device", "cpu").stdout
    assert results("out") == alone


def test_ranks_come_from_the_innermost_launcher():
    script = {"SLURM_JOB_ID": "9", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
    task = script | {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"}
    assert find_rank(script) == find_rank({}) == Rank(0, 1, 0)
    assert find_rank(task) == Rank(5, 8, 1)
    assert find_rank(task | {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "3"}) == Rank(3, 4, 3)
    with pytest.raises(ValueError, match="number 2 of 2"):
        find_rank({"RANK": "2", "WORLD_SIZE": "2"})


def test_processes_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda number: None)
    assert [Rank(n, 3, n).device(None) for n in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert Rank(1, 3, 1).device("cpu") == "cpu"


def test_of_two_processes_with_other_weights_only_one_gets_the_folder():
    folder = Folder(Path("shared"))
    claim(folder, {"weights": "a"})
    with pytest.raises(FileExistsError, match="other settings or weights"):
        claim(folder, {"weights": "b"})
    claim(folder, {"weights": "a"})
