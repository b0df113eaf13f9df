"""The summary image and the refusal image. They are Secondary Captures, which every PACS can display."""

from collections.abc import Sequence

import highdicom as hd
import numpy as np
from PIL import Image
from pydicom import Dataset

from node.core.findings import Refusal
from node.reporting.measurement_panel import draw_measurement_panel
from node.reporting.sop_common import DEVICE_UID, build_common_arguments, close_frame_index
from node.reporting.text import DEVICE_DISCLAIMER
from node.reporting.text_panel import SCREEN_THEME, TextPanel
from node.reporting.views import VIEW_GAP, VIEW_SIZE
from node.results.outputs import OutputObject
from node.results.revision import Revision

PANEL_WIDTH = 560  # pixels
TEXT_IMAGE_WIDTH, TEXT_IMAGE_MIN_HEIGHT = 760, 360


def draw_summary_image(revision: Revision, views: Sequence[Image.Image]) -> Image.Image:
    """Draw `views` in two columns, beside the measurements of `revision`."""
    if not views:
        return draw_measurement_panel(revision, TEXT_IMAGE_WIDTH, SCREEN_THEME).to_image(TEXT_IMAGE_MIN_HEIGHT)
    return arrange_views(views, draw_measurement_panel(revision, PANEL_WIDTH, SCREEN_THEME))


def arrange_views(views: Sequence[Image.Image], panel: TextPanel) -> Image.Image:
    """Return `views` in two columns, beside `panel`, which is `PANEL_WIDTH` pixels wide."""
    cell_size = VIEW_SIZE + VIEW_GAP
    panel_image = panel.to_image(2 * cell_size)
    image = Image.new("RGB", (2 * cell_size + PANEL_WIDTH, panel_image.height))
    image.paste(panel_image, (2 * cell_size, 0))
    for index, view in enumerate(views):
        image.paste(view, (index % 2 * cell_size, index // 2 * cell_size))
    return image


def draw_refusal_image(refusal: Refusal, series_number: str) -> Image.Image:
    """Draw the message and code of `refusal` for the series `series_number`, which may be empty."""
    panel = TextPanel(TEXT_IMAGE_WIDTH)
    panel.draw_heading("Volumetry", "NO VOLUME", SCREEN_THEME.warning)
    panel.draw_separator()
    series_text = f"Series {series_number}" if series_number else "The series"
    panel.draw_paragraph(f"{series_text} could not be measured.", SCREEN_THEME.primary, 20)
    panel.draw_paragraph(refusal.message, SCREEN_THEME.warning, 18)
    footer = f"Reason: {refusal.code}. Any earlier volumetry of this study has not been updated. {DEVICE_DISCLAIMER}"
    panel.draw_paragraph(footer, SCREEN_THEME.secondary, 14)
    return panel.to_image(TEXT_IMAGE_MIN_HEIGHT)


def build_secondary_capture(
    image: Image.Image, uids: OutputObject, instance_number: int, series_description: str
) -> Dataset:
    """Encode the RGB `image` as the Secondary Capture `uids`, with `instance_number` and `series_description`."""
    capture = hd.sc.SCImage(
        np.asarray(image),
        photometric_interpretation="RGB",
        coordinate_system="PATIENT",
        study_instance_uid=DEVICE_UID,
        patient_orientation=("L", "P"),
        **build_common_arguments(uids, instance_number, series_description),
    )
    close_frame_index(capture)
    capture.PatientOrientation = []  # the pixels label their own edges, and a summary image has several planes
    capture.BodyPartExamined = "ABDOMEN"
    capture.BurnedInAnnotation = "NO"  # the pixels do not identify the patient
    return capture
