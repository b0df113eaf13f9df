"""Measures a study: routes its series, runs the networks, and issues a revision for each patient and modality."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from node.clinical.facts import FactValues
from node.clinical.identity import PatientIdentity
from node.clinical.measurement import Measurement
from node.core.anatomy import StructureKey
from node.core.findings import Refusal, RefusalCode
from node.imaging.attributes import get_study_date, get_text
from node.imaging.instances import Instance, read_series
from node.imaging.nifti import save_nifti
from node.imaging.patient_study_attributes import extract_patient_study_attributes
from node.imaging.references import SeriesSummary
from node.pipeline.composition import compose_series, discard_organ_mask
from node.pipeline.contrast_note import explain_missing_liver
from node.pipeline.liver_division import add_requested_segments
from node.pipeline.publishing import (
    REJECTED_IMAGES_REASON,
    Change,
    create_new_facts,
    has_rejected_images,
    issue_refusal_note,
    issue_revision,
)
from node.pipeline.remeasurement import add_remeasurements
from node.pipeline.runner import Pipeline
from node.pipeline.series_measurement import Attempt, measure_candidates
from node.pipeline.supersession import Supersession, get_series_uid
from node.pipeline.tasks import MeasurementTask
from node.results.outcome import Outcome, RefusedOutcome, list_outcomes
from node.results.record import SeriesResult
from node.results.revision import HistoryKey, Revision, RevisionKind
from node.routing.router import Candidate, route_study

MIXED_PATIENTS = Refusal(
    RefusalCode.MIXED_PATIENTS,
    "The images differ in patient ID, issuer or birth date. Correct that in the PACS, and send the series again.",
)


@dataclass(frozen=True)
class _Study:
    """The stored images of the task's study."""

    instances_by_series: Mapping[str, Sequence[Instance]]
    patient_keys: Mapping[str, str]  # by series UID; a series of several patients has none

    def create_refusal(self, series_uid: str, refusal: Refusal, **fields: object) -> RefusedOutcome:
        instance = self.instances_by_series[series_uid][0]
        return RefusedOutcome(
            SeriesSummary.from_instance(instance),
            refusal,
            self.patient_keys.get(series_uid),
            accession_number=get_text(instance.header, "AccessionNumber"),
            **fields,  # type: ignore[arg-type]
        )


def measure_study(task: MeasurementTask, pipeline: Pipeline) -> list[Outcome]:
    """Measure the best series of `task` for each profile of `pipeline`, and return a refusal for every other series."""
    study = _read_study(task)
    profiles = [profile for profile in pipeline.profiles if task.profile in (None, profile.name)]
    outcomes: dict[str, Outcome] = {}  # by series UID
    series_by_patient: dict[str, dict[str, Sequence[Instance]]] = defaultdict(dict)
    for series_uid, instances in study.instances_by_series.items():
        if series_uid in study.patient_keys:
            series_by_patient[study.patient_keys[series_uid]][series_uid] = instances
        else:
            outcomes[series_uid] = study.create_refusal(series_uid, MIXED_PATIENTS)

    # A history without a candidate is visited too, since the archive may have rejected its images.
    candidates: dict[HistoryKey, list[Candidate]] = {
        revision.history_key: [] for revision in task.revisions if task.rejected_instance_uids
    }
    for patient_key, series in series_by_patient.items():
        routed_candidates, refusals = route_study(series, profiles, bool(task.profile))
        for candidate in routed_candidates:
            if task.series_uid in (None, candidate.series_uid):
                key = HistoryKey(series[candidate.series_uid][0].study_uid, patient_key, candidate.profile.modality)
                candidates.setdefault(key, []).append(candidate)
        outcomes |= {series_uid: study.create_refusal(series_uid, refusal) for series_uid, refusal in refusals.items()}
    for key, history_candidates in sorted(candidates.items()):
        outcomes |= {
            outcome.series.uid: outcome for outcome in _measure_history(key, history_candidates, study, task, pipeline)
        }
    for patient_key, series in series_by_patient.items():
        mr_outcomes = [outcomes[uid] for uid in series if uid in outcomes and outcomes[uid].series.modality == "MR"]
        if mr_outcomes:
            key = HistoryKey(mr_outcomes[0].series.study_uid, patient_key, "MR")
            outcomes |= {
                note.series.uid: note for note in explain_missing_liver(key, series, mr_outcomes, profiles, task)
            }
    return sorted(outcomes.values(), key=lambda outcome: outcome.series.sort_key)


