"""One answer for a study that has several views of one part."""

import numpy as np
import pandas as pd

from demur.results.table import probability_columns, tidy
from demur.uncertainty.decision import ACCEPTED, REFERRED, REFUSED

_KEYS = ("patient", "study", "body_part", "side", "target")  # a table may number each patient's studies from 1


def by_study(table: pd.DataFrame) -> pd.DataFrame | None:
    """A row for each study, part, side and target; None unless some study has several views.

    The probabilities are the views' mean, as MURA's authors combine them, and the label is the highest. A study is
    accepted only if all of its views are, with one answer. A view that does not suit is left out. The
    promises are about images, and not about these rows.
    """
    if "study" not in table:
        return None
    rows = table[table.study != ""]
    rows = rows[rows.suits.fillna(1) == 1] if "suits" in rows else rows
    keys = [key for key in _KEYS if key in rows]
    groups = rows.groupby(keys, sort=False)
    views = groups.image.nunique()
    if not (views > 1).any():
        return None
    gradable = rows.gradable.fillna(1) == 1 if "gradable" in rows else pd.Series(True, rows.index)
    probabilities = (
        rows[probability_columns(rows)].where(gradable, axis=0).groupby([rows[key] for key in keys], sort=False).mean()
    )
    read = probabilities.notna().any(axis=1)
    prediction = pd.Series(probabilities.fillna(0).to_numpy().argmax(1), views.index).where(read)
    result = pd.DataFrame({"views": views.astype(str)})
    if {"status", "prediction"} <= set(rows):
        agreed = groups.prediction.nunique() == 1
        sure = agreed & (rows.status == ACCEPTED).groupby([rows[key] for key in keys], sort=False).all()
        refused = (rows.status == REFUSED).groupby([rows[key] for key in keys], sort=False).all()
        result["status"] = np.select([refused, sure], [REFUSED, ACCEPTED], REFERRED)
        prediction = groups.prediction.first().where(agreed & read, prediction)
    result = result.assign(prediction=prediction).join(probabilities)
    if "label" in rows:
        result["label"] = groups.label.max()
    return tidy(result.reset_index())
