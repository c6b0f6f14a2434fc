"""Studies that are built from a few rows, with no model."""

from demur.results.record import Validity, studies_of
from demur.results.table import BOX_COLUMNS, images_of
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.calibration import Calibration, ClearRule
from demur.uncertainty.predictions import LogitScaling
from demur.uncertainty.target_fitting import referring_all

IMPLANT = Target("implant", condition="an implant", in_clear=False)
FRACTURE = Target("fracture", condition="a fracture", boxes="own")
NO_ANSWER = {
    "status": "referred",
    "reason": "why",
    "prediction": None,
    "p0": None,
    "p1": None,
    "set": "",
    "gradable": 0,
}
TOO_POOR = {"status": "referred", "reason": "too dark", "gradable": 0, "familiar": 0}


def calibration_for(*targets, threshold=0.1, **rule):
    fitted = [referring_all(target, LogitScaling.unchanged(target.classes)) for target in targets]
    covers = [target.name for target in targets if target.in_clear]
    return Calibration(Promises(), fitted, ClearRule(covers, threshold=threshold, patients=100, **rule))


def row(p=0.02, **changes):
    status, reason = ("referred", "the model is not sure enough") if 0.03 < p < 0.9 else ("accepted", "")
    answer = {"status": status, "reason": reason, "prediction": int(p > 0.5), "p0": 1 - p, "p1": p, "set": "{0}"}
    flags = {"familiar": 1, "gradable": 1, "suits": 1, "uncertainty": min(p, 1 - p)}
    return {"instance": 0, "side": "", "target": "fracture", "study": "S", **answer, **flags, **changes}


def knee(grade, **changes):
    return row(target="kl", prediction=grade, **{f"p{k}": 0.96 if k == grade else 0.01 for k in range(5)}) | changes


def images(rows, calibration, boxes=()):
    named = [{"image": f"{number}.png", **each} for number, each in enumerate(rows)]
    return images_of(named, calibration, [dict(zip(BOX_COLUMNS, box, strict=True)) for box in boxes])


def studies(rows, calibration=None, boxes=(), validated="here"):
    calibration = calibration or calibration_for(FRACTURE)
    return studies_of(images(rows, calibration, boxes), calibration, lambda own: [Validity(validated)] * len(own))


def cards(study):
    return [card for image in study.images for card in study.cards(image)]
