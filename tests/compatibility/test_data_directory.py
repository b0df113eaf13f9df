"""The data directory that commit 1da2460 left when it was killed, opened by today's code.

Job  Patient ID    State       Content
1    CORRECTED     delivered   a measurement; the images were deleted by retention
2    CORRECTED     delivered   a corrected SEG
3    CORRECTED     delivered   an amendment: height and ADPKD
4    GROWTH        delivered   the 2024 study; the images were deleted by retention
5    GROWTH        delivered   the 2025 study, with growth
6    TWO_PROFILES  delivered   an MR study with results of pkld-mr and hepatobiliary-mr
7    REFUSED       refused     a diffusion series
8    PULLED        kept        a study fetched by `node pull`
9    PULLED        delivered   an amendment: absent left kidney, and acceptance
10   UNDELIVERED   delivering  a result for the peer OFFLINE
11   TWO_PROFILES  measuring   an interrupted acceptance
12   GROWTH        queued      the 2026 study
13   PULLED        queued      an amendment: height, age, ADPKD and polycystic liver
"""

import copy
import re
import shutil
import tomllib

import pydicom
import pytest
from pydicom import Dataset, uid

from tests.support.archive_scp import run_archive_scp
from tests.support.command_output import assert_contains, parse_json_lines, read_command_output, read_csv
from tests.support.dicom_peers import LOOPBACK, Pacs, send_c_store_requests
from tests.support.local_site import run_in_process
from tests.support.node_process import NodeProcess

MESSAGE_KEYS = ("message", "reason_message", "detail", "mayo_conditions")
# The two results of job 6 are now one revision, so its liver and TKV give a TAV, and its patient flags apply to both.
TWO_PROFILES_TAV_ML = 1909.6
METRIC_PREFIXES = (
    'volumetry_jobs{state="delivered"} ',
    "# TYPE volumetry_undelivered gauge",
    "# TYPE volumetry_stores_total counter",
    "volumetry_job_seconds_count ",
    "volumetry_job_seconds_sum ",
    "volumetry_free_bytes ",
    "process_resident_memory_bytes ",
)


@pytest.fixture(scope="module")
def released_jobs(release_directory):
    return {job["id"]: job for job in parse_json_lines((release_directory / "expected/jobs.jsonl").read_text())}


@pytest.fixture(scope="module")
def storage_scp():
    with Pacs() as pacs:
        yield pacs


@pytest.fixture(scope="module")
def running_node(release_directory, storage_scp):
    """Serve a copy of the data directory with the released settings, on free ports and without TLS."""
    data_directory = shutil.copytree(release_directory / "data", release_directory / "served-data")
    settings = tomllib.loads((release_directory / "node.toml").read_text())
    settings = {name: value for name, value in settings.items() if not re.fullmatch(r"tls_\w+|\w*port|peers", name)}
    settings |= {name: release_directory / settings[name] for name in ("profiles_dir", "models_dir")}
    settings |= {"data_dir": data_directory, "log_json": False}
    peers = [f"{ae_title}@{LOOPBACK}:{storage_scp.port}" for ae_title in ("PACS", "ARCHIVE", "OFFLINE")]
    with NodeProcess(release_directory / "served", peers, **settings) as node:
        yield node


@pytest.fixture(scope="module")
def resumed_jobs(running_node):
    """The jobs once the node has finished the work that the release left."""
    return read_jobs(running_node)


def read_jobs(node):
    """Wait until `node` is idle, and return the rows of `node jobs --json` by job ID."""
    node.wait_until_idle(300)
    return {job["id"]: job for job in parse_json_lines(run_in_process("jobs", "--json", "--config", node.config_path))}


def fetch_page(node, path, token=""):
    """Return the body of the successful response of `node` for `path`, authorized with `token`."""
    status, body = node.send_http_get(path, token)
    assert status == 200, path
    return body


def get_delivered_series(job):
    """Return the single series of `job`, which must have been delivered."""
    assert job["state"] == "delivered", job
    (series,) = job["series"]
    return series


