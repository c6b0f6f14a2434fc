"""An assessment in words: whether to use the model and for which disease, why, and what to do next."""

import math
import shlex
from dataclasses import dataclass

import numpy as np

from demur.evaluation.assessment import NOT_SUPPORTED, SUPPORTED, Assessment, TargetEvidence
from demur.evaluation.intervals import Share
from demur.evaluation.metrics import mean_of
from demur.evaluation.verdicts import BROKEN, MET, UNDECIDED, Check, judge_error
from demur.results.wording import HERE, VOID
from demur.system.console import count
from demur.targets import Target
from demur.uncertainty.decision import ACCEPTED, REFERRED
from demur.uncertainty.statement import APPROXIMATE, listed, percent, reservations

_MOST_IMAGES_TO_ASK_FOR = 5000
_GOOD_AUROC = 0.8
_LEAST_GRADE_SHIFT = 0.15
_LEAST_PROBABILITY_SHIFT = 0.02
_RECALIBRATE = "Fit the model to this site on these labels, and then check the new bundle on other patients."
_APPROXIMATE = "The same cases both tuned the model and gave its thresholds, so its promises are approximate."
YES, NO, NOT_YET, NOT_CHECKED = "yes", "no", "not yet", "not checked"


@dataclass(frozen=True)
class Use:
    """Whether to rely on the model for one disease: `answer` is "yes", "no", "not yet" or "not checked"."""

    target: str
    disease: str
    answer: str
    why: str


@dataclass(frozen=True)
class Conclusion:
    """`command` carries out `next_step`. Its words in capitals are for the reader to fill in."""

    sentence: str
    why: str
    next_step: str
    command: str


def conclude(assessment: Assessment) -> Conclusion:
    if assessment.decision == NOT_SUPPORTED:
        return _not_supported(assessment)
    if assessment.decision == SUPPORTED:
        return _supported(assessment)
    return _nothing_to_judge(assessment) or _blind_spot(assessment) or _too_few(assessment)


def recommendation(assessment: Assessment) -> str:
    """The answer to "may we use it?", for someone who reads nothing else."""
    found = uses(assessment)
    if assessment.decision == NOT_SUPPORTED:
        failed = [use.disease for use in found if use.answer == NO] or [use.disease for use in found]
        return f"No: do not rely on this model here for {listed(failed)}."
    diseases = listed([use.disease for use in found])
    if usable := [use.disease for use in found if use.answer == YES]:
        return f"Yes: this model can be used here for {listed(usable, 'and')}."
    return f"Not yet: do not rely on this model for {diseases} until the next step is done."


def uses(assessment: Assessment) -> list[Use]:
    """One for each disease. A grade has none if a target that follows it speaks of the same."""
    spoken_for = {(target.grade_column, target.disease) for target in assessment.targets}
    targets = [target for target in assessment.targets if (target.name, target.disease) not in spoken_for]
    return [Use(target.name, target.disease, *_use_for(target, assessment)) for target in targets]


def _use_for(target: Target, assessment: Assessment) -> tuple[str, str]:
    own = [each for each in assessment.evidence if each.labelled.target.name == target.name]
    if not own:
        return NOT_CHECKED, "No case has a label for it."
    calibration, cleared = assessment.context.calibration, assessment.cleared
    covered = calibration is not None and target.name in calibration.clear.covers
    checks = [
        check for check in assessment.error_checks if check.target == target.name or (covered and not check.target)
    ]
    missed, aside = cleared and cleared.by_target.get(target.name), ""
    if cleared and missed and missed.hits:
        aside = f" {counted(missed, f'{cleared.unit} who have it were cleared')}."
        promises = own[0].labelled.promises
        if judge_error(missed, promises.max_missed).verdict == BROKEN:
            return NO, aside.strip() + ("" if covered else " A clear result does not rule it out.")
    if not checks:
        if "status" not in assessment.table:
            return NOT_YET, "The table has no thresholds yet."
        return NO, f"All its answers go to a person, so it saves no reading.{aside}"
    closest = max(checks, key=lambda check: check.concern)
    if not closest.observed.cases:
        return NOT_YET, f"Too few cases to tell.{aside}"
    seen = f"{counted(closest.observed, closest.event)}{f' at {closest.site}' * bool(closest.site)}"
    if closest.verdict == BROKEN:
        return NO, f"{seen}.{aside}"
    if closest.verdict != MET:
        return NOT_YET, f"Too few cases to tell: {seen}.{aside}"
    if assessment.decision == SUPPORTED and assessment.validated in (HERE, ""):
        return YES, f"Its errors are within the limits.{aside}"
    return NOT_YET, f"Its own errors are within the limits, but the next step comes first.{aside}"


