"""A calibration in plain words."""

from collections.abc import Sequence

from demur.system.console import count
from demur.uncertainty.calibration import (
    HEALTHY,
    AcceptanceRule,
    Calibration,
    Shortfall,
    TargetCalibration,
    asks_one_question,
)
from demur.uncertainty.promises import Promises

APPROXIMATE = {
    "cross_fitted": "The thresholds were cross-fitted, so these rates are approximate. Check them on later cases.",
    "pooled": (
        "The same cases scaled the probabilities and set the thresholds, so these rates are approximate. Check them "
        "on later cases."
    ),
}
UNKNOWN_PATIENTS = (
    "It is not known whose images these were. If a patient had several, the confidence is lower than it is stated."
)


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def listed(names: Sequence[str], joint: str = "or") -> str:
    """For instance "a, b or c"."""
    return "".join(names) if len(names) < 2 else f"{', '.join(names[:-1])} {joint} {names[-1]}"


def conditions_cleared(calibration: Calibration) -> str:
    """What a clear study shows no sign of, such as "glaucoma or AMD"."""
    return listed([target.disease for target in calibration.questions if target.name in calibration.clear.covers])


def statement(calibration: Calibration) -> list[str]:
    """What can be promised and how much reading it saves, or what is lacking: a line for each fact."""
    lines = [line for fitted in calibration.targets for line in _about_target(fitted, calibration)]
    wanted = [target.disease for target in calibration.questions if target.in_clear]
    if calibration.clear.patients:
        lines += _about_studies(calibration)
    elif wanted and not calibration.clear.covers:
        lines.append(f"No study is called clear, since that needs labels for {listed(wanted)}.")
    return [*lines, *reservations(calibration), f"This is calibration {calibration.identifier}."]


def reservations(calibration: Calibration) -> list[str]:
    """What the way in which it was made means for its promises."""
    plan, lines = calibration.plan, []
    if not plan.is_exact:
        lines.append(APPROXIMATE[plan.rows])
    if calibration.unit != "patient":
        lines.append(UNKNOWN_PATIENTS)
    if plan.look:
        lines.append(f"This is look {plan.look} at a growing sample. The confidence allows for every look.")
    return lines


def _about_target(fitted: TargetCalibration, calibration: Calibration) -> list[str]:
    target, promises = fitted.target, calibration.promises
    if not fitted.patients:
        return [f"{target.name}: too few cases had a label for it, so every answer is referred."]
    facts = [f"The set holds the true answer {percent(1 - promises.alpha)} of the time or more, on average."]
    if max(fitted.set_thresholds) >= 1:
        facts[0] += " There were too few cases to rule some answers out, so sets are wider than they need be."
    facts += [fact for rule in fitted.rules for fact in _about_rule(rule, fitted, promises)]
    if absent := [str(target.names[k] if target.names else k) for k in fitted.absent_classes]:
        kind = "grade" if target.graded else "class"
        facts.append(f"No calibration case had {kind} {listed(absent)}, so such answers are referred.")
    if fitted.accepted_share:
        facts.append(f"About {fitted.accepted_share:.0%} of such images would be accepted; the rest are referred.")
    whose = "one image of a patient" if calibration.unit == "patient" else "an image"
    return [
        f"{target.name}, for {whose} like {_cases(fitted.patients, calibration)} set the thresholds:",
        *_bullets(facts),
    ]


def _about_rule(rule: AcceptanceRule, fitted: TargetCalibration, promises: Promises) -> list[str]:
    answers = "answers" if rule.side is None else f'"{("healthy", "ill")[rule.side]}" answers'
    if rule.threshold is None:
        return [f"All {answers} are referred: {_lack(rule.shortfall, promises, rule.side == HEALTHY)}"]
    wrong, confidence = promises.wrong_means(fitted.target), _confidence(promises)
    facts = [f"{confidence}, at most {percent(promises.max_error)} of accepted {answers} are {wrong}."]
    if rule.side == HEALTHY:
        facts.append(f"{confidence}, at most {percent(promises.max_missed)} of the ill are accepted as healthy.")
    return facts


def _about_studies(calibration: Calibration) -> list[str]:
    promises, rule, one_question = calibration.promises, calibration.clear, asks_one_question(calibration.questions)
    facts = ["A study with only one answer takes the decision on that answer."] if one_question else []
    if rule.threshold is None:
        facts.append(
            f"No {'other ' * one_question}study is called clear: {_lack(rule.shortfall, promises, missed=True)}"
        )
    else:
        facts.append(f"A clear study shows no sign of {conditions_cleared(calibration)}.")
        if others := [target.disease for target in calibration.questions if target.name not in rule.covers]:
            facts.append(f"It does not rule out {listed(list(dict.fromkeys(others)))}.")
        facts += [
            f"{_confidence(promises)}, at most {percent(promises.max_missed)} of the ill {calibration.unit}s are "
            f"cleared, and at most {percent(promises.max_error)} of the cleared are ill.",
            f"About {rule.cleared_share:.0%} of the healthy {calibration.unit}s would be cleared.",
        ]
    return [f"Whole studies, like those of {_cases(rule.patients, calibration)} set their threshold:", *_bullets(facts)]


def _cases(number: int, calibration: Calibration) -> str:
    """For instance "the 288 patients who", or "the 704 images that"."""
    return f"the {count(number, calibration.unit)} {'who' if calibration.unit == 'patient' else 'that'}"


def _lack(shortfall: Shortfall | None, promises: Promises, missed: bool) -> str:
    bound = f"an error rate of {percent(promises.max_error)}"
    if missed:
        bound += f" with at most {percent(promises.max_missed)} of the ill missed"
    if shortfall is None:
        return f"{bound} could not be certified. Calibrate again to learn what is lacking."
    if shortfall.cause == "model":
        return f"the model is too weak here for {bound}, and more labels would not help. Adapt it, or allow more."
    images = count(int(float(f"{shortfall.more_images:.2g}")), "more image")
    if shortfall.cause == "sample":
        return f"the sample is too small to certify {bound}. Labelling about {images} would probably settle it."
    return (
        f"the sample is too small to tell whether the model is too weak for {bound}. Even a perfect one would need "
        f"about {images} labelled."
    )


def _confidence(promises: Promises) -> str:
    return f"With {percent(1 - promises.delta)} confidence"


def _bullets(facts: Sequence[str]) -> list[str]:
    return [f"- {fact}" for fact in facts]