def _read_study(task: MeasurementTask) -> _Study:
    instances_by_series, patient_keys = {}, {}
    for series_uid, all_instances in read_series(task.files).items():
        if instances := [instance for instance in all_instances if instance.uid not in task.rejected_instance_uids]:
            instances_by_series[series_uid] = instances
            identity, *others = {PatientIdentity.from_header(instance.header) for instance in instances}
            if not others:
                patient_keys[series_uid] = identity.compute_key(instances[0].study_uid)
    return _Study(instances_by_series, patient_keys)


def _measure_history(
    key: HistoryKey, candidates: Sequence[Candidate], study: _Study, task: MeasurementTask, pipeline: Pipeline
) -> list[Outcome]:
    """Return the outcomes of `candidates`. Where a series has several, the last one counts."""
    parent = next(reversed(task.get_history(key)), None)
    available_uids = {instance.uid for instances in study.instances_by_series.values() for instance in instances}
    profile_names = [profile.name for profile in pipeline.profiles]
    stored_results = _load_stored_results(parent, study, task)

    attempts: list[Attempt] = []
    measured_organs: set[StructureKey] = set()
    for profile in pipeline.profiles:
        organs = [organ for organ in profile.organs if organ not in measured_organs]
        profile_candidates = [candidate for candidate in candidates if candidate.profile.name == profile.name]
        attempts += measure_candidates(profile_candidates, organs, task, pipeline)
        results = [attempt.result.measurement for attempt in attempts if attempt.result]
        measured_organs = {organ for series in results for organ in series.organs if series.get_volume_ml(organ)}

    models = {
        attempt.candidate.profile.name: attempt.result.measurement.model for attempt in attempts if attempt.result
    }
    rules = Supersession(stored_results, task, available_uids, profile_names, models)
    new_results = {
        attempt: rules.keep_review(_drop_absent_kidney(attempt.result, task.get_history(key)))
        for attempt in attempts
        if attempt.result
    }
    objections = {attempt: rules.find_objection(result) for attempt, result in new_results.items()}
    sources = rules.select_sources([result for attempt, result in new_results.items() if not objections[attempt]])
    revision = _issue_if_changed(key, sources, parent, rules, attempts, pipeline)

    refusals = {attempt.candidate: attempt.refusal for attempt in attempts} | {
        attempt.candidate: objections[attempt] or rules.explain_loss(result, sources)
        for attempt, result in new_results.items()
    }
    chosen = sorted({result.measurement.series.number or get_series_uid(result) for result in sources.values()})
    better_series = Refusal(
        RefusalCode.BETTER_SERIES,
        f"Series {' and '.join(chosen)} is a better match. To measure this series, submit it without the others.",
    )
    outcomes: list[Outcome] = [
        study.create_refusal(
            candidate.series_uid, refusals.get(candidate) or better_series, profile=candidate.profile.name
        )
        for candidate in sorted(candidates, key=lambda candidate: bool(refusals.get(candidate)))
    ]
    return [*outcomes, *_explain_failed_profiles(attempts, study, task), *(list_outcomes(revision) if revision else ())]


def _load_stored_results(parent: Revision | None, study: _Study, task: MeasurementTask) -> list[SeriesResult]:
    """Return the results of `parent` whose series still belong to its patient, and whose files are not lost."""
    if not parent:
        return []
    results = []
    default_key = None if parent.history_key in task.retired_histories else parent.history_key.patient_key
    for series in parent.measurement.series:
        if study.patient_keys.get(series.series.uid, default_key) == parent.history_key.patient_key:
            with suppress(Refusal):
                results.append(SeriesResult.load(series, task.results_directory))
    return results


