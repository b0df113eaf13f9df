"""Several worker processes behind one `run_task`. Those after the first start only when tasks overlap."""

import os
import queue
import threading
from contextlib import suppress
from ctypes import c_int
from multiprocessing.sharedctypes import RawValue
from pathlib import Path
from typing import TYPE_CHECKING, Self

from node.core.errors import UsageError
from node.pipeline.worker import Worker, WorkerError

if TYPE_CHECKING:
    from node.pipeline.tasks import PipelineConfig, Task
    from node.results.outcome import Outcome

WORKER_MEMORY_BYTES = 2500 << 20  # the peak for a series of 3,000 slices
MAX_DEFAULT_WORKER_COUNT = 8
CGROUP_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def compute_default_worker_count() -> int:
    """Return one worker for each core that this process may use, as far as the memory allows."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # there is no file outside a container, and it reads "max" without a limit
        memory_bytes = min(memory_bytes, int(CGROUP_MEMORY_LIMIT_PATH.read_text()))
    memory_limit = memory_bytes // WORKER_MEMORY_BYTES - 1  # the rest is for the parent process and the system
    return max(1, min(os.process_cpu_count() or 1, memory_limit, MAX_DEFAULT_WORKER_COUNT))


class WorkerPool:
    """Runs each task in an idle worker. Its methods may be called from several threads."""

    def __init__(self, config: PipelineConfig, timeout_seconds: float, size: int | None, warm_up: bool = False) -> None:
        """Start the first of `size` workers, by default as many as fit. The other arguments are those of `Worker`."""
        self.size = size or compute_default_worker_count()
        self._config, self._timeout_seconds = config, timeout_seconds
        self._concurrency = RawValue(c_int, 1)
        self._workers = [Worker(config, timeout_seconds, self._concurrency, warm_up)]
        self._idle_workers: queue.LifoQueue[Worker] = queue.LifoQueue()
        self._idle_workers.put(self._workers[0])
        self._lock = threading.Lock()
        self._task_count = 0  # running, or waiting for a worker
        self._is_interrupted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.interrupt()
        for worker in self._workers:
            worker.close()

    def wait_until_ready(self) -> str:
        """Block until the first worker is ready, and return its device type."""
        return self._workers[0].wait_until_ready()

    def run_task(self, task: Task) -> list[Outcome]:
        """Run `task`, with its share of the cores. Raise `WorkerError` if it fails."""
        with self._lock:
            self._change_task_count(1)
            if len(self._workers) < min(self._task_count, self.size) and not self._is_interrupted:
                self._workers.append(Worker(self._config, self._timeout_seconds, self._concurrency, warm_up=True))
                # A start takes longer than most tasks, so this task takes whichever worker is free first.
                threading.Thread(target=self._offer_when_ready, args=self._workers[-1:], daemon=True).start()
        worker = self._idle_workers.get()
        try:
            if self._is_interrupted:
                raise WorkerError("the workers were stopped")
            return worker.run_task(task)
        finally:
            with self._lock:
                self._change_task_count(-1)
            self._idle_workers.put(worker)

    def interrupt(self) -> None:
        """Kill every worker, so that each running or later task raises `WorkerError`."""
        with self._lock:
            self._is_interrupted = True
        for worker in self._workers:
            worker.interrupt()

    def _change_task_count(self, difference: int) -> None:
        self._task_count += difference
        self._concurrency.value = max(1, min(self._task_count, self.size))

    def _offer_when_ready(self, worker: Worker) -> None:
        try:
            worker.wait_until_ready()
        except UsageError, WorkerError:
            worker.close()  # its next task starts it again, and reports the error
        self._idle_workers.put(worker)
