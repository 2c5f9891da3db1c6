"""Distribution of refits over worker processes and this one. No result depends on a worker."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from commonwatt.core.parallel import count_cores
from commonwatt.forecasting.workers.job import RefitJob, write_job
from commonwatt.model.daily_fits import fit_cache

log = logging.getLogger("commonwatt")

_MAX_WORKER_COUNT = 7
_MIN_SITES_PER_PROCESS = 32
"""Fewer sites do not make up for the start of a worker."""
_MIN_BYTES_PER_PROCESS = 2 * 10**9
_CGROUP_LIMIT_PATHS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
_WORKER_COMMAND = sys.executable, "-P", "-m", "commonwatt.forecasting.workers"


def count_workers(site_count: int) -> int:
    """Return how many workers should help to refit `site_count` sites."""
    process_count = min(count_cores(), site_count // _MIN_SITES_PER_PROCESS, _MAX_WORKER_COUNT + 1)
    process_count = min([process_count, *(limit // _MIN_BYTES_PER_PROCESS for limit in _find_memory_limits_bytes())])
    return process_count - 1 if process_count > 1 and fit_cache.is_writable() else 0


def _find_memory_limits_bytes() -> list[int]:
    """Return those that the system states: the machine's memory, and that of a container."""
    limits_bytes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")] if hasattr(os, "sysconf") else []
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # Without a limit, the file holds "max".
            limits_bytes.append(int(path.read_text()))
    return limits_bytes


class WorkerPool:
    """Thread-safe."""

    def __init__(self, workers: list["subprocess.Popen[bytes]"]) -> None:
        self._idle_workers: SimpleQueue[subprocess.Popen[bytes] | None] = SimpleQueue()
        """None stands for this process."""
        for worker in (None, *workers):
            self._idle_workers.put(worker)

    def refit(self, create_job: Callable[[], RefitJob], finish: Callable[[], None]) -> None:
        """Wait for an idle process, and if it is a worker, let it cache the fits. `finish` computes any others."""
        if (worker := self._idle_workers.get()) is None:
            try:
                return finish()
            finally:
                self._idle_workers.put(None)
        if _run_job(worker, create_job()):
            self._idle_workers.put(worker)
        else:
            log.warning(f"A worker process has exited with status {worker.wait()}, so the forecast takes longer.")
        return finish()


@contextmanager
def open_worker_pool(worker_count: int) -> Iterator[WorkerPool]:
    """Start the workers, and kill them on exit. They also exit if this process is killed."""
    search_path = os.pathsep.join(filter(None, sys.path))
    environment = os.environ | {"PYTHONPATH": search_path, "PJRT_NPROC": "1", "JAX_PLATFORMS": "cpu"}
    with ExitStack() as stack:
        workers = []
        for _ in range(worker_count):
            workers.append(_start_worker(environment))
            stack.callback(_stop_worker, workers[-1])
        yield WorkerPool(workers)


def _start_worker(environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    """Its own session shields the worker from Ctrl-C. This process repeats any warning or error that it has."""
    return subprocess.Popen(
        _WORKER_COMMAND,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,
    )


def _run_job(worker: "subprocess.Popen[bytes]", job: RefitJob) -> bool:
    """Return False if `worker` has exited."""
    assert worker.stdin and worker.stdout
    with suppress(OSError):
        write_job(job, worker.stdin)
    return bool(worker.stdout.read(1))


def _stop_worker(worker: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), worker:
        worker.kill()
