"""Runs queued jobs in the worker processes. An error in one job fails that job, and never blocks the queue."""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from node.core.errors import UsageError
from node.core.findings import Refusal
from node.core.logs import describe_exception
from node.core.settings import Settings
from node.pipeline.tasks import Task
from node.pipeline.worker import DiskFullError, WorkerError
from node.pipeline.worker_pool import WorkerPool
from node.results.outcome import Outcome
from node.service.completion import complete_job
from node.service.early_measurement import EarlyMeasurements, EarlyResult
from node.service.task_factory import create_task
from node.storage.database import DAMAGE_MESSAGE, is_damage_error, is_transient_error
from node.storage.jobs import Job
from node.storage.repositories import Repositories
from node.storage.result_files import JobManifest

log = structlog.get_logger()


class Dispatcher:
    """Passes jobs to `workers`, and calls `on_job_completed` after each that did not fail.

    One thread for each worker calls `run_next_job`.
    """

    def __init__(
        self, settings: Settings, repositories: Repositories, workers: WorkerPool, on_job_completed: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._repositories = repositories
        self._jobs = repositories.jobs
        self._data_directory = repositories.data_directory
        self._workers = workers
        self._on_job_completed = on_job_completed
        self._is_stopping = False
        self._lock = threading.Lock()
        self._running_job_ids: set[int] = set()
        self._early_measurements = EarlyMeasurements(settings.quiet_seconds)

    def request_stop(self) -> None:
        """Interrupt the running jobs without counting a failed attempt, and claim no more jobs."""
        self._is_stopping = True
        self._workers.interrupt()

    def run_next_job(self) -> bool:
        """Run the next queued job or, without one, measure a study early. Return whether there was any work."""
        with self._lock:
            self._jobs.requeue_interrupted_jobs(self._running_job_ids)
            if self._is_stopping:
                return False
            queued_job_id = self._jobs.claim_next_job(self._running_job_ids)
            job_id = queued_job_id or self._early_measurements.claim_job(
                self._jobs.get_last_image_times(self._running_job_ids)
            )
            if not job_id:
                return False
            self._running_job_ids.add(job_id)
            early_result = self._early_measurements.pop_result(job_id) if queued_job_id else None
        try:
            if queued_job_id:
                self._attempt_job(job_id, early_result)
            else:
                self._measure_early(job_id)
        finally:
            with self._lock:
                self._running_job_ids.discard(job_id)
        return True

    def _measure_early(self, job_id: int) -> None:
        with suppress(Exception):  # the job's own attempt meets the same error, and reports it
            start_time = time.monotonic()
            task = create_task(self._jobs.get_job(job_id), self._settings, self._repositories)
            result = EarlyResult(task, self._run_task(job_id, task), time.monotonic() - start_time)
            with self._lock:
                self._early_measurements.results[job_id] = result

    def _run_task(self, job_id: int, task: Task) -> list[Outcome]:
        # The objects of an interrupted attempt, or of an outdated early measurement, were never sent.
        shutil.rmtree(self._data_directory.get_job_directory(job_id), ignore_errors=True)
        return self._workers.run_task(task)

    def _attempt_job(self, job_id: int, early_result: EarlyResult | None) -> None:
        output_directory, start_time = self._data_directory.get_job_directory(job_id), time.monotonic()
        try:
            refusal = self._run_job(job := self._jobs.get_job(job_id), early_result, start_time)
        except Exception as error:
            shutil.rmtree(output_directory, ignore_errors=True)
            if isinstance(error, DiskFullError) or is_transient_error(error):
                raise
            if not self._is_stopping:
                error_message = _describe_failure(error)
                stage = self._jobs.record_failure(job_id, error_message, self._settings.job_tries)
                log.error("job crashed", job=job_id, error=error_message, state=str(stage))
            return
        self._on_job_completed()
        if refusal:
            log.info("job refused", job=job.id, reason=str(refusal.code), message=refusal.message)
        else:
            duration_seconds = round(time.monotonic() - start_time, 2)
            log.info("job measured", job=job.id, seconds=duration_seconds, directory=str(output_directory))
            self._write_manifest(job)

    def _run_job(self, job: Job, early_result: EarlyResult | None, start_time: float) -> Refusal | None:
        try:
            task = create_task(job, self._settings, self._repositories)
        except Refusal as refusal:
            with self._repositories.database.open_transaction():
                self._jobs.record_completion(job, refusal, None)
            return refusal
        if early_result and early_result.task == task:
            outcomes, start_time = early_result.outcomes, start_time - early_result.duration_seconds
        else:
            outcomes = self._run_task(job.id, task)
        return complete_job(job, outcomes, start_time, self._settings, self._repositories)

    def _write_manifest(self, job: Job) -> None:
        is_suppressed = self._repositories.retrievals.is_delivery_suppressed(job.study_uid)
        manifest = JobManifest(
            kind=job.kind, sender=job.sender, author=job.author, is_delivery_suppressed=is_suppressed
        )
        # In a transaction, so that a concurrent deletion of the job cannot leave the manifest behind.
        with self._repositories.database.open_transaction():
            if (directory := self._data_directory.get_job_directory(job.id)).is_dir():
                manifest.save(directory)


def _describe_failure(error: Exception) -> str:
    if is_damage_error(error):
        return DAMAGE_MESSAGE
    return str(error) if isinstance(error, WorkerError | UsageError) else describe_exception(error)
