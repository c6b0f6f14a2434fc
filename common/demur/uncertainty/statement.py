"""A calibration in plain words."""

from demur.console import count
from demur.uncertainty.calibration import Calibration, TargetCalibration
from demur.uncertainty.promises import Promises
from demur.uncertainty.referral import Gate

ANOTHER_SITE = (
    "These images differ from those that the model was calibrated on, as another site's do. The stated error rates "
    "do not apply to them. Next step: `demur calibrate` on a few hundred labelled cases from here."
)


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def statement(calibration: Calibration) -> list[str]:
    """What can be promised and how much reading it saves, or what is lacking: a line for each fact."""
    return [line for fitted in calibration.targets for line in _about(fitted, calibration.promises)]


def _about(fitted: TargetCalibration, promises: Promises) -> list[str]:
    target, confidence = fitted.target, f"With {percent(1 - promises.delta)} confidence"
    if not fitted.patients:
        return [f"{target.name}: too few cases had a label for it, so every answer is referred."]
    facts = [f"The set holds the true answer at least {percent(1 - promises.alpha)} of the time."]
    if max(fitted.set_thresholds) >= 1:
        facts[0] += " There were too few patients to rule some answers out, so sets are wider than they need be."
    for gate in fitted.gates:
        answers = "answers" if gate.prediction is None else f'"{("healthy", "ill")[gate.prediction]}" answers'
        if gate.threshold is None:
            facts.append(f"All {answers} are referred: {_lack(gate, promises)}")
            continue
        wrong = promises.wrong_means(target)
        facts.append(f"{confidence}, at most {percent(promises.max_error)} of accepted {answers} are {wrong}.")
        if gate.prediction == 0:
            facts.append(f"{confidence}, at most {percent(promises.max_missed)} of the ill are accepted as healthy.")
    if fitted.accepted_share:
        facts.append(f"About {fitted.accepted_share:.0%} of such images would need no reader; the rest are referred.")
    heading = f"{target.name}, for images like those of the {count(fitted.patients, 'patient')} who set the thresholds:"
    return [heading, *(f"- {fact}" for fact in facts)]


def _lack(gate: Gate, promises: Promises) -> str:
    bound = f"an error rate of {percent(promises.max_error)}"
    if gate.prediction == 0:
        bound += f" with at most {percent(promises.max_missed)} of the ill missed"
    if gate.more_patients is None:
        return f"the model is too weak here for {bound}, and more patients would not help. Allow more, or fine-tune it."
    rounded = int(float(f"{gate.more_patients:.2g}"))
    return f"the sample is too small to certify {bound}. About {count(rounded, 'more patient')} would settle it."