def cleared_sentence(assessment: Assessment) -> str:
    """How many were clear, and whether that could be checked; "" for a table with no outcomes."""
    if (cleared := assessment.cleared) is None:
        return ""
    were = "would be" if assessment.validated == VOID else "were"
    sentence = f"{cleared.studies.hits:,} of {cleared.studies.cases:,} {cleared.unit} {were} clear"
    if assessment.validated == VOID:
        sentence = f"by the thresholds alone, {sentence}"
    if cleared.unchecked and cleared.studies.hits:
        names = listed([target.disease for target in assessment.targets if target.name in cleared.unchecked])
        return f"{sentence}, and the promise for those was not checked, since no case has a label for {names}."
    return f"{sentence}."


def caveats(assessment: Assessment) -> list[str]:
    """What the verdicts do not say, or say only roughly."""
    calibration, notes = assessment.context.calibration, []
    if assessment.checks and not assessment.promised:
        notes.append("No promises came with these answers, so they are held to Demur's default limits.")
    if calibration:
        notes += [_APPROXIMATE if line in APPROXIMATE.values() else line for line in reservations(calibration)]
    if assessment.unlabelled:
        notes.append(f"Some answers could not be checked: {_unlabelled(assessment)}.")
    for site, rates in assessment.outcomes_within_sites.items():
        limit = assessment.evidence[0].labelled.promises.max_missed
        often = [name for name, rate in rates.by_target.items() if judge_error(rate, limit).verdict == BROKEN]
        if often and len(rates.by_target) > 1 and assessment.decision != NOT_SUPPORTED:
            names = ", ".join(often) + f" at {site}" * bool(site)
            notes.append(f"More than {percent(limit)} of the patients with {names} are cleared. See Outcomes.")
    return notes


def counted(observed: Share, event: str) -> str:
    """For instance "5 of 21 accepted answers were wrong", with the rate by patient where that is another."""
    differs = abs(observed.hits / observed.cases - observed.value) >= 0.005
    return f"{observed.hits:,} of {observed.cases:,} {event}" + (f" ({observed.value:.1%} by patient)" * differs)


def _not_supported(assessment: Assessment) -> Conclusion:
    check = _most_worrying(assessment)
    sentence = f"Not supported here: {_observation(assessment, check)}, against {_limit(assessment, check)}."
    return Conclusion(sentence, _diagnosis(assessment, check), *_recalibration(assessment))


def _supported(assessment: Assessment) -> Conclusion:
    check = max(assessment.error_checks, key=lambda check: check.observed.high / check.limit)
    word = "promise" if assessment.promised else "limit"
    where = f"at each of {len(assessment.sites)} sites" if assessment.sites else "here"
    sentence = f"Supported {where}: every {word} is met."
    why = (
        f"The closest was this: {_observation(assessment, check)}, against {_limit(assessment, check)}. The true rate "
        f"may be up to {check.observed.high:.1%}."
    )
    if assessment.validated == HERE:
        step = "Keep having a random share of the accepted answers read, and watch their error."
        return Conclusion(sentence, why, step, "demur monitor RESULTS/predictions.csv --out monitored")
    step = "Set the thresholds on this site's labels before anyone goes unread."
    return Conclusion(sentence, why, step, _calibrate_command(assessment, adapt=False))


