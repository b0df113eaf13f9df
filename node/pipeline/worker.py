"""Runs the pipeline in a child process. Models stay loaded, and a decoder that crashes or hangs fails one job only."""

import errno
import gc
import importlib
import multiprocessing
import os
import signal
import threading
from ctypes import c_int
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, Self

from node.core.errors import DeviceFailureError, UsageError
from node.core.logs import describe_exception, silence_libraries
from node.core.runtime import pause_garbage_collection, tune_worker_runtime

if TYPE_CHECKING:
    from node.pipeline.tasks import PipelineConfig, Task
    from node.results.outcome import Outcome

STARTUP_TIMEOUT_SECONDS = 300
NICENESS = 5  # the SCP must stay responsive while a job runs
# `Pipeline.run_task` imports these lazily.
TASK_MODULES = tuple(f"node.pipeline.{name}" for name in ("measure", "correction", "amendment", "revert"))


class WorkerError(Exception):
    """The task crashed, timed out or raised. The message says which, and contains no header values."""


class DiskFullError(WorkerError):
    """The task failed because the disk or the quota is full, not because of its input."""


class Worker:
    """A child process that runs one task at a time, and is restarted after a crash or a timeout."""

    _device_type: str | None  # set when the process is ready

    def __init__(self, config: PipelineConfig, timeout_seconds: float, concurrency: c_int, warm_up: bool) -> None:
        """Start the process with `config`. `timeout_seconds` applies per task; `warm_up` loads the models at once.

        `concurrency` is in shared memory, and holds the number of workers that currently share the cores.
        """
        self._concurrency = concurrency
        self._config, self._timeout_seconds, self._warm_up = config, timeout_seconds, warm_up
        self._start_process()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait_until_ready(self) -> str:
        """Block until the process is ready, and return its device type, which is known only with `warm_up`.

        Raise `UsageError` for an invalid profile, model or device.
        """
        if self._device_type is None:
            self._device_type = str(self._receive_response(STARTUP_TIMEOUT_SECONDS))
        return self._device_type

    def run_task(self, task: Task) -> list[Outcome]:
        """Run `task` in the process, restarting it first if it has exited. Raise `WorkerError` if the task fails."""
        if not self._process.is_alive() and self._device_type is not None:
            self.close()
        if self._connection.closed:
            self._start_process()
        self.wait_until_ready()
        try:
            self._connection.send(task)
        except OSError:
            self.close()
            raise WorkerError("the worker process had died") from None
        return self._receive_response(self._timeout_seconds)

    def interrupt(self) -> None:
        """Kill the process, so that the running task raises `WorkerError`. Safe to call from another thread."""
        self._process.kill()

    def close(self) -> None:
        """Kill the process, wait for it to exit, and close the connection."""
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _start_process(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._device_type = None
        self._process: BaseProcess = context.Process(
            target=_run_worker, args=(child_connection, self._concurrency, self._warm_up), daemon=True
        )
        self._process.start()
        child_connection.close()
        self._connection.send(self._config)

    def _receive_response(self, timeout_seconds: float) -> Any:
        try:
            if not self._connection.poll(timeout_seconds):
                self.close()
                raise WorkerError(f"it took more than {timeout_seconds:g} s")
            response = self._connection.recv()
        except EOFError, OSError:
            self.close()
            raise WorkerError(f"the worker process died with exit code {self._process.exitcode}") from None
        if isinstance(response, Exception):
            raise response
        return response


def _run_worker(connection: Connection, concurrency: c_int, warm_up: bool) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # only the parent terminates this process
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_when_parent_exits, daemon=True).start()
    os.dup2(2, 1)  # decoders write to stdout, where the parent prints JSON lines
    os.nice(NICENESS)
    tune_worker_runtime()
    silence_libraries()
    with pause_garbage_collection():
        from node.pipeline.runner import Pipeline

        for module_name in TASK_MODULES:
            importlib.import_module(module_name)

    try:
        pipeline = Pipeline(connection.recv())
        pipeline.get_concurrency = lambda: concurrency.value
        if warm_up:
            pipeline.warm_up()
    except UsageError as error:
        connection.send(error)
        return
    connection.send(pipeline.model_cache.device.type if warm_up else "not selected yet")
    while True:
        try:
            task = connection.recv()
        except EOFError:
            return
        try:
            connection.send(pipeline.run_task(task))
        except UsageError as error:
            connection.send(error)
        except DeviceFailureError:  # only a new process gets a sound CUDA context
            os._exit(1)
        except Exception as error:
            is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            connection.send((DiskFullError if is_disk_full else WorkerError)(describe_exception(error)))
        gc.collect()


def _exit_when_parent_exits() -> None:
    """Prevent an orphaned worker from writing results while the next node process starts."""
    parent = multiprocessing.parent_process()
    assert parent
    wait([parent.sentinel])
    os._exit(1)
