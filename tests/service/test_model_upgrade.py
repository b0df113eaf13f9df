"""Growth and reviewed masks after a site replaces its model, with the real networks."""

from copy import deepcopy

import pytest
from pydicom.uid import generate_uid

from node.pipeline import remeasurement
from node.pipeline.runner import Pipeline
from node.pipeline.tasks import PipelineConfig
from node.results.preview import PREVIEW_FILE
from node.results.record import SeriesResult
from node.segmentation.model_spec import find_model_directory, read_model_spec
from node.segmentation.predictor import load_network, save_model
from node.service.operations import amend_history
from node.storage.job_options import Amendment
from tests.support.dicom_factories import create_phantom_images, read_sorted_images, set_attributes
from tests.support.external_dependencies import get_test_data_path

KIDNEY_SCALES = {2022: 1.0, 2024: 1.1, 2026: 1.2}


@pytest.fixture(scope="module")
def upgraded_pipeline(tmp_path_factory):
    """A pipeline whose V-Net draws a wider boundary than the bundled one."""
    (model_directory := tmp_path_factory.mktemp("models") / "vnet").mkdir()
    spec = read_model_spec(bundled_directory := find_model_directory("vnet"))
    network = load_network(bundled_directory, spec)
    network.head.bias.data[0] -= 1  # of the background
    save_model(model_directory, network, spec.model_copy(update={"version": "next"}))
    return Pipeline(PipelineConfig("cpu", models_dir=model_directory.parent))


@pytest.fixture
def site(local_site, pipeline):
    """The `local_site`, with the bundled networks."""
    local_site.worker.pipeline = pipeline
    return local_site


def send_visit(site, year, patient_id="UPGRADE"):
    """Send the phantom of `year` to `site` under `patient_id`, and return its images."""
    site.send_datasets(
        images := create_phantom_images(KIDNEY_SCALES[year], PatientID=patient_id, StudyDate=f"{year}0101")
    )
    return images


def sign_report(site, images):
    """Sign the current revision of `images` on `site`, and return the signed revision."""
    revision = site.get_current_revision(images)
    amendment = Amendment(base_revision=revision.number, verifying_observer="Reader^Ann")
    amend_history(site.repositories, revision.history_key, amendment, "ann")
    site.run_until_idle()
    return site.get_current_revision(images)


def test_first_report_after_upgrade_has_growth_from_the_new_model_alone(site, upgraded_pipeline):
    earlier_visits = [send_visit(site, year) for year in (2022, 2024)]
    earlier_revisions = [sign_report(site, earlier_visits[0]), site.get_current_revision(earlier_visits[1])]
    site.apply_retention_after(30)
    assert not site.repositories.instances.has_stored_images(earlier_visits[0][0].StudyInstanceUID)
    site.worker.pipeline = upgraded_pipeline
    expected_tkv_ml = site.get_current_revision(send_visit(site, 2022, "CONTROL")).measurement.tkv_ml

    revision = site.get_current_revision(images := send_visit(site, 2026))

    assert (revision.number, [point.is_remeasured for point in revision.growth.points]) == (1, [True, True, False])
    first_point = revision.growth.points[0]
    assert first_point.tkv_ml == pytest.approx(expected_tkv_ml, rel=0.005)
    assert first_point.reported_tkv_ml != pytest.approx(expected_tkv_ml, rel=0.01)
    assert "2 of 3 visits were measured again" in revision.derived.growth_note
    assert list(map(site.get_current_revision, earlier_visits)) == earlier_revisions
    site.apply_command("amend", site.list_jobs()[-1].id, "--height-cm", 170)
    assert site.get_current_revision(images).growth == revision.growth


def test_prior_that_arrives_after_upgrade_gives_growth_to_a_study_of_the_old_model(site, upgraded_pipeline):
    later_images = send_visit(site, 2026)
    stored_revision = site.get_current_revision(later_images)
    site.worker.pipeline = upgraded_pipeline

    send_visit(site, 2022)

    revision = site.get_current_revision(later_images)
    assert [point.is_remeasured for point in revision.growth.points] == [False, True]
    assert revision.measurement.organs == stored_revision.measurement.organs
    assert [job.kind for job in site.list_jobs()] == ["measure", "measure", "update"]


def test_study_without_preview_is_compared_by_its_own_model(site, upgraded_pipeline):
    send_visit(site, 2022)
    next(site.root.rglob(PREVIEW_FILE)).unlink()
    expected_tkv_ml = site.get_current_revision(send_visit(site, 2026, "CONTROL")).measurement.tkv_ml
    site.worker.pipeline = upgraded_pipeline

    points = site.get_current_revision(send_visit(site, 2026)).growth.points

    assert [point.is_remeasured for point in points] == [False, True]
    assert points[1].tkv_ml == pytest.approx(expected_tkv_ml)


@pytest.mark.parametrize("limit_name", ["MAX_MODEL_DIFFERENCE", "MAX_PREVIEW_ERROR"])
def test_study_that_fails_a_check_is_left_out_with_a_note(site, upgraded_pipeline, monkeypatch, limit_name):
    send_visit(site, 2022)
    monkeypatch.setattr(remeasurement, limit_name, 0)
    monkeypatch.setattr(remeasurement, "list_model_directories", lambda _: [])  # the earlier model is gone
    site.worker.pipeline = upgraded_pipeline

    revision = site.get_current_revision(send_visit(site, 2026))

    assert (revision.growth, [job.kind for job in site.list_jobs()]) == (None, ["measure", "measure"])
    assert "could not be measured again" in revision.derived.growth_note


def test_signed_masks_stay_when_a_late_series_arrives_after_upgrade(site, upgraded_pipeline):
    signed_revision = sign_report(site, images := send_visit(site, 2022))
    site.worker.pipeline = upgraded_pipeline
    late_images = set_attributes(deepcopy(images[:2]), SeriesInstanceUID=generate_uid(), SeriesNumber=99)

    (job,) = site.send_datasets([set_attributes([image], SOPInstanceUID=generate_uid())[0] for image in late_images])

    assert (job.reason_code, site.get_current_revision(images)) == ("reviewed", signed_revision)
    site.apply_command("reprocess", job.id)
    assert "next" in site.get_current_revision(images).measurement.series[0].model


@pytest.mark.parametrize("series_name", ["ct_ge_portal", "ct_siemens_unenhanced", "mr_philips_t2spir"])
def test_preview_of_a_real_series_gives_its_tkv_within_half_a_percent(site, series_name):
    images = read_sorted_images(get_test_data_path(f"series/{series_name}"))
    site.send_datasets(images)
    measurement = site.get_current_revision(images).measurement
    (series,) = measurement.series
    profile = next(item for item in site.worker.pipeline.profiles if item.name == series.profile)
    result = SeriesResult.load(series, site.data_directory.results_directory)

    reader = result.preview.create_slice_reader(result.masks.grid, measurement.modality)
    volumes_ml = remeasurement.measure_kidneys(reader, profile, site.worker.pipeline)

    assert sum(volumes_ml.values()) == pytest.approx(measurement.tkv_ml, rel=0.005)