def _nothing_to_judge(assessment: Assessment) -> Conclusion | None:
    if "status" not in assessment.table:
        sentence = "Undecided: this table accepts no answer and refers none, so there is no promise to check."
        why = "It has probabilities, but no thresholds. The figures below say how good the probabilities are."
        step = "Set certified thresholds on other labelled patients, and apply them with `demur predict`."
        return Conclusion(sentence, why, step, _calibrate_command(assessment, adapt=False))
    table = assessment.table
    cleared = assessment.cleared is not None and assessment.cleared.studies.hits > 0
    if cleared and assessment.unlabelled:
        return None
    if assessment.error_checks and (cleared or ((table.status == ACCEPTED) & table.label.notna()).any()):
        return None
    sentence = "Undecided: no labelled answer was accepted, so the model saves no reading here."
    reasons = table[table.status == REFERRED].get("reason")  # a refusal may name a file
    why = "Every case was handed to a person."
    if reasons is not None and (reasons != "").any():
        why += f" The commonest reason: {reasons[reasons != ''].mode()[0]}."
    if assessment.validated == HERE:
        step = "It was calibrated here already, so label more calibration cases, and calibrate on the old and the new."
        return Conclusion(sentence, why, step, _calibrate_command(assessment, adapt=True))
    return Conclusion(sentence, why, *_recalibration(assessment))


def _blind_spot(assessment: Assessment) -> Conclusion | None:
    """What more cases of the same kind would not settle."""
    if seen := assessment.context.seen:
        sentence = f"Undecided: the model was trained or calibrated on {seen:,} of these images."
        why = "A model does better on images that it has seen, so they cannot show that a promise is met."
        return Conclusion(sentence, why, "Check it on other patients.", _evaluate_command(assessment))
    if any(check.verdict == BROKEN for check in assessment.checks):  # of the sets, or the decision would be another
        check = _most_worrying(assessment)
        sentence = f"Undecided: {_observation(assessment, check)}, against {_limit(assessment, check)}."
        why = f"No promise about errors is broken, but the lists are too short. {_diagnosis(assessment, check)}"
        return Conclusion(sentence, why, *_recalibration(assessment))
    if (cleared := assessment.cleared) and cleared.unchecked and cleared.studies.hits:
        why = "A clear study goes to no reader, and nothing here says how many of these are ill."
        step = f"Label the cases for {', '.join(assessment.unlabelled)} as well."
        return Conclusion(f"Undecided: {cleared_sentence(assessment)}", why, step, _evaluate_command(assessment))
    if assessment.unlabelled and not any(check.verdict == UNDECIDED for check in assessment.checks):
        names = ", ".join(assessment.unlabelled)
        sentence = f"Undecided: the promises that could be checked are met, but {_unlabelled(assessment)}."
        why = "The model accepts answers of that kind too, and nothing here says how often they are wrong."
        return Conclusion(sentence, why, f"Label the cases for {names} as well.", _evaluate_command(assessment))
    return None


def _too_few(assessment: Assessment) -> Conclusion:
    check = _most_worrying(assessment)
    observed, limit = check.observed, _limit(assessment, check)
    if not observed.cases:
        sentence = f"Undecided: {_place(assessment, check.target, check.site)}no case could test {limit}."
        why = f"{check.promise}, it says, and there is no such case among these."
        return Conclusion(sentence, why, "Label more cases, of every kind.", _evaluate_command(assessment))
    sentence = f"Undecided: {_observation(assessment, check)}, which neither meets nor breaks {limit}."
    why = f"With this many cases, the true rate may be anywhere from {observed.low:.1%} to {observed.high:.1%}."
    if check.band is None and observed.high <= check.limit:
        why += " That is within the limit, but too narrowly to allow for checking again as cases are added."
    if (check.more_images or math.inf) > _MOST_IMAGES_TO_ASK_FOR and observed.effective_size > 1:
        needed = (
            f"It would take about {check.more_images:,} more images"
            if check.more_images
            else "More images are unlikely"
        )
        return Conclusion(sentence, f"{why} {needed} to decide it.", *_recalibration(assessment))
    more = f"about {count(check.more_images, 'more image')}" if check.more_images else "more patients"
    step = f"Label {more}, and check them together with these. That would decide it if the rate stays as it is."
    if sum(each.verdict == UNDECIDED for each in assessment.checks) > 1:
        step += " The other undecided promises may need more."
    return Conclusion(sentence, why, step, _evaluate_command(assessment))


def _most_worrying(assessment: Assessment) -> Check:
    return max(assessment.checks, key=lambda check: check.concern)


