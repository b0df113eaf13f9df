"""The UIDs and attributes that the generated objects have in common."""

from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

from pydicom import Dataset, uid
from pydicom.charset import default_encoding

from node import __version__
from node.clinical.measurement import SeriesMeasurement
from node.core.filesystem import open_atomic_writer
from node.imaging.patient_study_attributes import PatientStudyAttributes, set_attribute_unvalidated
from node.imaging.references import FrameReference
from node.reporting.text import WITHDRAWN, format_series_name, get_status_label, replace_control_characters
from node.results.outputs import OUTPUT_SOP_CLASS_UIDS, OutputObject, OutputType
from node.results.revision import Revision

MANUFACTURER = "volumetry-node"
DEVICE_UID = "2.25.184530978276109437625384907115403296613"
SERIES_NUMBERS = {  # sorted after acquired series
    OutputType.SUMMARY: 9001,
    OutputType.SEG: 9002,
    OutputType.SR: 9003,
    OutputType.OVERLAY: 9004,
    OutputType.PDF: 9005,
    OutputType.LIVER_SUMMARY: 9006,
    OutputType.LIVER_SEGMENTS: 9007,
}


def generate_uid() -> str:
    """Return a new UUID-derived UID under the root 2.25."""
    return uid.generate_uid(prefix=None)


def create_output_object(
    output_type: OutputType,
    directory: str,
    series_uid: str | None = None,
    source_series_uid: str | None = None,
    image_number: int | None = None,
) -> OutputObject:
    """Return new UIDs and a path in `directory` for an `output_type` object, in `series_uid` or a new series."""
    file_name = output_type.file_name if image_number is None else f"{output_type}-{image_number:04}.dcm"
    return OutputObject(
        type=output_type,
        path=str(PurePosixPath(directory, file_name)),
        sop_class=OUTPUT_SOP_CLASS_UIDS[output_type],
        sop_instance=generate_uid(),
        series_uid=series_uid or generate_uid(),
        source_series_uid=source_series_uid,
    )


def format_series_description(
    content_name: str, revision: Revision, series: SeriesMeasurement | None = None, status: str | None = None
) -> str:
    """Return the SeriesDescription for `content_name` of `revision`, or of its part `series`, with its or `status`.

    The revision and a withdrawal are first because viewers truncate. The modality tells apart two histories of a study.
    """
    status = status or get_status_label(revision, series)
    source = format_series_name(series) if series else revision.measurement.modality
    if WITHDRAWN in status:
        return f"Rev. {revision.number}: {status} volumetry {content_name}, {source}"
    prefix = f"Rev. {revision.number}: " if revision.number > 1 else ""
    return f"{prefix}Volumetry {content_name} ({status}), {source}"


def format_long_string(text: str) -> str:
    """Return `text` as a valid DICOM Long String: at most 64 characters, without backslashes or control characters."""
    return replace_control_characters(text).replace("\\", " ")[:64].strip()


def build_common_arguments(uids: OutputObject, instance_number: int, series_description: str) -> dict[str, Any]:
    """Return the keyword arguments that every highdicom constructor takes, for the object `uids`."""
    return {
        "series_instance_uid": uids.series_uid,
        "series_number": SERIES_NUMBERS[uids.type],
        "sop_instance_uid": uids.sop_instance,
        "instance_number": instance_number,
        "series_description": format_long_string(series_description),
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": MANUFACTURER,
        "software_versions": __version__,
        "device_serial_number": "1",
        "specific_character_set": "ISO_IR 192",
        "transfer_syntax_uid": uid.ExplicitVRLittleEndian,
    }


def create_placeholder_dataset(uids: OutputObject) -> Dataset:
    """Return a header with `uids` and no patient data that highdicom could reject or quote in a warning.

    `save_dataset` sets the real patient and study attributes.
    """
    return create_dataset(
        **dict.fromkeys(("PatientID", "PatientName", "PatientBirthDate", "PatientSex")),
        **dict.fromkeys(("AccessionNumber", "StudyID", "StudyDate", "StudyTime")),
        StudyInstanceUID=DEVICE_UID,
        SOPClassUID=uids.sop_class,
        SOPInstanceUID=uids.sop_instance,
        SeriesInstanceUID=uids.series_uid,
    )


def create_dataset(**attributes: object) -> Dataset:
    """Return a dataset with `attributes`, given by DICOM keyword. The values are not validated."""
    dataset = Dataset()
    # Otherwise the writer searches each item for ambiguous VRs again at every level of nesting.
    dataset.set_original_encoding(False, True, default_encoding)
    for keyword, value in attributes.items():
        set_attribute_unvalidated(dataset, keyword, value)
    return dataset


def create_instance_reference_items(frames: list[FrameReference]) -> list[Dataset]:
    """Return one sequence item for every distinct SOP instance in `frames`."""
    instances = dict.fromkeys((frame.sop_class, frame.sop_instance) for frame in frames)
    return [
        create_dataset(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=sop_instance)
        for sop_class, sop_instance in instances
    ]


def save_dataset(dataset: Dataset, attributes: PatientStudyAttributes, created_at: datetime, path: Path) -> None:
    """Set the patient and study `attributes` and the time `created_at` on `dataset`, and write it to `path` atomically.

    TimezoneOffsetFromUTC also applies to StudyTime, so the source's time zone is used where it is known.
    """
    offset = attributes.get("TimezoneOffsetFromUTC")
    local_time = created_at.astimezone(datetime.strptime(offset, "%z").tzinfo if offset else None)
    timestamps = {"TimezoneOffsetFromUTC": f"{local_time:%z}"}
    for prefix in ("Series", "Content", "InstanceCreation"):
        timestamps |= {f"{prefix}Date": f"{local_time:%Y%m%d}", f"{prefix}Time": f"{local_time:%H%M%S.%f}"}
    for keyword, value in (attributes | timestamps).items():
        set_attribute_unvalidated(dataset, keyword, value)
    with open_atomic_writer(path) as file:
        dataset.save_as(file, enforce_file_format=True)


def close_frame_index(image: Dataset) -> None:
    """Close the in-memory SQLite index that highdicom opens for each `image` that it builds, and never closes."""
    image._db_con.close()
