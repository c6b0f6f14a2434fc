"""A calibration in plain words."""

from collections.abc import Sequence

from demur.system.console import count
from demur.uncertainty.acceptance import HEALTHY, AcceptanceRule
from demur.uncertainty.calibration import Calibration, TargetCalibration
from demur.uncertainty.clearing import ClearRule
from demur.uncertainty.promises import Promises
from demur.uncertainty.risk import Shortfall

NO_BOUND_ON_MISSED = "This calibration has no bound on the ill who are accepted as healthy; calibrate again to get one."
APPROXIMATE = "The thresholds were cross-fitted, so these rates are approximate. Check them on later cases."


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def listed(names: Sequence[str], joint: str = "or") -> str:
    """For instance "a, b or c"."""
    return "".join(names) if len(names) < 2 else f"{', '.join(names[:-1])} {joint} {names[-1]}"


def conditions_cleared(calibration: Calibration) -> str:
    """What a clear study shows no sign of, such as "glaucoma or AMD"."""
    covers = calibration.clear.covers if calibration.clear else [fitted.target.name for fitted in calibration.targets]
    return listed([fitted.target.disease for fitted in calibration.targets if fitted.target.name in covers])


def statement(calibration: Calibration) -> list[str]:
    """What can be promised and how much reading it saves, or what is lacking: a line for each fact."""
    lines = [line for fitted in calibration.targets for line in _about_target(fitted, calibration.promises)]
    if calibration.clear and calibration.clear.patients:
        lines += _about_studies(calibration, calibration.clear)
    elif calibration.clear and not calibration.clear.covers:
        wanted = [fitted.target.disease for fitted in calibration.targets if fitted.target.in_clear]
        lines += [f"No study is called clear, since that needs labels for {listed(wanted)}."] * bool(wanted)
    return lines + [APPROXIMATE] * calibration.cross_fitted + [f"This is calibration {calibration.identifier}."]


def _about_target(fitted: TargetCalibration, promises: Promises) -> list[str]:
    target = fitted.target
    if not fitted.patients:
        return [f"{target.name}: too few cases had a label for it, so every answer is referred."]
    facts = [f"The set holds the true answer {percent(1 - promises.alpha)} of the time or more, on average."]
    if max(fitted.set_thresholds) >= 1:
        facts[0] += " There were too few patients to rule some answers out, so sets are wider than they need be."
    facts += [fact for rule in fitted.rules for fact in _about_rule(rule, fitted, promises)]
    if target.ill_from is not None and not fitted.bounds_missed:
        facts.append(NO_BOUND_ON_MISSED)
    if absent := [str(target.names[k] if target.names else k) for k in fitted.absent_classes]:
        kind = "grade" if target.graded else "class"
        facts.append(f"No calibration case had {kind} {listed(absent)}, so such answers are referred.")
    if fitted.accepted_share:
        facts.append(f"About {fitted.accepted_share:.0%} of such images would be accepted; the rest are referred.")
    patients = count(fitted.patients, "patient")
    return [f"{target.name}, for one image of a patient like the {patients} who set the thresholds:", *_bullets(facts)]


def _about_rule(rule: AcceptanceRule, fitted: TargetCalibration, promises: Promises) -> list[str]:
    answers = "answers" if rule.side is None else f'"{("healthy", "ill")[rule.side]}" answers'
    if rule.threshold is None:
        return [f"All {answers} are referred: {_lack(rule.shortfall, promises, rule.side == HEALTHY)}"]
    wrong, confidence = promises.wrong_means(fitted.target), _confidence(promises)
    facts = [f"{confidence}, at most {percent(promises.max_error)} of accepted {answers} are {wrong}."]
    if rule.side == HEALTHY:
        facts.append(f"{confidence}, at most {percent(promises.max_missed)} of the ill are accepted as healthy.")
    return facts


def _about_studies(calibration: Calibration, rule: ClearRule) -> list[str]:
    promises = calibration.promises
    if rule.threshold is None:
        facts = [f"No study is called clear: {_lack(rule.shortfall, promises, missed=True)}"]
    else:
        facts = [
            f"A clear study shows no sign of {conditions_cleared(calibration)}.",
            f"{_confidence(promises)}, at most {percent(promises.max_missed)} of the ill patients are cleared, and at "
            f"most {percent(promises.max_error)} of the cleared are ill.",
            f"About {rule.cleared_share:.0%} of the healthy patients would be cleared.",
        ]
        if others := [fitted.target.disease for fitted in calibration.targets if fitted.target.name not in rule.covers]:
            facts.insert(1, f"It does not rule out {listed(others)}.")
    return [
        f"Whole studies, like those of the {count(rule.patients, 'patient')} who set their threshold:",
        *_bullets(facts),
    ]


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