def test_jobs_prints_every_released_key_and_value(release_directory, released_jobs):
    jobs = parse_json_lines(read_command_output("jobs", "--json", "--config", release_directory / "node.toml"))
    assert len(jobs) == 13
    expected_jobs = copy.deepcopy(list(released_jobs.values()))
    liver_series = expected_jobs[5]["series"][1]
    liver_series["tav_ml"] = TWO_PROFILES_TAV_ML
    liver_series["flags"].append({"code": "no_height"})
    assert_contains(jobs, expected_jobs, MESSAGE_KEYS)


def test_export_writes_every_released_column_and_value(release_directory, tmp_path):
    read_command_output("export", "--csv", tmp_path / "export.csv", "--data-dir", release_directory / "data")
    expected_rows = read_csv(release_directory / "expected/export.csv")
    kidney_row, liver_row = (row for row in expected_rows if row["patient_id"] == "TWO_PROFILES")
    kidney_row["tav_ml"] = liver_row["tav_ml"] = str(TWO_PROFILES_TAV_ML)
    liver_row["flags"] += " no_height"
    assert_contains(read_csv(tmp_path / "export.csv"), expected_rows, MESSAGE_KEYS)


def test_queued_study_is_measured_and_compared_with_released_results(resumed_jobs, released_jobs):
    assert released_jobs[12]["state"] == "queued"
    series = get_delivered_series(resumed_jobs[12])
    first_tkv_ml = released_jobs[4]["series"][0]["tkv_ml"]
    released_model_tkv_ml = 465.7  # growth compares the volumes of one model
    expected_growth_percent = 100 * ((released_model_tkv_ml / first_tkv_ml) ** (1 / 2) - 1)
    assert series["tkv_growth_percent_a_year"] == pytest.approx(expected_growth_percent, abs=0.2)


def test_interrupted_acceptance_is_applied_to_both_profiles(resumed_jobs, released_jobs):
    assert released_jobs[11]["state"] == "measuring"
    assert resumed_jobs[11]["state"] == "delivered"
    actual = {series["profile"]: (series["volumes_ml"], series["review"]) for series in resumed_jobs[11]["series"]}
    assert actual.keys() == {"pkld-mr", "hepatobiliary-mr"}
    for series in released_jobs[6]["series"]:
        assert_contains(actual[series["profile"]], [series["volumes_ml"], "accepted"])


def test_queued_amendment_keeps_its_options_and_the_absent_kidney(resumed_jobs, released_jobs):
    series, previous_series = get_delivered_series(resumed_jobs[13]), get_delivered_series(released_jobs[9])
    assert_contains(series, {key: previous_series[key] for key in ("volumes_ml", "tkv_ml", "review")})
    assert series["volumes_ml"]["left_kidney"] is None
    assert series["httkv_ml_per_m"] == pytest.approx(series["tkv_ml"] / 1.8, abs=0.1)
    assert series["age_years"] == 50
    assert series["liver_grade"]


def test_undelivered_objects_are_delivered_with_their_uids(resumed_jobs, released_jobs, storage_scp):
    assert released_jobs[10]["state"] == "delivering"
    assert resumed_jobs[10]["state"] == "delivered"
    paths = released_jobs[10]["series"][0]["files"].values()
    assert len(paths) == 3
    received_datasets = {dataset.SOPInstanceUID: dataset for dataset in storage_scp.received}
    for stored_dataset in map(pydicom.dcmread, paths):
        received_dataset = received_datasets[stored_dataset.SOPInstanceUID]
        for keyword in ("SOPClassUID", "StudyInstanceUID", "SeriesInstanceUID", "PixelData", "ContentSequence"):
            assert received_dataset.get(keyword) == stored_dataset.get(keyword), keyword


