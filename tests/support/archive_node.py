"""An in-process node with catch-up and priors, whose peer is a mock DICOMweb archive."""

from datetime import date, timedelta

from node.core.settings import Settings
from node.pipeline.tasks import PipelineConfig
from node.service.archive_service import ArchiveService
from tests.support.block_phantom import ThresholdPipeline, create_block_images, create_block_masks
from tests.support.in_process_node import InProcessNode

DEFAULT_SETTINGS = {"min_free_mb": 0, "quiet_seconds": 0, "retrievals_per_minute": 1e12}
PIPELINE = ThresholdPipeline(PipelineConfig(device="cpu"))


def create_study(age_days=0, extra_row_count=0, **attributes):
    """Create a block phantom that is `age_days` old, with `extra_row_count` more kidney rows, and `attributes`."""
    study_date = f"{date.today() - timedelta(age_days):%Y%m%d}"
    return create_block_images(create_block_masks(extra_row_count), StudyDate=study_date, **attributes)


class ArchiveNode(InProcessNode):
    """A node in `data_directory` with `settings`, whose peer is `archive` with `peer_settings`."""

    def __init__(self, data_directory, archive, peer_settings, **settings):
        super().__init__(data_directory, PIPELINE, "UNUSED@127.0.0.1:1")
        self.archive = archive
        self.settings = Settings(peers=[archive.get_peer_settings(**peer_settings)], **DEFAULT_SETTINGS | settings)

    def start(self):
        """Open the data directory and restore the queues, as `node serve` does."""
        super().start()
        self.service = ArchiveService(self.settings, self.repositories, self._ingest)

    def restart(self):
        """Stop and start, which discards all state that is not in the data directory."""
        self.stop()
        self.start()

    def query_peer(self):
        """Run one catch-up query."""
        self.service.catch_ups[0].query_peer()

    def process_next_request(self):
        """Process one automatic request, and return whether one was due."""
        return any(worker.process_next_request() for worker in self.service.workers)

    def run_next_job(self):
        """Queue the studies that are not delayed, run the next job, and return whether there was one."""
        self.repositories.jobs.enqueue_stable_studies(0, self.service.is_measurement_delayed)
        return self._dispatcher.run_next_job()

    def run_until_idle(self):
        """Run jobs, requests and deliveries until none is due."""
        while self.run_next_job() or self.process_next_request() or self.send_due_deliveries():
            pass

    def catch_up(self):
        """Run one catch-up query, and everything that follows from it."""
        self.query_peer()
        self.run_until_idle()

    def list_reports(self, images):
        """Return the SRs that the archive has received in the study of `images`."""
        return [sr for sr in self.archive.list_stored("SR") if sr.StudyInstanceUID == images[0].StudyInstanceUID]
