"""The composition root of `node serve`: creates the components, and runs them until SIGINT or SIGTERM."""

import signal
import threading
from contextlib import ExitStack

import structlog

from node import __version__
from node.core.settings import Settings
from node.network.storage_scp import StorageSCP
from node.pipeline.tasks import PipelineConfig
from node.pipeline.worker_pool import WorkerPool
from node.service.archive_service import ArchiveService
from node.service.commitment import apply_report
from node.service.delivery import DeliveryWorker
from node.service.dispatcher import Dispatcher
from node.service.health import IntegrityMonitor
from node.service.ingest import IngestService
from node.service.polling_thread import PollingThread
from node.service.retention import apply_retention
from node.service.worklist import refresh_worklist
from node.storage.data_directory import DataDirectory
from node.storage.database import DAMAGE_MESSAGE, check_sqlite_version, convert_database_errors
from node.storage.rebuild import check_results_are_known
from node.storage.repositories import Repositories
from node.web.app import create_app
from node.web.http_server import HttpServer

STABILITY_CHECK_INTERVAL_SECONDS = 1
RETENTION_INTERVAL_SECONDS = 60
SHUTDOWN_TIMEOUT_SECONDS = 3
log = structlog.get_logger()


class Server:
    """The components of a running node, and their threads."""

    def __init__(self, settings: Settings, exit_stack: ExitStack) -> None:
        """Create every component, so that invalid `settings` fail before any association is accepted.

        `exit_stack` releases the data directory's lock and the worker process.
        """
        self._settings = settings
        self._data_directory = data_directory = DataDirectory(settings.data_dir.resolve())
        check_sqlite_version()
        exit_stack.enter_context(data_directory.acquire_lock())
        exit_stack.enter_context(convert_database_errors(data_directory.database_path))
        check_results_are_known(data_directory)
        self._repositories = repositories = Repositories(data_directory, create=True)
        self._ingest = IngestService(settings, repositories)
        self._scp = StorageSCP(
            settings, self._ingest, self._schedule_stability_check, lambda report: apply_report(repositories, report)
        )
        self._http_server = self._create_http_server(exit_stack) if settings.http_port else None
        workers = exit_stack.enter_context(
            WorkerPool(
                PipelineConfig.from_settings(settings), settings.job_timeout_seconds, settings.workers, warm_up=True
            )
        )

        self._delivery_threads = [
            PollingThread(
                f"delivery worker for {destination}",
                DeliveryWorker(settings, address, repositories).send_due_deliveries,
            )
            for destination, address in settings.destinations.items()
        ]
        self._dispatcher = Dispatcher(settings, repositories, workers, self._wake_delivery_threads)
        self._dispatcher_threads = [
            PollingThread(f"dispatcher {number}", self._dispatcher.run_next_job)
            for number in range(1, workers.size + 1)
        ]
        self._quiet_thread = PollingThread("quiet timer", self._enqueue_stable_studies, self._get_quiet_interval)
        self._integrity = monitor = IntegrityMonitor(data_directory.database_path)
        self._polling_threads = [
            *(*self._dispatcher_threads, self._quiet_thread, *self._delivery_threads),
            PollingThread("worklist indexer", self._refresh_worklist),
            PollingThread("integrity check", monitor.check_database, lambda: monitor.interval_seconds),
            PollingThread(
                "retention thread",
                lambda: apply_retention(settings, repositories, self._archives.is_in_transfer),
                lambda: RETENTION_INTERVAL_SECONDS,
            ),
        ]

        self._ingest.recover_instances()
        self._archives = ArchiveService(settings, repositories, self._ingest)
        self._polling_threads += self._archives.threads
        repositories.deliveries.update_destinations(settings.peers)
        self._device = workers.wait_until_ready()

    def start_components(self) -> None:
        """Start the polling threads, the Storage SCP and the HTTP server."""
        settings = self._settings
        self._repositories.jobs.restart_quiet_periods()
        for thread in self._polling_threads:
            thread.start()
        self._scp.start_serving()
        log.info(
            "listening",  # the demo and the tests wait for this event
            ae_title=settings.ae_title,
            address=" ".join(f"{address}:{settings.port}" for address in self._scp.bind_addresses),
            tls=bool(settings.tls_certificate),
            device=self._device,
            workers=len(self._dispatcher_threads),
            data=str(self._data_directory.root),
            version=__version__,
        )
        if not settings.peers:
            log.warning(
                "no peer is set: listening on loopback only, accepting any AE title, keeping results",
                results=str(self._data_directory.results_directory),
            )
        if self._http_server:
            self._http_server.start_serving()
            log.info("status page", url=self._http_server.url, token_path=str(self._data_directory.token_path))

    def stop_components(self) -> None:
        """Stop receiving, interrupt the running job, and wait up to `SHUTDOWN_TIMEOUT_SECONDS` for the threads."""
        self._scp.stop_serving()
        for thread in self._polling_threads:
            thread.request_stop()
        self._dispatcher.request_stop()
        for thread in self._polling_threads:
            thread.join(SHUTDOWN_TIMEOUT_SECONDS / len(self._polling_threads))
        log.info("stopped")

    def _create_http_server(self, exit_stack: ExitStack) -> HttpServer:
        repositories = Repositories(
            self._data_directory
        )  # a separate connection, so that a page never blocks a C-STORE
        app = create_app(self._settings, repositories, self._scp.status_counts, self._get_health_errors)
        http_server = HttpServer(self._settings, app)
        exit_stack.callback(http_server.stop)
        return http_server

    def _refresh_worklist(self) -> bool:
        """Report no work, so that a backlog is indexed in batches with pauses, in which other connections can write."""
        refresh_worklist(self._repositories)
        return False

    def _schedule_stability_check(self) -> None:
        self._quiet_thread.request_poll()
        self._wake_dispatcher_threads()

    def _get_quiet_interval(self) -> float:
        """Check exactly when a quiet period ends, instead of at the next periodic check."""
        remaining_seconds = self._repositories.jobs.get_remaining_quiet_seconds(self._settings.quiet_seconds)
        return min(remaining_seconds or STABILITY_CHECK_INTERVAL_SECONDS, STABILITY_CHECK_INTERVAL_SECONDS)

    def _enqueue_stable_studies(self) -> None:
        if self._repositories.jobs.enqueue_stable_studies(
            self._settings.quiet_seconds, self._archives.is_measurement_delayed
        ):
            self._wake_dispatcher_threads()

    def _wake_dispatcher_threads(self) -> None:
        for thread in self._dispatcher_threads:
            thread.request_poll()

    def _wake_delivery_threads(self) -> None:
        for thread in self._delivery_threads:
            thread.request_poll()

    def _get_health_errors(self) -> list[str]:
        errors = [f"the {thread.name} has stopped" for thread in self._polling_threads if not thread.is_alive()]
        if self._data_directory.get_available_bytes(self._settings.min_free_mb) <= 0:
            return [*errors, "the disk is nearly full"]
        thread_errors = {thread.name: thread.error_message for thread in self._polling_threads if thread.error_message}
        if self._integrity.is_damaged or DAMAGE_MESSAGE in thread_errors.values():
            return [*errors, DAMAGE_MESSAGE]
        return [*errors, *(f"the {name} is paused by {message}" for name, message in thread_errors.items())]


def run_server(settings: Settings) -> None:
    """Run a node with `settings` until the process receives SIGINT or SIGTERM."""
    stop_event = threading.Event()
    with ExitStack() as exit_stack:
        server = Server(settings, exit_stack)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_event.set())
        server.start_components()
        stop_event.wait()
        server.stop_components()