def test_delivered_objects_are_not_sent_again(resumed_jobs, released_jobs, storage_scp):
    for job_id in range(1, 10):
        assert_contains(resumed_jobs[job_id]["deliveries"], released_jobs[job_id]["deliveries"], MESSAGE_KEYS)
    seg = pydicom.dcmread(released_jobs[1]["series"][0]["files"]["seg"])
    assert seg.SOPInstanceUID not in {dataset.SOPInstanceUID for dataset in storage_scp.received}


def test_released_seg_can_be_corrected_after_its_images_are_deleted(running_node, resumed_jobs, released_jobs):
    previous_series = get_delivered_series(released_jobs[4])
    seg = pydicom.dcmread(previous_series["files"]["seg"])
    send_c_store_requests(running_node.port, [seg])  # a PACS that forwards the node's own SEG must not start a job
    frames = seg.pixel_array.copy()
    frame_index = frames.any(axis=(1, 2)).nonzero()[0][-3]  # within the left kidney, the last segment
    erased_ml = frames[frame_index].sum() * (380 / 64) ** 2 * 8 / 1000
    frames[frame_index] = 0
    seg.PixelData = pydicom.pixels.pack_bits(frames)
    seg.SOPInstanceUID = seg.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
    seg.SeriesInstanceUID = uid.generate_uid()
    send_c_store_requests(running_node.port, [seg])

    jobs = read_jobs(running_node).values()
    (job,) = (job for job in jobs if job["study_uid"] == previous_series["study_uid"] and job["id"] > max(resumed_jobs))
    series = get_delivered_series(job)
    assert (job["kind"], series["review"]) == ("correct", "corrected")
    assert erased_ml > 1
    assert series["tkv_ml"] == pytest.approx(previous_series["tkv_ml"] - erased_ml, abs=0.2)


def test_released_result_can_be_amended(running_node, resumed_jobs, released_jobs):
    read_command_output("amend", 3, "--age", 16, "--config", running_node.config_path)
    jobs = read_jobs(running_node)
    series, previous_series = get_delivered_series(jobs[max(jobs)]), get_delivered_series(released_jobs[3])
    assert series["age_years"] == 16
    inherited_keys = ("series_uid", "volumes_ml", "httkv_ml_per_m", "review", "corrected_slice_share", "model")
    assert_contains(series, {key: previous_series[key] for key in inherited_keys})
    assert series["mayo_class"] not in (None, previous_series["mayo_class"])
    (predecessor,) = pydicom.dcmread(series["files"]["sr"]).PredecessorDocumentsSequence
    reference = predecessor.ReferencedSeriesSequence[0].ReferencedSOPSequence[0]
    assert reference.ReferencedSOPInstanceUID == pydicom.dcmread(previous_series["files"]["sr"]).SOPInstanceUID


def test_pulled_study_is_not_fetched_again(running_node, resumed_jobs, released_jobs):
    study = Dataset()
    study.PatientID, study.StudyInstanceUID = "PULLED", released_jobs[8]["study_uid"]
    with run_archive_scp([[study]]) as peer:
        output = run_in_process("pull", "--peer", peer, "--patient-id", "PULLED", "--config", running_node.config_path)
    assert output == "1 studies match, and 0 of them are still to fetch.\n"


def test_released_token_opens_every_job_page(running_node, resumed_jobs, released_jobs, release_directory):
    token = (release_directory / "data/status-token").read_text()
    assert "TWO_PROFILES" in fetch_page(running_node, "/", token)
    for job_id, job in released_jobs.items():
        page = fetch_page(running_node, f"/jobs/{job_id}", token)
        assert all(series["patient_id"] in page for series in job["series"])
    assert fetch_page(running_node, "/jobs/1/0.png", token)[1:4] == "PNG"


def test_monitoring_keeps_its_paths_and_metric_names(running_node, resumed_jobs):
    assert fetch_page(running_node, "/healthz") == "ok\n"
    metrics = fetch_page(running_node, "/metrics")
    assert [prefix for prefix in METRIC_PREFIXES if f"\n{prefix}" not in metrics] == []
