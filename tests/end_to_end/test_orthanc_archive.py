"""Outages, private objects, priors and Storage Commitment with Orthanc, over DIMSE and over its DICOMweb plugin."""

import json
import socket
from contextlib import ExitStack
from datetime import date

import pytest
from pydicom.uid import SecondaryCaptureImageStorage

from node.demo.round_trip import find_free_port
from tests.end_to_end.test_orthanc import upload_images
from tests.support.dicom_factories import copy_with_new_uids, create_blank_images, create_phantom_images
from tests.support.dicom_peers import DICOMWEB_PLUGIN_PATH, LOOPBACK, Orthanc, Pacs
from tests.support.external_dependencies import ROOT, skip_missing_dependency, wait_until

PHILIPS_PRIVATE_CLASS_UID = "1.3.46.670589.11.0.0.12.2"
IMAGE_COUNT = 64


def create_series_with_private_object(**attributes):
    """Create a phantom with `attributes` that has an object of a private SOP class in the middle of its series."""
    images = create_phantom_images(**attributes)
    (private_object,) = copy_with_new_uids(images[:1], SOPClassUID=PHILIPS_PRIVATE_CLASS_UID, PixelData=None)
    return [*images[:32], private_object, *images[32:]]


def count_reports(orthanc, images):
    """Return the number of SRs that `orthanc` has in the study of `images`."""
    query = {"Level": "Instance", "Query": {"Modality": "SR", "StudyInstanceUID": images[0].StudyInstanceUID}}
    return len(orthanc.request_json("/tools/find", json.dumps(query).encode()))


def count_stored_images(node):
    """Return the number of files in each study directory of `node`."""
    return [len(list(directory.iterdir())) for directory in (node.data_directory / "images").iterdir()]


def test_lua_script_forwards_three_studies_after_an_outage_of_the_node_and_a_restart_of_orthanc(start_node, tmp_path):
    node_port = find_free_port()
    orthanc = Orthanc(
        *(tmp_path / "orthanc", node_port),
        LuaScripts=[str(ROOT / "deploy/forward.lua")],
        StableAge=1,
        UnknownSopClassAccepted=True,
        SaveJobs=False,
    )
    peer = {"ae_title": "ORTHANC", "host": LOOPBACK, "port": orthanc.port, "storage_commitment": True}
    studies = [create_phantom_images(), create_series_with_private_object(), create_phantom_images()]
    with orthanc.run_server():
        for images in studies:
            upload_images(orthanc, images)
        queue_path = tmp_path / "orthanc/storage/volumetry-queue.txt"
        wait_until(lambda: all(series["IsStable"] for series in orthanc.request_json("/series?expand")))
        wait_until(lambda: len(set(queue_path.read_text().split())) == len(studies))
    with orthanc.run_server():
        node = start_node(peer, port=node_port)
        wait_until(lambda: node.list_states() == ["delivered"] * 3, 240)
        assert [count_reports(orthanc, images) for images in studies] == [1, 1, 1]
    assert count_stored_images(node) == [IMAGE_COUNT] * 3
    assert "commitment report" in node.log


def test_lua_script_retries_on_heartbeat_and_a_rejected_series_blocks_no_other(tmp_path):
    pacs = Pacs("VOLUMETRY")  # it accepts Secondary Capture, and rejects CT Image Storage
    script_path = ROOT / "deploy/forward.lua"
    orthanc = Orthanc(
        tmp_path / "orthanc", pacs.port, LuaScripts=[str(script_path)], StableAge=1, ExecuteLuaEnabled=True
    )
    rejected = create_blank_images([0, 5])
    accepted = create_blank_images([0, 5], SOPClassUID=SecondaryCaptureImageStorage)

    def send_heartbeat():
        orthanc.request_json("/tools/execute-script", b"OnHeartBeat() print(1)")

    def list_job_states():
        return [job["State"] for job in orthanc.request_json("/jobs?expand")]

    with ExitStack() as exit_stack, orthanc.run_server():  # Orthanc stops first, since it keeps calling the PACS
        send_heartbeat()
        upload_images(orthanc, rejected)
        wait_until(lambda: list_job_states() == ["Failure"])
        exit_stack.enter_context(pacs)
        upload_images(orthanc, accepted)
        wait_until(lambda: send_heartbeat() or len(pacs.received) == len(accepted))
    assert {dataset.SOPInstanceUID for dataset in pacs.received} == {image.SOPInstanceUID for image in accepted}


@pytest.mark.parametrize("protocol", ["DIMSE", "DICOMweb"])
def test_catch_up_priors_and_pull_beside_a_stalled_peer(start_node, tmp_path, protocol):
    if not DICOMWEB_PLUGIN_PATH.exists():
        skip_missing_dependency("Orthanc's DICOMweb plugin")
    orthanc = Orthanc(tmp_path / "orthanc", node_port := find_free_port(), Plugins=[str(DICOMWEB_PLUGIN_PATH)])
    peer = {"ae_title": "ORTHANC", "catch_up": True, "priors": True}
    if protocol == "DIMSE":
        peer |= {"host": LOOPBACK, "port": orthanc.port}
    else:
        peer |= {"dicomweb_url": f"http://{LOOPBACK}:{orthanc.http_port}/dicom-web"}
    patient = {"PatientID": "7", "IssuerOfPatientID": "A", "PatientBirthDate": "19800101"}
    prior = create_phantom_images(StudyDate="20200101", **patient)
    pulled = create_series_with_private_object(AccessionNumber="PULLED")
    missed_studies = [
        create_phantom_images(1.1, StudyDate=f"{date.today():%Y%m%d}", ReasonForStudy="ADPKD", **patient),
        create_phantom_images(StudyDate="20150101"),
        create_series_with_private_object(),
    ]
    with orthanc.run_server(), socket.create_server((LOOPBACK, 0)) as stalled_socket:
        stalled_peer = {"ae_title": "HUNG", "host": LOOPBACK, "port": stalled_socket.getsockname()[1], "catch_up": True}
        upload_images(orthanc, prior + pulled)
        node = start_node(stalled_peer, peer, port=node_port, retrievals_per_minute=600)
        wait_until(lambda: "catch-up query complete" in node.log)
        node.stop()
        for images in missed_studies:
            upload_images(orthanc, images)
        node.start()
        wait_until(lambda: node.list_states().count("delivered") == 3, 240)
        process = node.run_command("pull", "--from", "ORTHANC", "--accession", "PULLED", "--send-results")
        assert process.returncode == 0, process.stderr
        node.wait_until_idle()
        assert [count_reports(orthanc, images) for images in (prior, *missed_studies, pulled)] == [0, 1, 1, 1, 1]
        query = {"Level": "Instance", "Query": {"Modality": "SR", "PatientID": "7"}}
        (report_id,) = orthanc.request_json("/tools/find", json.dumps(query).encode())
        assert "TKVGROWTH" in json.dumps(orthanc.request_json(f"/instances/{report_id}/tags"))
    assert count_stored_images(node) == [IMAGE_COUNT] * 5
    assert "retrieval failed" not in node.log
