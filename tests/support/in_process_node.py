"""A node without threads or subprocesses: the test decides when a job runs and when an object is delivered."""

from contextlib import ExitStack

from pynetdicom.dsutils import encode

from node.core.settings import Settings
from node.service.delivery import DeliveryWorker
from node.service.dispatcher import Dispatcher
from node.service.ingest import IngestService
from node.service.retention import apply_retention
from node.storage.data_directory import DataDirectory
from node.storage.rebuild import check_results_are_known
from node.storage.repositories import Repositories


class SimulatedCrash(BaseException):
    """Not an `Exception`, so that the dispatcher can no more clean up than after SIGKILL."""


class InProcessWorker:
    """Runs tasks in `pipeline`. With `crashes_after_task`, it raises once the task has written its files."""

    def __init__(self, pipeline):
        self.pipeline, self.crashes_after_task = pipeline, False

    def run_task(self, task):
        """Run `task` and return its outcomes."""
        try:
            outcomes = self.pipeline.run_task(task)
        except Exception as error:  # the dispatcher would replace the traceback with a failed job
            raise SimulatedCrash("the pipeline raised an exception") from error
        if self.crashes_after_task:
            raise SimulatedCrash
        return outcomes


class InProcessNode:
    """The ingest, storage, dispatcher and delivery of a node in `data_directory`, with `pipeline` and peer `pacs`."""

    def __init__(self, data_directory, pipeline, pacs):
        self.settings = Settings(data_dir=data_directory, peers=[str(pacs)], min_free_mb=0)
        self.data_directory, self._pipeline = DataDirectory(data_directory), pipeline
        self._exit_stack = ExitStack()

    def start(self):
        """Open the data directory as `node serve` does."""
        self._exit_stack.enter_context(self.data_directory.acquire_lock())
        check_results_are_known(self.data_directory)
        self.repositories = self._exit_stack.enter_context(Repositories(self.data_directory, create=True))
        self.worker, self._ingest = InProcessWorker(self._pipeline), IngestService(self.settings, self.repositories)
        self._dispatcher = Dispatcher(self.settings, self.repositories, self.worker, lambda: None)
        self._ingest.recover_instances()
        self.repositories.deliveries.update_destinations(self.settings.peers)

    def stop(self):
        """Close the database and release the lock."""
        self._exit_stack.close()

    def receive_datasets(self, datasets):
        """Store `datasets` in one transfer from the peer, each in its own transfer syntax."""
        (peer,), transfer_id = self.settings.peers, object()
        for dataset in datasets:
            uids = (dataset.SOPClassUID, dataset.SOPInstanceUID, syntax := dataset.file_meta.TransferSyntaxUID)
            buffer = self._ingest.create_buffer(peer.ae_title, peer.host, lambda uids=uids: uids)
            buffer.write(encode(dataset, syntax.is_implicit_VR, syntax.is_little_endian))
            response = self._ingest.store_object(buffer, dataset.SOPClassUID, transfer_id)
            self._ingest.release_buffer(buffer)
            assert response.status == 0, response
        self._ingest.end_transfer(transfer_id)

    def run_next_job(self):
        """End every quiet period, run the next job, and return whether there was one."""
        self.repositories.jobs.enqueue_stable_studies(0, self._ingest.is_in_transfer)
        return self._dispatcher.run_next_job()

    def send_due_deliveries(self):
        """Send one batch to the peer over an association, and return whether any delivery was due."""
        return DeliveryWorker(self.settings, self.settings.peers[0], self.repositories).send_due_deliveries()

    def apply_retention(self, **retention_settings):
        """Apply retention once, with `retention_settings` instead of the defaults."""
        settings = self.settings.model_copy(update=retention_settings)
        apply_retention(settings, self.repositories, self._ingest.is_in_transfer)
