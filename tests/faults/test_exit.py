"""A process that has shared work ends with status 0, however late its collectives' threads get to run."""

import os
import subprocess
import sys

import pytest

STARVED = """
import atexit, os
from pathlib import Path
from w2t_hf import processes

def threads():
    return {int(task.name) for task in Path("/proc/self/task").iterdir() if "runloop" in (task / "comm").read_text()}

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
atexit.register(lambda: print(len(ours), len(ours & threads())))
processes.rank()
import torch
torch.distributed.barrier()
others = threads()
processes.wait_for_everyone()
ours = threads() - others
for thread in ours:
    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
processes.wait_for_everyone()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
def test_the_threads_of_the_last_collective_end_before_python_does(free_port):
    port = free_port()
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    children = [subprocess.Popen([sys.executable, "-c", STARVED], env=own, stdout=subprocess.PIPE) for own in ranks]
    for child in children:
        started, left = map(int, child.communicate(timeout=300)[0].split())
        assert started and not left and child.returncode == 0
