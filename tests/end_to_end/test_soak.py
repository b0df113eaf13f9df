"""Soak tests: repeated SIGKILL, and resource usage over many studies. `make soak` runs them at full length."""

import random
import threading
import time
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress

import psutil
import pytest

from tests.support.dicom_factories import create_phantom_images
from tests.support.dicom_peers import Pacs, open_association, send_c_store_requests
from tests.support.external_dependencies import wait_until


def send_unacknowledged_images(port, images, acknowledged_uids):
    """Send to `port` those `images` not in `acknowledged_uids`, and add the UID of each that is stored.

    Like a PACS, this never resends an acknowledged image.
    """
    with suppress(RuntimeError, ValueError), open_association(port, images, timeout_seconds=2) as association:
        for image in images:
            if image.SOPInstanceUID not in acknowledged_uids and association.send_c_store(image).get("Status") == 0:
                acknowledged_uids.add(image.SOPInstanceUID)


def test_random_kills_leave_one_current_result_per_study(start_node, pytestconfig):
    rng, pacs = random.Random(4), Pacs()
    images, acknowledged_uids, interrupted_state_counts = [], set(), Counter()
    node = start_node(pacs, job_tries=1, workers=2)
    kill_count = 50 if pytestconfig.getoption("long") else 5
    for _ in range(kill_count):
        if len(acknowledged_uids) == len(images):
            images += create_phantom_images()
        sender_thread = threading.Thread(target=send_unacknowledged_images, args=(node.port, images, acknowledged_uids))
        is_pacs_online = rng.random() < 0.6
        with pacs if is_pacs_online else nullcontext():
            sender_thread.start()
            # Wait for a chosen state, so that every state is interrupted on a slow machine too.
            target_state = rng.choice(["receiving", "measuring", "delivering"])
            with suppress(AssertionError):
                wait_until(lambda state=target_state: state in node.list_states(), 4)
            time.sleep(rng.uniform(0, 0.03 if target_state == "delivering" else 0.4))
            node.kill()
            interrupted_state_counts.update(set(node.list_states()) - {"delivered"})
            sender_thread.join()
        if rng.random() < 0.2:  # also kill during startup
            node.launch()
            time.sleep(rng.uniform(0, 1.5))
            node.kill()
        node.start()

    def send_remaining_images():
        send_unacknowledged_images(node.port, images, acknowledged_uids)
        return len(acknowledged_uids) == len(images)

    with pacs:
        wait_until(send_remaining_images)
        assert {job.state for job in node.wait_until_idle(600)} <= {"delivered", "refused"}

    objects = defaultdict(dict)
    for dataset in pacs.received:
        datasets_by_uid = objects[dataset.StudyInstanceUID, dataset.Modality]
        assert datasets_by_uid.setdefault(dataset.SOPInstanceUID, dataset) == dataset
    for study_uid in {image.StudyInstanceUID for image in images}:
        reports, segs = objects[study_uid, "SR"], objects[study_uid, "SEG"]
        superseded_uids = {
            predecessor.ReferencedSeriesSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID
            for report in reports.values()
            for predecessor in report.get("PredecessorDocumentsSequence", [])
        }
        (current_uid,) = reports.keys() - superseded_uids
        (seg,) = (seg for seg in segs.values() if seg.SOPInstanceUID in str(reports[current_uid]))
        assert len(seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence) == 64
        assert len(segs) == len(reports)
    print(
        f"\n{kill_count} kills, {len(images) // 64} studies, {len(pacs.received)} objects; "
        f"interrupted job states: {dict(interrupted_state_counts)}"
    )


def test_memory_thread_count_and_file_descriptor_count_are_stable(start_node, pacs, pytestconfig):
    node = start_node(pacs)
    study_count = 200 if pytestconfig.getoption("long") else 16
    processes, usage_samples = [psutil.Process(node.process.pid), node.find_worker_process()], []
    for _ in range(4):
        for _ in range(study_count // 4):
            send_c_store_requests(node.port, create_phantom_images())
        node.wait_until_idle(600)
        node.send_http_get("/", node.token)
        usage = [(process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()) for process in processes]
        usage_samples.append([round(sum(column)) for column in zip(*usage, strict=True)])
    print(f"\nRSS in MB, threads and file descriptors after each quarter of {study_count} studies: {usage_samples}")
    assert len(pacs.get_received("SR")) == study_count
    (baseline_rss_mb, *baseline_counts), (final_rss_mb, *final_counts) = usage_samples[1], usage_samples[3]
    assert final_rss_mb < 1.1 * baseline_rss_mb
    assert final_counts == pytest.approx(baseline_counts, abs=4)  # an association's threads may still be ending
