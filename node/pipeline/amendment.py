"""Revisions that change no mask by drawing: a person's statements, and updates after another study changed."""

from datetime import UTC, datetime

from node.clinical.measurement import OrganMeasurement, ReviewStatus
from node.clinical.patient import DISPLAY_NAMES
from node.core.anatomy import get_display_name
from node.core.findings import Refusal, RefusalCode
from node.pipeline.composition import REVIEW_FLAG_CODES, compose_series, discard_organ_mask, update_series
from node.pipeline.liver_division import divide_liver
from node.pipeline.liver_segments import update_segments
from node.pipeline.preconditions import check_amendment, get_current_revision, get_declared_absent_kidney
from node.pipeline.publishing import (
    Change,
    create_new_facts,
    issue_revision,
    load_organ_sources,
)
from node.pipeline.remeasurement import add_remeasurements
from node.pipeline.runner import Pipeline
from node.pipeline.tasks import AmendmentTask, UpdateTask
from node.results.record import SeriesResult
from node.results.revision import Revision, RevisionKind, Verification


def apply_amendment(task: AmendmentTask, pipeline: Pipeline) -> Revision:
    """Issue a revision with the statements of `task`, and with the liver segments if it asks `pipeline` for them."""
    current = check_amendment(task)
    measurement, sources = current.measurement, load_organ_sources(current, task)
    added_facts = create_new_facts(task.facts, measurement, task)
    statements = [f"recorded the {DISPLAY_NAMES[fact.name]}" for fact in added_facts]
    if (kidney := get_declared_absent_kidney(task, measurement)) and measurement.organs[kidney].segmented_ml:
        discarded = discard_organ_mask(sources[kidney], kidney)
        sources |= dict.fromkeys(discarded.measurement.organs, discarded)
        statements.append(f"discarded the mask of the {get_display_name(kidney)}")
    results = compose_series(sources)

    if task.accept or task.verifying_observer:
        accepted = list(map(_accept_series, results))
        if _were_segments_reported(task, current):
            accepted = [
                update_segments(result, is_accepted=True, reassigned_ml=0, unapplied_ml=0) for result in accepted
            ]
        if [result.measurement for result in accepted] != [result.measurement for result in results]:
            statements.append("accepted the masks")
        results = accepted
    if task.liver_segments:
        divided = [divide_liver(result, task, pipeline) for result in results]
        if divided != results:
            statements.append("requested the liver segments")
        results = divided
    if task.rejection_reason and not all(series.withdrawal_reason for series in measurement.series):
        results = [update_series(result, withdrawal_reason=task.rejection_reason) for result in results]
        statements.append("rejected the result")
    verification = None
    if task.verifying_observer and (statements or not current.verification):
        verification = Verification(
            observer_name=task.verifying_observer,
            organization=task.verifying_organization,
            verified_at=datetime.now(UTC),
        )
        statements.append("signed the report")
    if not statements:
        raise Refusal(RefusalCode.UNCHANGED, "The result already states this. No action is needed.")
    change = Change(
        RevisionKind.AMENDMENT, f"A person {', '.join(statements)}.", added_facts, verification=verification
    )
    return issue_revision(measurement, results, current, change, task, pipeline.config)


def apply_update(task: UpdateTask, pipeline: Pipeline) -> Revision:
    """Issue a revision with the facts and the growth that the patient's record gives now."""
    current = get_current_revision(task.history_key, task)
    measurement = add_remeasurements(current.measurement, [], task, pipeline)
    if not task.get_patient(measurement.patient_key).is_outdated(
        current.model_copy(update={"measurement": measurement})
    ):
        raise Refusal(RefusalCode.UNCHANGED, "The result is up to date. No action is needed.")
    if task.is_rewrite:
        change = Change(current.kind, current.description, current.added_facts)
    else:
        change = Change(RevisionKind.UPDATE, "The patient's facts or earlier studies have changed.")
    results = compose_series(load_organ_sources(current, task))
    return issue_revision(measurement, results, current, change, task, pipeline.config)


def _were_segments_reported(task: AmendmentTask, current: Revision) -> bool:
    """Return whether the person can have seen the liver segments. Nobody accepts withheld ones."""
    base_revisions = (item for item in task.get_history(task.history_key) if item.number == task.base_revision)
    return all(revision.derived.liver_parts for revision in (*base_revisions, current))


def _accept_series(result: SeriesResult) -> SeriesResult:
    return update_series(result, organs={key: _accept_organ(organ) for key, organ in result.measurement.organs.items()})


def _accept_organ(organ: OrganMeasurement) -> OrganMeasurement:
    if organ.segmented_ml is None:
        return organ
    organ = organ.model_copy(
        update={"findings": [flag for flag in organ.findings if flag.code not in REVIEW_FLAG_CODES]}
    )
    if organ.review == ReviewStatus.CORRECTED:
        return organ
    return organ.model_copy(update={"review": ReviewStatus.ACCEPTED, "automatic_ml": organ.volume_ml})
