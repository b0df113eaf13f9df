"""The time of each kind of job on a node that stores 100,000 studies."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.runner import Row
from node.storage.database import Database
from tests.support.database_filler import insert_study_copies
from tests.support.dicom_factories import create_phantom_images
from tests.support.dicom_peers import Pacs, send_c_store_requests
from tests.support.external_dependencies import wait_until
from tests.support.node_process import NodeProcess
from tests.support.seg_editing import create_viewer_seg, erase_top_slices, read_seg_masks

STUDY_COUNT = 100_000
RUN_COUNT = 3
JOB_NAMES = {"measure": "First measurement", "correct": "Correction", "amend": "Amendment", "update": "Growth update"}


def measure_job_times(directory: Path) -> Iterator[Row]:
    """Run a node in `directory` with 100,000 stored studies, and yield the median time of each kind of job."""
    with Pacs() as pacs, NodeProcess(directory / "node", [pacs], quiet_seconds=0) as node:
        send_c_store_requests(node.port, create_phantom_images())
        node.wait_until_idle(600)
        node.stop()
        with closing(Database(node.data_directory / "node.sqlite")) as database:
            insert_study_copies(database, STUDY_COUNT)
            database.truncate_wal()
            node.start()
            first_job_id = database.fetch_scalar("SELECT max(id) + 1 FROM jobs")
            for run_index in range(RUN_COUNT):
                _run_patient(node, pacs, database, f"BENCHMARK{run_index}")
            rows = database.fetch_all("SELECT kind, state, seconds FROM jobs WHERE id >= ?", first_job_id)
    seconds_by_kind = defaultdict(list)
    for kind, state, seconds in rows:
        assert state == "delivered", f"A job of kind {kind} is {state}."
        seconds_by_kind[kind].append(seconds)
    for kind, name in JOB_NAMES.items():
        seconds, baseline_seconds = median(seconds_by_kind[kind]), median(seconds_by_kind["measure"])
        yield {"Job": name, "Seconds": f"{seconds:.2f}", "Of a first measurement": f"{seconds / baseline_seconds:.2f}"}


def _run_patient(node: NodeProcess, pacs: Pacs, database: Database, patient_id: str) -> None:
    """Measure a study, correct it and amend it; then send a prior, which updates its growth."""

    def wait_until_idle() -> None:
        query = (
            "SELECT total(job_count) FROM job_totals WHERE state IN ('receiving', 'queued', 'measuring', 'delivering')"
        )
        wait_until(lambda: not database.fetch_scalar(query), 600)

    images = create_phantom_images(PatientID=patient_id, StudyDate="20260101")
    send_c_store_requests(node.port, images)
    wait_until_idle()
    masks = read_seg_masks(seg := pacs.get_received("SEG")[-1], images)
    send_c_store_requests(
        node.port, [create_viewer_seg(masks | {"liver": erase_top_slices(masks["liver"])}, images, seg)]
    )
    wait_until_idle()
    node.run_command("amend", database.fetch_scalar("SELECT max(id) FROM jobs"), "--weight-kg", 70)
    wait_until_idle()
    send_c_store_requests(node.port, create_phantom_images(0.9, PatientID=patient_id, StudyDate="20240101"))
    wait_until_idle()
