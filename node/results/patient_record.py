"""All that is stored about one patient, and what follows from it for each of their studies."""

from dataclasses import dataclass, field

from node.clinical.derived_measurements import compute_derived_measurements
from node.clinical.facts import Fact
from node.clinical.growth import Growth, compute_growth, list_series_of_mixed_models
from node.clinical.measurement import Measurement, SeriesMeasurement
from node.clinical.patient import resolve_patient
from node.results.revision import Revision


@dataclass(frozen=True)
class PatientRecord:
    """A patient's recorded facts, and the current revision of each of their histories."""

    facts: list[Fact] = field(default_factory=list)  # in the order of entry, without retracted ones
    current_revisions: list[Revision] = field(default_factory=list)

    def apply_fact_changes(self, added_facts: list[Fact], retracted_facts: list[Fact]) -> PatientRecord:
        """Return the record with `added_facts` and without `retracted_facts`."""
        retracted_ids = {fact.id for fact in retracted_facts}
        facts = [fact for fact in (*self.facts, *added_facts) if fact.id not in retracted_ids]
        return PatientRecord(facts, self.current_revisions)

    def apply_revision(self, revision: Revision) -> PatientRecord:
        """Return the record in which `revision` is current."""
        others = [other for other in self.current_revisions if other.history_key != revision.history_key]
        facts = self.apply_fact_changes(revision.added_facts, revision.retracted_facts).facts
        return PatientRecord(facts, [*others, revision])

    def resolve_measurement(self, measurement: Measurement) -> tuple[Measurement, Growth | None]:
        """Return `measurement` with the facts that apply to it, and its growth."""
        others = self._list_other_measurements(measurement)
        # A withdrawn study may be of somebody else, so its headers say nothing about this patient.
        visits = [other.visit for other in others if not all(series.withdrawal_reason for series in other.series)]
        resolved = measurement.model_copy(update={"patient": resolve_patient(measurement.visit, self.facts, visits)})
        return resolved, compute_growth(resolved, others)

    def list_series_of_mixed_models(self, measurement: Measurement) -> list[SeriesMeasurement]:
        """Return the series that could give `measurement` its growth, its own first, if their models differ."""
        resolved, _ = self.resolve_measurement(measurement)
        return list_series_of_mixed_models(resolved, self._list_other_measurements(measurement))

    def lacks_remeasurement(self, measurement: Measurement) -> bool:
        """Return whether a study that could give `measurement` its growth has yet to be measured with its model."""
        models = {item.fingerprint: item.model for item in measurement.remeasurements}
        all_series = self.list_series_of_mixed_models(measurement)
        return len({models.get(series.fingerprint, series.model) for series in all_series}) > 1

    def is_outdated(self, revision: Revision) -> bool:
        """Return whether a value, flag or growth point in `revision` would be different if it were issued now."""
        measurement, growth = self.resolve_measurement(revision.measurement)
        if measurement == revision.measurement and growth == revision.growth:
            return False
        stored_flags, flags = (
            {(flag.code, flag.organ) for flag in item.flags} for item in (revision.measurement, measurement)
        )
        stored_points, points = (item.points if item else [] for item in (revision.growth, growth))
        stored_values, values = (
            compute_derived_measurements(item, None) for item in (revision.measurement, measurement)
        )
        return (flags, points, values) != (stored_flags, stored_points, stored_values)

    def list_outdated_revisions(self) -> list[Revision]:
        """Return the current revisions that may need an update, oldest study first."""
        outdated = (
            revision
            for revision in self.current_revisions
            if self.is_outdated(revision) or self.lacks_remeasurement(revision.measurement)
        )
        return sorted(outdated, key=lambda revision: str(revision.measurement.study_date))

    def _list_other_measurements(self, measurement: Measurement) -> list[Measurement]:
        measurements = (revision.measurement for revision in self.current_revisions)
        return [other for other in measurements if other.study_uid != measurement.study_uid]
