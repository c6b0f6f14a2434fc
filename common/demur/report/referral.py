"""How well the model knows when it is wrong."""

import numpy as np

from demur.evaluation.intervals import bootstrap
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.referral import by_rater_agreement, compare_scores, coverage_sweep, risk_sweep
from demur.report.names import score_name
from demur.report.page import Section, Table, band, diagonal, p_text, violins, whiskers
from demur.uncertainty.calibration import TargetCalibration
from demur.uncertainty.risk import RiskCoverage, risk_at

_COVERAGES = np.linspace(0.02, 1, 99)


def scores(labelled: LabelledRows, fitted: TargetCalibration | None) -> Section:
    wrong_means = labelled.promises.wrong_means(labelled.target)
    text = f"An error here is an answer that is {wrong_means}."
    section = Section("Uncertainty", text + (f" Referral uses the {score_name(fitted.score)}." if fitted else ""))
    section.tables.append(_score_table(labelled))

    caption = (
        "The error among the answers that each score ranks surest. A lower curve is a better score, and a flat one "
        "knows nothing about the errors."
    )
    with section.axes("risk_coverage", caption, "Share kept, the surest first", "Error among those kept") as axes:
        for name, score in labelled.scores.items():
            risk = risk_at(*RiskCoverage(score, labelled.wrong)(), _COVERAGES)
            axes.plot(_COVERAGES, risk, label=score_name(name))

    inexact = labelled.prediction != labelled.labels
    curves = {"by the referral score": RiskCoverage(labelled.uncertainty, labelled.wrong)}
    if (inexact != labelled.wrong).any():
        curves["exact grade, by maximum probability"] = RiskCoverage(labelled.scores["msp"], inexact)
    kept = _COVERAGES[8:]

    def accuracies(weights: np.ndarray) -> dict[str, np.ndarray]:
        return {name: 1 - risk_at(*curve(weights), kept) for name, curve in curves.items()}

    caption = "Accuracy as the most uncertain cases are set aside. The steeper it rises, the more referral helps."
    with section.axes("accuracy_rejection", caption, "Share rejected", "Accuracy of the rest") as axes:
        for name, accuracy in bootstrap(accuracies, labelled.patients).items():
            band(axes, 1 - kept, accuracy, name)

    if (raters := by_rater_agreement(labelled)) is not None:
        caption = (
            "Uncertainty where raters agree and where they do not; it should be higher where they differ. The bars "
            f"are medians. Welch's t-test: p {p_text(raters[2])}."
        )
        with section.axes("raters", caption, "", "Uncertainty") as axes:
            violins(axes, {"raters agree": raters[0], "raters differ": raters[1]})

    down = -(-len(labelled.scores) // 6)
    across = -(-len(labelled.scores) // down)
    caption = (
        "Each score for right and for wrong answers, with medians as bars. A useful score is higher for the wrong "
        "ones, with little overlap."
    )
    with section.figure("score_distributions", caption, (max(6.5, 1.9 * across), 2.7 * down)) as figure:
        panels = [figure.add_subplot(down, across, number + 1) for number in range(len(labelled.scores))]
        for axes, (name, score) in zip(panels, labelled.scores.items(), strict=True):
            score = score.clip(max=np.quantile(score, 0.995))  # variances have very long tails
            violins(axes, {"right": score[~labelled.wrong], "wrong": score[labelled.wrong]})
            axes.set_title(score_name(name), fontsize=8)
    return section


def thresholds(labelled: LabelledRows, fitted: TargetCalibration | None) -> Section:
    section = Section("Other thresholds")
    policies = risk_sweep(labelled, fitted)
    rows = [
        (
            policy.name,
            "" if policy.risk is None else f"{policy.risk:.0%}",
            *(f"{estimate:.1%}" for estimate in (policy.accepted, policy.error, policy.ppv, policy.npv)),
            policy.verdict,
        )
        for policy in policies
    ]
    aiming = [policy for policy in policies if policy.risk is not None]
    caption = (
        "Every threshold was set on the calibration patients. The plain one is where their error just reached the "
        "limit, so new cases exceed it about half the time. The verdict is on all that a policy accepts."
    )
    header = ("Policy", "Limit", "Accepted", "Error", "PPV", "NPV", "Verdict")
    section.tables.append(Table(header, rows, caption if aiming else ""))

    if aiming:
        caption = "The error that each limit gave. A limit is met where the whole bar lies under the dotted line."
        with section.axes("target_risk", caption, "Limit on the error", "Observed error among the accepted") as axes:
            for shift, name in ((-0.001, "certified"), (0.001, "plain threshold")):
                own = [policy for policy in aiming if policy.name == name]
                whiskers(axes, [(p.risk or 0) + shift for p in own], [policy.error for policy in own], name)
            limits = sorted({policy.risk or 0 for policy in aiming})
            diagonal(axes, 0, limits[-1])
            axes.set_xticks(limits, [f"{limit:.0%}" for limit in limits])
    caption = (
        "How often sets hold the truth. Below the dotted line they hold it less often than stated. Raw sets take the "
        "likeliest classes until they add up to the nominal rate."
    )
    with section.axes("coverage", caption, "Nominal coverage", "Observed coverage") as axes:
        for name, levels in coverage_sweep(labelled, fitted).items():
            whiskers(axes, list(levels), list(levels.values()), name)
        diagonal(axes, 0.5)
    return section


def _score_table(labelled: LabelledRows) -> Table:
    qualities = compare_scores(labelled, labelled.wrong)
    header = ["Score", "AURC", "Against maximum probability", "Right against wrong (p)"]
    rows = [
        [score_name(name), f"{q.aurc:.4f}", "" if name == "msp" else f"{q.against_msp:+.4f}", p_text(q.p_value)]
        for name, q in qualities.items()
    ]
    inexact = labelled.prediction != labelled.labels
    if (inexact != labelled.wrong).any():
        header.append("AURC for any other grade")
        for row, quality in zip(rows, compare_scores(labelled, inexact).values(), strict=True):
            row.append(f"{quality.aurc:.3f}")
    caption = (
        "A lower area under the risk-coverage curve (AURC) ranks errors better. The test is Mann-Whitney's, on one "
        "image for each patient."
    )
    return Table(header, rows, caption)
