"""Shares work among the processes of `accelerate launch`. A single process imports none of that."""

import atexit
import os
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def _state() -> Any:
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return None
    import torch
    from accelerate import PartialState

    return PartialState(cpu=not torch.cuda.is_available())


@cache
def _patient_group() -> Any:
    """The default group gives up after 30 minutes, and the main process alone may fit, score or upload for longer."""
    from torch import distributed

    group = distributed.new_group(backend="gloo", timeout=timedelta(days=14))
    atexit.register(_close_patient_group)
    return group


def _close_patient_group() -> None:
    """Its threads end with its last reference. One that frees a tensor while Python shuts down aborts the process."""
    from torch import distributed

    if distributed.is_initialized():
        distributed.destroy_process_group(_patient_group())
    _patient_group.cache_clear()


def rank() -> int:
    return 0 if (state := _state()) is None else state.process_index


def is_main() -> bool:
    return rank() == 0


def my_cores() -> int:
    """This process's share of the machine. A launcher sets each process to one thread, whatever the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def my_share(items: Sequence[T]) -> Sequence[T]:
    """Each item goes to exactly one process. No share is padded."""
    return items if (state := _state()) is None else items[state.process_index :: state.num_processes]


def gather(items: list[T]) -> list[T]:
    """Every process's items, in every process. It waits for them all."""
    if _state() is None:
        return items
    from torch import distributed

    shares: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(shares, items, group=_patient_group())
    return [item for share in shares for item in share]


def wait_for_everyone() -> None:
    gather([None])
