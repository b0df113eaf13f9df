import csv
import re
from dataclasses import replace
from statistics import fmean

import pytest

from benchmarks.corruptions import FILL_PERCENTILES, remove_kidney
from node.core.anatomy import KIDNEYS, STRUCTURES
from node.datasets.cases import list_cases, read_case
from node.evaluation.evaluator import score_model, segment_case, select_profile
from node.evaluation.report import get_organ_type, summarize_scores
from tests.support.datasets import create_phantom_case, write_case_index, write_nifti, write_phantom_cases
from tests.support.dicom_factories import create_phantom_images, save_datasets
from tests.support.external_dependencies import get_test_data_path, run_node_command
from tests.support.seg_editing import create_viewer_seg

# The mean Dice coefficients of the initial weights, by (model, group).
BASELINE_DICE = {
    ("vnet", "CT"): {"liver": 0.959, "kidney": 0.937},
    ("vnet", "MR T1"): {"liver": 0.939, "kidney": 0.746},
    ("vnet", "MR T2"): {"liver": 0.942, "kidney": 0.765},
    ("vnet", "simulated polycystic CT"): {"liver": 0.958, "kidney": 0.946},
    ("vnet", "simulated polycystic T2"): {"liver": 0.942, "kidney": 0.775},
    ("vnet", "simulated hepatobiliary"): {"liver": 0.967, "kidney": 0.950},
    ("livernet", "MR T1"): {"liver": 0.939},
    ("livernet", "simulated hepatobiliary"): {"liver": 0.962},
}


def run_evaluate_command(cases_directory, output_directory, *options):
    """Run `node evaluate`, and return the rows of scores.csv by (case, organ)."""
    process = run_node_command("evaluate", cases_directory, "--out", output_directory, *options)
    assert process.returncode == 0, process.stderr
    with (output_directory / "scores.csv").open() as file:
        return {(row["case"], row["organ"]): row for row in csv.DictReader(file)}


def test_nifti_and_dicom_cases_have_equal_scores_and_report_is_self_contained(tmp_path, phantom_volume):
    grid, values, labels = create_phantom_case(matrix_size=128)
    write_nifti(tmp_path / "nifti_image.nii.gz", grid, values.round())
    write_nifti(tmp_path / "nifti_label.nii.gz", grid, labels)
    save_datasets(images := create_phantom_images(), tmp_path / "dicom_image")
    create_viewer_seg(phantom_volume[2], images).save_as(tmp_path / "dicom_label.dcm")
    write_case_index(tmp_path, ["nifti", "dicom"], group="<script>$")
    rows = run_evaluate_command(tmp_path, tmp_path / "output")
    for organ in ("liver", "right_kidney", "left_kidney", "merged"):
        assert float(rows["nifti", organ]["dice"]) == pytest.approx(float(rows["dicom", organ]["dice"]), abs=1e-3)
        assert float(rows["nifti", organ]["dice"]) > 0.9
    html = (tmp_path / "output/report.html").read_text()
    assert {url[:15] for url in re.findall(r'(?:src|href)="([^"]*)"', html)} == {"data:image/png;"}
    assert "<script>" not in html


def test_second_reader_is_scored_on_annotated_organs_only(tmp_path):
    first_reader = write_phantom_cases(tmp_path / "first", [1], labelled=[1, 2])
    second_reader = write_phantom_cases(tmp_path / "second", [1.1])
    rows = run_evaluate_command(first_reader, tmp_path / "output", "--against", second_reader)
    errors = {organ: float(row["volume_error_percent"]) for (_, organ), row in rows.items()}
    assert errors == {"liver": 0, "right_kidney": pytest.approx(100 * (1.1**3 - 1), abs=2)}
    kidney_row = rows["phantom_0", "right_kidney"]
    assert float(kidney_row["reference_offset_mm"]) == pytest.approx(0, abs=0.2)
    assert float(kidney_row["found_offset_mm"]) > 1


def list_validation_cases():
    return [case for split in ("validation", "simulated") for case in list_cases(get_test_data_path(f"scans/{split}"))]


def get_validation_case(name):
    (case,) = (case for case in list_validation_cases() if case.name == name)
    return case


@pytest.mark.parametrize(("model_name", "group"), BASELINE_DICE)
def test_mean_dice_is_not_below_baseline(model_name, group, pipeline):
    cases = [case for case in list_validation_cases() if case.group == group]
    scores = [score for case in cases for score in score_model(case, pipeline, model_name).scores]
    for organ_type, baseline in BASELINE_DICE[model_name, group].items():
        assert fmean(score.metrics.dice for score in scores if get_organ_type(score) == organ_type) >= baseline - 0.005


@pytest.mark.parametrize("fill_name", FILL_PERCENTILES)
@pytest.mark.parametrize("kidney", KIDNEYS)
def test_removed_kidney_is_missing_or_flagged(kidney, fill_name, pipeline):
    case = get_validation_case("btcv_0029")
    volume = read_case(case)
    volume = replace(volume, values=remove_kidney(volume, kidney, fill_name))
    assessment = segment_case(volume, "CT", pipeline, select_profile(case, pipeline, None))
    flags = {(flag.code, flag.organ) for flag in assessment.flags}
    assert kidney not in assessment.masks or ("low_confidence", kidney) in flags


@pytest.mark.parametrize("sequence", ["t2spir", "t1in", "t1out"])
def test_extrarenal_cyst_is_not_segmented_as_kidney(sequence, pipeline):
    case = get_validation_case(f"chaos_36_{sequence}")
    volume = read_case(case)
    assessment = segment_case(volume, "MR", pipeline, select_profile(case, pipeline, "vnet"))
    for kidney in KIDNEYS:
        prediction = assessment.masks[kidney].to_dense(volume.grid)
        assert (volume.labels[prediction] == STRUCTURES[kidney].label).mean() > 0.8
        assert assessment.statistics[kidney].dropped_ml < 5


@pytest.mark.parametrize("case_name", ["btcv_0036", "lits_005", "lits_018", "lits_050"])
def test_anteroposterior_flip_flags_every_organ(case_name, pipeline):
    case = get_validation_case(case_name)
    volume = read_case(case)
    volume = replace(volume, values=volume.values[:, ::-1].copy())
    assessment = segment_case(volume, "CT", pipeline, select_profile(case, pipeline, None))
    assert {flag.organ for flag in assessment.flags if flag.code == "low_confidence"} == assessment.masks.keys()


def test_kidney_volume_bias_on_t2_is_within_five_percent(pipeline):
    cases = [case for case in list_validation_cases() if case.group == "MR T2"]
    scores = [score for case in cases for score in score_model(case, pipeline, None).scores]
    assert abs(fmean(score.metrics.volume_error_percent for score in scores if get_organ_type(score) == "kidney")) <= 5


def test_ct_masks_lie_on_the_image_edge_and_match_calibrated_labels(pipeline):
    cases = [case for case in list_validation_cases() if case.group == "CT"]
    scores = [score for case in cases for score in score_model(case, pipeline, None, use_calibrated_labels=True).scores]
    for organ_type, max_error_percent in (("liver", 2), ("kidney", 3)):
        agreement = summarize_scores(scores)["CT", organ_type]
        assert abs(agreement.predicted_offset_mm) <= 0.2
        assert abs(agreement.signed_error_percent) <= max_error_percent
