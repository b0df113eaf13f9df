"""What the pipeline is asked to do. Tasks are sent to the worker process, so this module does not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from node.clinical.facts import FactValues
from node.core.settings import Settings
from node.results.patient_record import PatientRecord
from node.results.revision import HistoryKey, Revision


@dataclass(frozen=True)
class PipelineConfig:
    """The settings that affect a result."""

    device: str = "auto"
    profiles_dir: Path | None = None
    models_dir: Path | None = None
    keep_empty_frames: bool = False
    extra_outputs: tuple[str, ...] = ()  # the optional output types that any peer asks for

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Take the configuration from `settings`, with absolute paths."""
        profiles_dir, models_dir = (path and path.resolve() for path in (settings.profiles_dir, settings.models_dir))
        extra_outputs = tuple(sorted({name for peer in settings.peers for name in peer.extra_outputs}))
        return cls(settings.device, profiles_dir, models_dir, settings.keep_empty_frames, extra_outputs)


@dataclass(frozen=True, kw_only=True)
class Task:
    """A change to one study, with the stored state at the time when it is applied."""

    results_directory: Path  # every stored path is relative to this
    output_subdirectory: str = ""  # within `results_directory`; each series gets a result directory in it
    files: dict[Path, str] = field(default_factory=dict)  # the study's images, each with a stamp of its content
    revisions: list[Revision] = field(default_factory=list)  # of every history of the study, oldest first
    retired_histories: set[HistoryKey] = field(default_factory=set)  # their images have moved to another patient
    patients: dict[str, PatientRecord] = field(default_factory=dict)  # by patient key
    rejected_instance_uids: set[str] = field(default_factory=set)  # a result made from any of them is withdrawn
    author: str = ""

    def get_history(self, key: HistoryKey) -> list[Revision]:
        """Return the revisions of the history `key`, oldest first."""
        return [revision for revision in self.revisions if revision.history_key == key]

    def get_patient(self, patient_key: str) -> PatientRecord:
        """Return what is stored about the patient `patient_key`, which is nothing for a new one."""
        return self.patients.get(patient_key) or PatientRecord()


@dataclass(frozen=True, kw_only=True)
class MeasurementTask(Task):
    """Run the networks on `files`."""

    facts: dict[str, FactValues] = field(default_factory=dict)  # by patient key; recorded with the revision
    profile: str | None = None  # skip the routing rules, and use this profile
    series_uid: str | None = None  # measure this series alone; it replaces the current source of its organs
    force: bool = False  # issue a revision even if the inputs are unchanged
    replace_correction: bool = False
    write_nifti: bool = False
    liver_segments: bool = False  # also divide the liver, whatever the profile says


@dataclass(frozen=True, kw_only=True)
class CorrectionTask(Task):
    """Merge an edited SEG or RT Structure Set into the current revision."""

    seg_path: Path
    is_approved: bool = False  # a person has decided that it wins a conflict, or that it holds the whole organ


@dataclass(frozen=True, kw_only=True)
class AmendmentTask(Task):
    """Apply a person's statements to the current revision of `history_key`."""

    history_key: HistoryKey
    base_revision: int  # the revision that the person saw
    facts: FactValues = field(default_factory=FactValues)
    discard_kidney_mask: bool = False  # confirms `facts.absent_kidney` although a kidney is segmented there
    accept: bool = False
    liver_segments: bool = False  # divide the liver
    rejection_reason: str | None = None  # withdraws the result
    verifying_observer: str | None = None  # signs the result with this name; implies `accept`
    verifying_organization: str = ""
    requires_current_base: bool = False  # refuse if any revision follows `base_revision`


@dataclass(frozen=True, kw_only=True)
class RevertTask(Task):
    """Undo what the revision `revision_number` of `history_key` changed."""

    history_key: HistoryKey
    revision_number: int


@dataclass(frozen=True, kw_only=True)
class UpdateTask(Task):
    """Derive the facts and the growth of `history_key` again, after another study of the patient has changed."""

    history_key: HistoryKey
    is_rewrite: bool = False  # the current revision was never delivered, so replace it under its own number
