"""A report of the ledger as the worklist page takes it. Until its blind read, nothing of its answer is in it."""

from typing import Any

import pandas as pd
from sqlalchemy.orm import Session

from demur.apps.display import questions, shown_studies
from demur.results.table import tidy
from demur.results.wording import VERDICTS, Tone
from demur.site.exporting import BOX_COLUMNS
from demur.site.folder import Site
from demur.site.reads import BLIND, asked, reads_of
from demur.site.schema import Answer, Report
from demur.site.states import calibration_of, day_and_time
from demur.uncertainty.decision import HERE, VOID

RECALLED = "An alarm put this study back on the worklist: it was accepted while the promise may have been broken."


def entry(report: Report) -> dict[str, Any]:
    """For the list."""
    study = report.study
    name = " ".join(study.patient_name.replace("^", " ").split())
    facts = {
        "number": report.id,
        "title": name or study.patient or f"Study {study.id}",
        "detail": " · ".join(filter(None, [study.patient if name else "", study.accession, report.date])),
        "bundle": report.bundle,
        "to_read": report.to_read,
        "blind": report.shown_as == BLIND,
    }
    if facts["blind"]:
        return facts
    trusted = report.validated == HERE and not report.recalled
    tone: Tone = "quiet" if report.outcome == "clear" and not trusted else report.outcome  # type: ignore[assignment]
    return facts | {"tone": tone, "verdict": VERDICTS[tone], "findings": report.findings, "recalled": report.recalled}


def image_names(report: Report) -> dict[str, str]:
    """What the page calls each of the study's files."""
    paths = dict.fromkeys(answer.image for answer in report.answers)
    return {path: f"Image {number}" for number, path in enumerate(paths, start=1)}


def opened_study(session: Session, site: Site, report: Report) -> dict[str, Any]:
    """Its entry, what study_view.js shows of it, the form for each image, and the reads so far."""
    calibration, names = calibration_of(site.root, report.change), image_names(report)
    targets = [fitted.target for fitted in calibration.targets]
    reads = reads_of(session, report.study_id, report.bundle)
    view: dict[str, Any] = {"images": [{"image": name} for name in names.values()]}
    warnings = []
    if report.shown_as != BLIND:
        void = {"validated": VOID} if report.recalled else {}
        table = tidy(pd.DataFrame([answer.row | {"image": names[answer.image]} | void for answer in report.answers]))
        boxes = pd.DataFrame(
            [box | {"image": names[box["image"]]} for box in report.details["boxes"]], columns=BOX_COLUMNS
        )
        [view] = shown_studies(table, boxes, calibration)
        warnings = [RECALLED] * report.recalled + report.details["warnings"]
    return entry(report) | {
        "description": report.study.description,
        "view": view | {"key": str(report.id)},
        "warnings": warnings,
        "targets": [target | {"boxes": False} for target in questions(targets)],
        "forms": _forms(report, names, {target.name for target in targets}, was_read=bool(reads)),
        "reads": [{"reader": read.reader, "at": day_and_time(read.at), "blind": read.blind} for read in reads],
    }


def _forms(report: Report, names: dict[str, str], targets: set[str], was_read: bool) -> dict[str, list[dict[str, Any]]]:
    """By image, each instance to ask about: its side, its place if the image has several, and its labels so far."""
    places = {
        (box["image"], box["instance"]): [box[edge] for edge in ("x1", "y1", "x2", "y2")]
        for box in report.details["boxes"]
        if box["label"] not in targets
    }
    instances: dict[str, dict[int, list[Answer]]] = {}
    for answer in asked(report):
        instances.setdefault(answer.image, {}).setdefault(answer.instance, []).append(answer)
    return {
        names[image]: [
            {
                "instance": instance,
                "side": answers[0].side or ("" if len(own) == 1 else f"#{instance}"),
                "box": places.get((image, instance)) if len(own) > 1 else None,
                "labels": {
                    a.target: a.label for a in answers if a.label is not None or (was_read and not report.to_read)
                },
            }
            for instance, answers in own.items()
        ]
        for image, own in instances.items()
    }
