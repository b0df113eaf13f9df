"""Decides for each organ whether a new measurement replaces the stored one, and which series it comes from."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from node.core.anatomy import KIDNEYS, ORGANS, StructureKey
from node.core.findings import Refusal, RefusalCode
from node.pipeline.composition import compose_series, inherit_review
from node.pipeline.publishing import has_rejected_images
from node.pipeline.tasks import MeasurementTask
from node.results.record import SeriesResult

# The organs of a group come from one series, so that TKV is never a sum over two acquisitions.
ORGAN_GROUPS = [KIDNEYS, *((organ,) for organ in ORGANS if organ not in KIDNEYS)]
UNCHANGED = Refusal(RefusalCode.UNCHANGED, "The result that was sent is still current. No action is needed.")
REVIEWED = Refusal(
    RefusalCode.REVIEWED,
    "A person has reviewed this study's masks, so they stay. To replace them, reprocess the job and ask for the "
    "correction to be replaced.",
)
FEWER_IMAGES = Refusal(
    RefusalCode.FEWER_IMAGES,
    "The result that was sent came from images that are no longer all stored, so it stays. To replace it, send the "
    "whole study again.",
)


def get_series_uid(result: SeriesResult) -> str:
    """Return the UID of the source series of `result`."""
    return result.measurement.series.uid


@dataclass(frozen=True)
class Supersession:
    """The stored results of one history, and the rules by which new results compete with them."""

    stored_results: Sequence[SeriesResult]
    task: MeasurementTask
    available_instance_uids: Set[str]  # the study's images that retention has not deleted
    profile_names: Sequence[str]  # in the order in which profiles claim an organ
    models_by_profile: Mapping[str, str]  # of the new results

    def find_stored(self, result: SeriesResult) -> SeriesResult | None:
        """Return the stored result of the series of `result`, unless the archive has rejected its images."""
        return next(
            (
                stored
                for stored in self.stored_results
                if get_series_uid(stored) == get_series_uid(result) and not has_rejected_images(stored, self.task)
            ),
            None,
        )

    def keep_review(self, result: SeriesResult) -> SeriesResult:
        """Return the new `result` with a person's verdict on its masks, which a changed header does not void."""
        stored = None if self.task.replace_correction else self.find_stored(result)
        return inherit_review(result, stored) if stored else result

    def find_objection(self, result: SeriesResult) -> Refusal | None:
        """Return why the new `result` may not replace the stored result of its own series."""
        if not (stored := self.find_stored(result)):
            return None
        if len(result.source.slices) < len(stored.source.slices):
            return REVIEWED if self._list_protected_organs(stored) else FEWER_IMAGES
        protected_organs = self._list_protected_organs(stored)
        if not protected_organs or self._is_repetition(result, stored):
            return None
        gained_organs = _list_reportable_organs(result) - _list_reportable_organs(stored) - protected_organs
        has_new_header = any(
            getattr(result.measurement, name) != getattr(stored.measurement, name) for name in ("header", "series")
        )
        try:
            compose_series(dict.fromkeys(result.measurement.organs, result) | dict.fromkeys(protected_organs, stored))
        except Refusal:
            return REVIEWED
        return None if gained_organs or has_new_header else REVIEWED

    def select_sources(self, new_results: Sequence[SeriesResult]) -> dict[StructureKey, SeriesResult]:
        """Return the result from which each organ comes. `new_results` are in the order of the routing's ranking."""
        sources = {}
        for group in ORGAN_GROUPS:
            contenders = [
                result
                for result in (*new_results, *self.stored_results)
                if result.measurement.organs.keys() & set(group)
            ]
            contenders.sort(key=lambda result: self._get_rank(result, group, new_results), reverse=True)
            for organ in group:
                seekers = [result for result in contenders if organ in result.measurement.organs]
                protected = [result for result in seekers if organ in self._list_protected_organs(result)]
                if source := next(iter(protected or seekers), None):
                    stored = self.find_stored(source)
                    is_repeated = stored and organ in stored.measurement.organs and self._is_repetition(source, stored)
                    sources[organ] = stored if stored and is_repeated else source
        return sources

    def explain_loss(self, result: SeriesResult, sources: Mapping[StructureKey, SeriesResult]) -> Refusal | None:
        """Return why a stored result was kept instead of the new `result`, if that is why `result` is unused."""
        winners = [sources[organ] for organ in result.measurement.organs if sources.get(organ) in self.stored_results]
        if any(get_series_uid(winner) == get_series_uid(result) for winner in winners):
            return UNCHANGED
        if any(map(self._list_protected_organs, winners)):
            return REVIEWED
        return None if all(map(self._is_available, winners)) else FEWER_IMAGES

    def _list_protected_organs(self, result: SeriesResult) -> set[StructureKey]:
        """Return the organs of `result` that hold a person's work, which this task may not replace."""
        if self.task.replace_correction or has_rejected_images(result, self.task):
            return set()
        series = result.measurement
        # A new model would replace, at the next image of the study, a mask that a person has accepted or signed.
        if not self.task.force and self.models_by_profile.get(series.profile, series.model) != series.model:
            return series.edited_organs | series.accepted_organs
        return series.edited_organs

    def _is_repetition(self, result: SeriesResult, stored: SeriesResult) -> bool:
        return result.measurement.fingerprint == stored.measurement.fingerprint and not self.task.force

    def _is_available(self, result: SeriesResult) -> bool:
        return all(reference.sop_instance in self.available_instance_uids for reference in result.source.slices)

    def _get_rank(
        self, result: SeriesResult, group: Sequence[StructureKey], new_results: Sequence[SeriesResult]
    ) -> tuple[object, ...]:
        series, is_stored = result.measurement, result in self.stored_results
        is_remeasured = is_stored and get_series_uid(result) in map(get_series_uid, new_results)
        # The routing has ranked a stored result against the new ones only if all of its images are still here.
        is_unranked = (
            is_stored
            and not is_remeasured
            and (not self._is_available(result) or bool(self._list_protected_organs(result)))
        )
        profile_index = (
            self.profile_names.index(series.profile)
            if series.profile in self.profile_names
            else len(self.profile_names)
        )
        reportable = _list_reportable_organs(result)
        return (
            not has_rejected_images(result, self.task),
            not is_stored and series.series.uid == self.task.series_uid,
            series.is_chosen and not self.task.replace_correction,
            not is_stored or is_unranked,
            len(reportable & set(group)),
            any(series.organs[organ].segmented_ml for organ in group if organ in series.organs),
            -profile_index,
            is_unranked,
            reportable >= set(KIDNEYS),
            len(reportable),
            -sum(series.organs[organ].has_low_confidence for organ in reportable),
        )


def _list_reportable_organs(result: SeriesResult) -> set[StructureKey]:
    return {organ for organ in result.measurement.organs if result.measurement.get_volume_ml(organ)}