def _observation(assessment: Assessment, check: Check) -> str:
    return _place(assessment, check.target, check.site) + counted(check.observed, check.event)


def _unlabelled(assessment: Assessment) -> str:
    return "at some sites " * bool(assessment.sites) + f"no case has a label for {', '.join(assessment.unlabelled)}"


def _place(assessment: Assessment, target: str, site: str) -> str:
    several = len({each.labelled.target.name for each in assessment.evidence}) > 1
    words = [f"for {target}"] * bool(target and several) + [f"at {site}"] * bool(site)
    return f"{' '.join(words)}, " if words else ""


def _limit(assessment: Assessment, check: Check) -> str:
    return f"a {'promise' if assessment.promised else 'limit'} of {percent(check.limit)}"


def _diagnosis(assessment: Assessment, check: Check) -> str:
    at_site = {each.labelled.target.name: each for each in assessment.evidence if each.site == check.site}
    if check.target:
        return _fault(at_site[check.target])
    cleared = {name: rate for name, rate in assessment.outcomes[check.site].by_target.items() if name in at_site}
    name = max(cleared, key=lambda name: cleared[name].hits)
    event = f"studies with {at_site[name].labelled.target.disease} were cleared"
    which = f"{counted(cleared[name], event)}. " if len(cleared) > 1 else ""
    return which + _fault(at_site[name])


def _fault(evidence: TargetEvidence) -> str:
    """Whether the errors lean one way, and whether the model still tells the ill from the healthy."""
    auroc = evidence.metrics.get("auroc")
    if auroc is None or np.isnan(auroc.value):
        return _lean(evidence)
    if auroc.value >= _GOOD_AUROC:
        ranking = f"It still ranks the ill above the healthy (AUROC {auroc.value:.3f}), so this can likely be mended."
    else:
        ranking = f"It tells the ill from the healthy poorly (AUROC {auroc.value:.3f}), so it may need fine-tuning."
    return f"{_lean(evidence)} {ranking}"


def _lean(evidence: TargetEvidence) -> str:
    labelled, target = evidence.labelled, evidence.labelled.target
    if target.graded:
        errors = labelled.prediction - labelled.labels
        shift = mean_of(labelled, errors)
        if shift.low * shift.high > 0 and abs(shift.value) >= _LEAST_GRADE_SHIFT:
            return (
                f"The model grades too {'high' if shift.value > 0 else 'low'}: {(errors > 0).mean():.0%} of its "
                f"grades are above the label, and {(errors < 0).mean():.0%} below."
            )
    elif target.binary:
        shift = mean_of(labelled, labelled.p_ill - labelled.ill)
        if shift.low * shift.high > 0 and abs(shift.value) >= _LEAST_PROBABILITY_SHIFT:
            return (
                f"The model sees {target.disease} too {'often' if shift.value > 0 else 'seldom'}: it expects that in "
                f"{labelled.p_ill.mean():.0%} of these cases, and {labelled.ill.mean():.0%} have it."
            )
    return "The model's errors lean no clear way."


def _recalibration(assessment: Assessment) -> tuple[str, str]:
    step = (
        _RECALIBRATE if _is_bundle(assessment) else "Set thresholds on these labels, and check them on other patients."
    )
    return step, _calibrate_command(assessment, adapt=True)


def _calibrate_command(assessment: Assessment, adapt: bool) -> str:
    context = assessment.context
    if not _is_bundle(assessment):
        return "demur calibrate LABELLED.csv --out thresholds"
    words = ["demur", "calibrate", context.bundle or "BUNDLE", "--data", context.data or "DATA", "--out", "local"]
    return shlex.join(words + ["--adapt"] * adapt)


def _evaluate_command(assessment: Assessment) -> str:
    if not _is_bundle(assessment):
        return "demur report MORE/predictions.csv --out checked"
    return shlex.join(
        ["demur", "evaluate", assessment.context.bundle or "BUNDLE", "--data", "MORE", "--out", "checked"]
    )


def _is_bundle(assessment: Assessment) -> bool:
    """Thresholds for another model's table belong to no weights."""
    return bool(assessment.context.calibration and assessment.context.calibration.weights)
