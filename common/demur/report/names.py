"""What readers see for each metric and score, on a page or in a table of Markdown."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import stats

from demur.evaluation.intervals import Estimate
from demur.evaluation.labelled import BY_PATIENT

VALIDATED = {
    "here": "validated here, on the user's own labels",
    "elsewhere": "validated elsewhere, not on the user's own patients",
    "void": "not valid here, since the images differ from those that it was made on",
}

_NUMBERS = {
    "qwk": "Quadratic weighted kappa",
    "kappa": "Cohen's kappa",
    "f1": "F1",
    "macro_f1": "Macro F1",
    "macro_recall": "Macro recall",
    "mse": "Mean squared error of severity",
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "ece": "Expected calibration error",
    "nll": "Negative log-likelihood",
    "brier": "Brier score",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "positive_likelihood_ratio": "Positive likelihood ratio",
    "negative_likelihood_ratio": "Negative likelihood ratio",
    "aurc": "Area under the risk-coverage curve",
    "set_size": "Mean size of a set",
    "ap": "Average precision of the boxes",
    "ap_ill_only": "The same on ill images alone",
    "froc": "Mean recall at 1/8 to 2 false boxes an image",
    "box_iou": "Mean IoU of the true boxes",
    "box_auroc": "AUROC of the boxes' scores",
    "finding_f1": "F1 as the likeliest finding",
}
_SHARES = {
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "risk_at_90_coverage": "Error with the surest 90% kept",
    "coverage_at_5_risk": "Most that can be kept at 5% error",
    "set_coverage": "Sets that hold the truth",
    "accepted_share": "Accepted",
    "accepted_error": "Wrong among the accepted",
    "accepted_accuracy": "Accuracy among the accepted",
    "accepted_patient_share": "Patients with every answer accepted",
    "accepted_healthy_error": "Wrong among those accepted as healthy",
    "accepted_ill_error": "Wrong among those accepted as ill",
    "missed_share": "Ill but accepted as healthy",
    "operating_sensitivity": "Sensitivity at the operating point",
    "operating_specificity": "Specificity at the operating point",
    "ungradable_share": "Ungradable",
    "clear_share": "Patients who are clear",
    "healthy_clear_share": "Healthy patients who are clear",
    "ill_clear_share": "Ill patients who are clear",
    "clear_error": "Ill among those who are clear",
    "target_clear_share": "Patients with this disease who are clear",
    "accepted_outcome_share": "Patients whose outcome is accepted",
    "box_precision": "Boxes that are right",
    "box_recall": "True boxes that are found",
    "finding_accuracy": "Accuracy of the likeliest finding",
    "finding_precision": "Precision as the likeliest finding",
    "finding_recall": "Recall as the likeliest finding",
    "unfamiliar_share": "Unfamiliar",
    "reading_saved": "Reading saved",
}
_SCORES = {
    "error": "probability of error",
    "msp": "1 - maximum probability",
    "distance": "distance from training",
    "aleatoric": "aleatoric variance",
    "epistemic": "epistemic variance",
    "total": "total variance",
    "expected_entropy": "mean entropy",
    "mutual_information": "mutual information",
    "set_size": "size of the set",
}


def site_key(site: str, key: str) -> str:
    """The key of a metric within one site."""
    return f"site/{site}/{key}"


def without_site(key: str) -> str:
    return key.rpartition("/")[2]


def metric_name(key: str) -> str:
    if (plain := without_site(key)) != key:
        return f"{key.removeprefix('site/').removesuffix(f'/{plain}')}: {metric_name(plain)}"
    if key.endswith(BY_PATIENT):
        return f"{metric_name(key.removesuffix(BY_PATIENT))}, by patient"
    if key.startswith("set_coverage_"):
        return f"Sets that hold the truth when it is {key.rpartition('_')[2]}"
    if key.startswith("study_"):
        return f"{metric_name(key.removeprefix('study_'))}, by study"
    return _NUMBERS.get(key) or _SHARES[key]


def metric_text(key: str, estimate: Estimate) -> str:
    return format(estimate, ".3f" if without_site(key).removeprefix("study_") in _NUMBERS else ".1%")


def score_name(key: str) -> str:
    return _SCORES.get(key, key)


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "".join("| " + " | ".join(map(format, line)) + " |\n" for line in [header, ["---"] * len(header), *rows])


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(markdown(header, rows), flush=True)


def spread(values: Sequence[float] | np.ndarray, digits: int = 2) -> str:
    """The median of some rounds, with their range."""
    return f"{np.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def of(hits: int, total: int) -> str:
    low, high = stats.binomtest(int(hits), total).proportion_ci()
    return f"{hits} of {total}, {hits / total:.1%} ({low:.1%} to {high:.1%})"
