"""Select the scheduler for the keywords `workers`, `memory` and `client`."""

from typing import Any

from fastseg.parallel.schedulers import Scheduler, ThreadScheduler


def select_scheduler(workers: int | None, memory: int | str | None, client: Any) -> Scheduler:
    scheduler = ThreadScheduler(workers, memory)  # validates them, even with a client
    if client is None:
        return scheduler
    from fastseg.parallel.distributed import DistributedScheduler

    return DistributedScheduler(client, memory)
