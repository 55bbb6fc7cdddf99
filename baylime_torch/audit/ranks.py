"""Sharing a run among the processes that torchrun or Slurm started."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Rank:
    """This process is number `index` of `size`, and number `local` on its machine."""

    index: int = 0
    size: int = 1
    local: int = 0

    def device(self, asked: str | None) -> str | None:
        """Return this process's own GPU, unless a certain device was asked for."""
        import torch

        if self.size == 1 or asked not in (None, "cuda") or not torch.cuda.is_available():
            return asked
        number = self.local % torch.cuda.device_count()
        torch.cuda.set_device(number)
        return f"cuda:{number}"


def find_rank(env: Mapping[str, str] = os.environ) -> Rank:
    """Return the rank that the environment gives. torchrun's counts first, as srun may start it."""
    if "RANK" in env and "WORLD_SIZE" in env:
        values = env["RANK"], env["WORLD_SIZE"], env.get("LOCAL_RANK", "0")
    elif "SLURM_PROCID" in env:
        # A job's script is also task 0 of SLURM_NTASKS, though it runs alone. Only srun sets steps.
        tasks = "1" if "SLURM_JOB_ID" in env else env.get("SLURM_NTASKS", "1")
        size = env.get("SLURM_STEP_NUM_TASKS", tasks)
        values = env["SLURM_PROCID"], size, env.get("SLURM_LOCALID", "0")
    else:
        return Rank()
    if not all(value.isdecimal() for value in values) or int(values[0]) >= int(values[1]):
        raise ValueError(
            f"The environment makes this process number {values[0]} of {values[1]}. Start it with "
            "torchrun or srun, or set RANK from 0 to WORLD_SIZE - 1."
        )
    return Rank(*map(int, values))


def under_torchrun() -> bool:
    """Whether torchrun started this process, and so all the others too."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def count_together(rank: Rank, count: int) -> int:
    """Under torchrun, wait for all processes and return the sum of their counts.

    torchrun ends every process as soon as one exits with an error, so none may report a bad
    image by its exit status while others still work.
    """
    if rank.size == 1 or not under_torchrun():
        return count
    from torch import distributed

    store = next(distributed.rendezvous("env://", timeout=timedelta(days=20)))[0]
    store = distributed.PrefixStore(f"baylime/{os.getenv('TORCHELASTIC_RESTART_COUNT')}", store)

    def meet(name: str) -> None:
        store.set(f"{name}/{rank.index}", "")
        store.wait([f"{name}/{index}" for index in range(rank.size)])

    store.add("count", count)
    meet("added")
    total = store.add("count", 0)
    meet("read")
    return total
