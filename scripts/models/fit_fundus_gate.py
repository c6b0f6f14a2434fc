"""Fit the fundus gate to graders' verdicts:  python scripts/models/fit_fundus_gate.py DATA

DATA holds the public sets. This prints the constants of `demur.anatomy.fundus.quality`, and the share of each kind of
photograph that the gate turns away, each judged by a fit that left it out.

The graders' photographs all come from one programme. So training photographs of other cameras, which nobody rated,
count a little as good ones. Otherwise the gate would learn to turn away whatever is softer than that programme's.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from demur.anatomy.fundus import quality
from demur.anatomy.fundus.locator import fields_of_view, find_retina
from demur.evaluation.intervals import exact_interval
from demur.imaging import read_image
from demur.system.console import track

UNRATED = {"odir": 300, "idrid": 80, "origa": 60, "aptos": 60, "hygd": 60}
WEIGHTS = {"reject": 2.0, "good": 1.0, "usable": 0.0, "odir": 0.15}  # and 0.3 for the other cameras
LOG_ODDS = -1.1  # a wrong "nothing found" costs more than a second photograph


def photographs(data: Path) -> pd.DataFrame:
    rated = pd.read_csv(data / "fundus_quality" / "quality.csv")
    parts = [pd.DataFrame({"path": [data / "fundus_quality" / name for name in rated.image], "kind": rated.quality})]
    for site, number in UNRATED.items():
        names = pd.read_csv(data / f"fundus_{site}" / "labels.csv").query("split == 'train'").image
        paths = [data / f"fundus_{site}" / name for name in names.sample(number, random_state=0)]
        parts.append(pd.DataFrame({"path": paths, "kind": site}))
    return pd.concat(parts, ignore_index=True)


def measure(path: Path) -> dict[str, float]:
    """Whether the gate's fixed limits turn it away, and its visibility if it shows a retina."""
    picture = read_image(path)
    (region,) = find_retina(picture)
    if region.empty:
        return {"faulty": True}
    x1, y1, x2, y2 = map(int, region.box)
    pixels = picture.pixels[y1:y2, x1:x2]
    return {"faulty": not region.gradable} | quality.visibility(pixels, fields_of_view(pixels.max(2))[0])._asdict()


def main(data: Path) -> None:
    quality.MOST_OBSCURED = np.inf
    table = photographs(data)
    table = table.join(pd.DataFrame([measure(path) for path in track(table.path, "Measuring", len(table))]))
    known = table.dropna()
    measures, rejected = known[list(quality.Visibility._fields)], known.kind == "reject"
    weights = {"logisticregression__sample_weight": known.kind.map(WEIGHTS).fillna(0.3)}
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.5)).fit(measures, rejected, **weights)

    slopes, usual = model[1].coef_[0] / model[0].scale_, measures[known.kind == "good"].median()
    print(f"USUAL = Visibility{tuple(usual.round(3).tolist())}")
    print(f"WEIGHTS = Visibility{tuple(slopes.round(2).tolist())}")
    print(f"MOST_OBSCURED = {LOG_ODDS - model.decision_function(usual.to_frame().T)[0]:.2f}")

    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    odds = cross_val_predict(model, measures, rejected, cv=folds, params=weights, method="decision_function")
    table["ungradable"] = table.faulty | table.index.isin(known.index[odds > LOG_ODDS])
    for kind, rows in table.groupby("kind").ungradable:
        share = exact_interval(rows.mean(), len(rows))
        print(f"{kind}: {rows.sum()} of {len(rows)}, {share.value:.0%} ({share.low:.0%} to {share.high:.0%})")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