def _drop_absent_kidney(result: SeriesResult, history: Sequence[Revision]) -> SeriesResult:
    """Discard what the network draws for an absent kidney, if a person has already discarded that mask in `history`.

    A kidney that only late images show has been seen by nobody, so it stays as a conflict with the patient's record.
    """
    if not history or not (kidney := history[-1].measurement.absent_kidney):
        return result
    was_discarded = any(
        revision.kind != RevisionKind.MEASUREMENT
        and (before := parent.measurement.organs.get(kidney))
        and (after := revision.measurement.organs.get(kidney))
        and before.segmented_ml
        and not after.segmented_ml
        for parent, revision in pairwise(history)
    )
    has_other_organs = len(result.masks.organs) > 1
    return (
        discard_organ_mask(result, kidney)
        if was_discarded and kidney in result.masks.organs and has_other_organs
        else result
    )


def _issue_if_changed(
    key: HistoryKey,
    sources: Mapping[StructureKey, SeriesResult],
    parent: Revision | None,
    rules: Supersession,
    attempts: Sequence[Attempt],
    pipeline: Pipeline,
) -> Revision | None:
    task = rules.task
    if not (results := add_requested_segments(compose_series(sources), parent, task, pipeline)):
        return None
    measurement = _describe_study(key, results, attempts, parent)
    added_facts = create_new_facts(task.facts.get(key.patient_key, FactValues()), measurement, task)
    is_newly_rejected = any(
        has_rejected_images(result, task) and result.measurement.withdrawal_reason != REJECTED_IMAGES_REASON
        for result in results
    )
    is_same = parent and all(result.measurement in parent.measurement.series for result in results)
    is_current = parent and key not in task.retired_histories and len(results) == len(parent.measurement.series)
    if is_same and is_current and not added_facts and not is_newly_rejected:
        return None
    description = "The archive rejected images." if is_newly_rejected else "The images were measured."
    change = Change(RevisionKind.MEASUREMENT, description, added_facts)
    measurement = add_remeasurements(measurement, attempts, task, pipeline)
    revision = issue_revision(measurement, results, parent, change, task, pipeline.config)
    directories = {series.series.uid: series.directory for series in revision.measurement.series}
    for result in results if task.write_nifti else ():
        stack = next(
            attempt.candidate.stack for attempt in attempts if attempt.result and attempt.result.source is result.source
        )
        save_nifti(stack, result.masks.organs, task.results_directory / directories[get_series_uid(result)])
    return revision


def _describe_study(
    key: HistoryKey, results: Sequence[SeriesResult], attempts: Sequence[Attempt], parent: Revision | None
) -> Measurement:
    series = [result.measurement for result in results]
    if parent and not attempts:
        return parent.measurement.model_copy(update={"series": series})
    header = attempts[0].candidate.stack.middle_frame.instance.header
    return Measurement(
        study_uid=key.study_uid,
        study_date=get_study_date(header),
        modality=key.modality,
        accession_number=get_text(header, "AccessionNumber"),
        identity=PatientIdentity.from_header(header),
        patient_name=get_text(header, "PatientName"),
        series=series,
    )


def _explain_failed_profiles(attempts: Sequence[Attempt], study: _Study, task: MeasurementTask) -> list[Outcome]:
    """Return a refusal with a note for the PACS for the first profile that took an abdomen and measured nothing."""
    measured_profiles = {attempt.candidate.profile.name for attempt in attempts if attempt.result}
    for attempt in attempts:
        profile_name, instance = attempt.candidate.profile.name, attempt.candidate.stack.middle_frame.instance
        if attempt.refusal and attempt.is_abdomen and profile_name not in measured_profiles:
            attributes = extract_patient_study_attributes(instance.header)
            note = issue_refusal_note(attempt.refusal, SeriesSummary.from_instance(instance), attributes, task)
            return [study.create_refusal(instance.series_uid, attempt.refusal, profile=profile_name, note=note)]
    return []
