"""Real series sent with DCMTK's storescu, with the results received by DCMTK's storescp."""

from contextlib import closing

import pydicom
import pytest

from node.storage.database import Database
from tests.support.dicom_factories import (
    HEPATOBILIARY_ATTRIBUTES,
    copy_with_new_uids,
    read_sorted_images,
    save_datasets,
)
from tests.support.dicom_peers import run_storescp, run_storescu
from tests.support.external_dependencies import get_test_data_path, wait_until
from tests.support.node_process import NodeProcess
from tests.support.result_readers import (
    assert_valid_iod,
    compute_seg_volumes,
    get_numeric_items,
    get_sr_volumes,
    get_text_items,
)


@pytest.fixture(scope="module")
def send_directory(tmp_path_factory):
    """A function that sends a directory to a node, and returns the job and the received objects by modality."""
    directory = tmp_path_factory.mktemp("round-trip")
    received_directory = directory / "received"
    with run_storescp(received_directory) as peer, NodeProcess(directory / "node", [peer]) as node:

        def send_and_collect_results(series_directory, *storescu_options):
            initial_paths = set(received_directory.iterdir())
            run_storescu(node.port, series_directory, options=storescu_options)
            job, objects = node.wait_until_idle()[-1], {}
            with closing(Database(node.data_directory / "node.sqlite")) as database:  # a refused job may send a note
                wait_until(lambda: not database.fetch_scalar("SELECT 1 FROM deliveries WHERE state = 'queued'"))
            for path in set(received_directory.iterdir()) - initial_paths:
                assert_valid_iod(path)
                dataset = pydicom.dcmread(path)
                assert objects.setdefault(dataset.Modality, dataset) is dataset
            return job, objects

        yield send_and_collect_results


def create_uncompressed_copy(series_name, study_uid, **attributes):
    """Return the test series `series_name` decompressed, in the study `study_uid`, with `attributes` set."""
    images = read_sorted_images(get_test_data_path(f"series/{series_name}"))
    for image in images:
        image.decompress()
    return copy_with_new_uids(images, StudyInstanceUID=study_uid, SeriesInstanceUID=f"{study_uid}.1", **attributes)


def test_compressed_and_uncompressed_ct_give_same_volumes(send_directory, tmp_path):
    series_directory = get_test_data_path("series/ct_ge_portal")
    job, objects = send_directory(series_directory, "--propose-jls-lossless")
    assert (job.state, objects.keys()) == ("delivered", {"SEG", "SR", "OT"})
    volumes_ml = get_sr_volumes(objects["SR"])
    seg_volumes_ml = compute_seg_volumes(objects["SEG"], read_sorted_images(series_directory))
    assert volumes_ml == pytest.approx(seg_volumes_ml, abs=0.1)
    assert "height" in get_text_items(objects["SR"])
    assert "HTTKV" not in get_numeric_items(objects["SR"])

    save_datasets(create_uncompressed_copy("ct_ge_portal", "1.2.1", PatientID="COPY", PatientSize=1.6), tmp_path)
    _, objects = send_directory(tmp_path)
    assert get_sr_volumes(objects["SR"]) == volumes_ml
    tkv_ml = volumes_ml["right_kidney"] + volumes_ml["left_kidney"]
    assert get_numeric_items(objects["SR"])["HTTKV"] == pytest.approx(tkv_ml / 1.6, abs=0.15)


def test_early_phase_mr_is_refused_and_hepatobiliary_phase_is_measured(send_directory, tmp_path):
    save_datasets(create_uncompressed_copy("mr_siemens_vibe_delayed", "1.2.2"), tmp_path / "early")
    job, objects = send_directory(tmp_path / "early")
    assert (job.state, job.reason_code, objects.keys()) == ("refused", "wrong_phase", {"OT"})

    images = create_uncompressed_copy("mr_siemens_vibe_delayed", "1.2.3", **HEPATOBILIARY_ATTRIBUTES)
    save_datasets(images, tmp_path / "hepatobiliary")
    _, objects = send_directory(tmp_path / "hepatobiliary")
    assert get_sr_volumes(objects["SR"]) == pytest.approx(compute_seg_volumes(objects["SEG"], images), abs=0.1)
    assert get_sr_volumes(objects["SR"]).keys() == {"liver"}
    assert "Model livernet" in get_text_items(objects["SR"])


def test_t2_series_is_measured_with_pkld_mr_profile(send_directory, tmp_path):
    save_datasets(images := create_uncompressed_copy("mr_philips_t2spir", "1.2.4"), tmp_path)
    _, objects = send_directory(tmp_path)
    assert get_sr_volumes(objects["SR"]) == pytest.approx(compute_seg_volumes(objects["SEG"], images), abs=0.1)
    assert "profile pkld-mr" in get_text_items(objects["SR"])
