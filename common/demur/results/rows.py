"""A target's decisions as columns of the results table."""

import numpy as np
import pandas as pd

from demur.results.naming import result_names
from demur.results.table import people
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import Decisions, validity


def answer_columns(decisions: Decisions) -> pd.DataFrame:
    """The columns from `status` to `prediction_name`."""
    predictions = decisions.predictions
    columns = {
        "status": decisions.status,
        "reason": decisions.reason,
        "prediction": decisions.prediction,
        **{f"p{k}": column for k, column in enumerate(decisions.probabilities.T)},
        "set": ["{" + ", ".join(map(str, np.flatnonzero(members))) + "}" for members in decisions.sets],
        "uncertainty": decisions.uncertainty,
        **{f"u_{name}": score for name, score in predictions.scores.items()},
    }
    if predictions.target.graded:
        columns["severity"] = predictions.severity
    columns["prediction_name"] = np.take(result_names(predictions.target), decisions.prediction)
    return pd.DataFrame(columns)


def with_validity(table: pd.DataFrame, calibration: Calibration, local: bool) -> tuple[pd.DataFrame, list[str]]:
    """The table with `validated`, `calibration`, and a `warning` on the rows that one concerns; and those warnings."""
    devices = table.device.to_numpy(str) if "device" in table else np.full(len(table), "")
    distances = table.u_distance.to_numpy(float) if "u_distance" in table else np.full(len(table), np.nan)
    if "gradable" in table:  # a few poor pictures are no sign of another site
        distances = np.where(table.gradable.fillna(1) == 1, distances, np.nan)
    validated, warnings = validity(calibration, local, devices, people(table), distances)
    table = table.drop(columns="warning", errors="ignore").assign(
        validated=validated, calibration=calibration.identifier
    )
    found = [str(warning) for warning in dict.fromkeys(warnings) if warning]
    return (table.assign(warning=warnings.astype(str)) if found else table), found
