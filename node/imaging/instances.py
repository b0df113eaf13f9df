"""Reads the headers of DICOM files without loading their pixel data."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.tag import BaseTag
from pydicom.uid import UID
from pydicom.valuerep import STANDARD_VR

from node.imaging.attributes import get_text
from node.imaging.header_limits import MAX_HEADER_ITEMS, MIN_ELEMENT_BYTES, find_exceeded_limit

DEFER_SIZE_BYTES = 4096
MAX_INFLATED_BYTES = 512 << 20
SERIES_UID_TAG, PIXEL_DATA_TAG = 0x0020000E, 0x7FE00010
SEGMENTATION_CLASSES = {uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7"}  # the second is Label Map


class InvalidDicomFileError(Exception):
    """A file is unreadable, not DICOM, or has a corrupt header. Callers prefix the message with the file name."""


class HeaderTooLargeError(InvalidDicomFileError):
    """A file exceeds a limit that bounds the memory needed to parse it."""


@dataclass(frozen=True, eq=False)
class Instance:
    """The DICOM file at `path` and its parsed `header`."""

    path: Path
    header: Dataset

    @cached_property
    def uid(self) -> str:
        """The SOPInstanceUID."""
        return get_text(self.header, "SOPInstanceUID")

    @cached_property
    def sop_class(self) -> str:
        """The SOPClassUID or, if that is empty, the MediaStorageSOPClassUID."""
        return get_text(self.header, "SOPClassUID") or get_text(self.header.file_meta, "MediaStorageSOPClassUID")

    @cached_property
    def series_uid(self) -> str:
        """The SeriesInstanceUID."""
        return get_text(self.header, "SeriesInstanceUID")

    @cached_property
    def study_uid(self) -> str:
        """The StudyInstanceUID."""
        return get_text(self.header, "StudyInstanceUID")

    @property
    def patient_id(self) -> str:
        """The PatientID."""
        return get_text(self.header, "PatientID")

    @property
    def is_segmentation(self) -> bool:
        """Whether the SOP class is Segmentation, Label Map Segmentation or RT Structure Set."""
        return self.sop_class in SEGMENTATION_CLASSES or self.is_structure_set

    @property
    def is_structure_set(self) -> bool:
        """Whether the SOP class is RT Structure Set."""
        return self.sop_class == uid.RTStructureSetStorage

    @property
    def is_image(self) -> bool:
        """Whether the SOP class is an image class. If the class is private or missing, Modality decides."""
        sop_class = UID(self.sop_class)
        if sop_class.name != self.sop_class:
            return "Image Storage" in sop_class.name
        return get_text(self.header, "Modality").upper() in ("CT", "MR") and "ImageType" in self.header

    @property
    def transfer_syntax(self) -> UID:
        """The TransferSyntaxUID or, for a data set without file meta information, the syntax of its VR encoding."""
        declared_syntax = get_text(self.header.file_meta, "TransferSyntaxUID")
        is_implicit, _ = self.header.original_encoding
        return UID(declared_syntax or (uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian))


def read_instance_uids(path: Path) -> Instance:
    """Read the header at `path` up to SeriesInstanceUID, which is sufficient to group files into studies."""
    return _read_header(path, SERIES_UID_TAG)


def read_instance(path: Path) -> Instance:
    """Read the complete header at `path`. PixelData is deferred: only its file offset is recorded."""
    return _read_header(path, PIXEL_DATA_TAG)


def read_series(paths: Iterable[Path]) -> dict[str, list[Instance]]:
    """Read the images among `paths`, grouped by series UID. Of files with equal SOPInstanceUID, the last is used."""
    series: dict[str, dict[str, Instance]] = defaultdict(dict)
    for path in paths:
        with suppress(InvalidDicomFileError):  # the code that listed `path` has reported it; the stack has a gap there
            if (instance := read_instance(path)).is_image:
                series[instance.series_uid][instance.uid] = instance
    return {series_uid: list(instances.values()) for series_uid, instances in series.items()}


def _read_header(path: Path, last_tag: int) -> Instance:
    def is_after_last_tag(tag: BaseTag, _vr: str | None, _length: int) -> bool:
        return int(tag) > last_tag

    try:
        _check_header_size(path)
        with path.open("rb") as file:
            header = read_partial(file, is_after_last_tag, DEFER_SIZE_BYTES, force=True)
    except InvalidDicomFileError:
        raise
    except Exception as error:  # pydicom raises many exception types on corrupt input
        os_message = error.strerror if isinstance(error, OSError) else None
        message = f"cannot be read: {os_message}" if os_message else "is not DICOM, or is corrupt"
        raise InvalidDicomFileError(message) from error
    if header.buffer is not None:  # a deflated file: load the deferred elements, then release the inflated buffer
        for tag in header.keys() - {PIXEL_DATA_TAG}:
            header.get_item(tag)
        header.buffer = None
    return Instance(path, header)


def _check_header_size(path: Path) -> None:
    """Enforce the limits on `path` before pydicom parses it, which it does in memory and with no limit."""
    with path.open("rb") as file:
        may_be_deflated = uid.DeflatedExplicitVRLittleEndian.encode() in file.read(DEFER_SIZE_BYTES)
        if not may_be_deflated and path.stat().st_size <= MIN_ELEMENT_BYTES * MAX_HEADER_ITEMS:
            return
        file.seek(0)
        read_preamble(file, force=True)
        file_meta = read_dataset(file, False, True, stop_when=lambda tag, _vr, _length: tag.group != 2)
        syntax, offset = file_meta.get("TransferSyntaxUID"), file.tell()
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            limit = find_exceeded_limit(_inflate_dataset(file), 0, is_implicit=False, is_little_endian=True)
        else:
            with mmap(file.fileno(), 0, access=ACCESS_READ) as data:
                # As in pydicom, the first element decides, since a file may declare the wrong syntax.
                is_implicit = data[offset + 4 : offset + 6].decode("latin-1") not in STANDARD_VR
                limit = find_exceeded_limit(data, offset, is_implicit, syntax != uid.ExplicitVRBigEndian)
    if limit:
        raise HeaderTooLargeError(f"has more than {limit}")


def _inflate_dataset(file: BinaryIO) -> bytes:
    decompressor, inflated = zlib.decompressobj(-zlib.MAX_WBITS), BytesIO()
    while chunk := file.read(1 << 15):
        inflated.write(decompressor.decompress(chunk))
        if inflated.tell() > MAX_INFLATED_BYTES:
            raise HeaderTooLargeError(f"inflates to more than {MAX_INFLATED_BYTES >> 20} MB")
    return inflated.getvalue()
