"""Do the promises hold on these cases? The evidence, within each site, and the decision that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from demur.evaluation.intervals import Estimate
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import all_metrics
from demur.evaluation.outcomes import Cleared, OutcomeRates, count_cleared, outcome_rates, with_outcomes
from demur.evaluation.subgroups import group_metrics, site_levels
from demur.evaluation.verdicts import BROKEN, MET, UNDECIDED, Check, check_clear, check_promises
from demur.results.context import Context
from demur.results.wording import ELSEWHERE, HERE, VOID
from demur.system.errors import DemurError
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.calibration import Calibration, TargetCalibration
from demur.uncertainty.decision import ACCEPTED

SUPPORTED, NOT_SUPPORTED = "supported", "not supported"


@dataclass(frozen=True)
class TargetEvidence:
    """One target at one site. `site` is empty unless the table has several."""

    site: str
    labelled: LabelledRows
    fitted: TargetCalibration | None
    metrics: dict[str, Estimate]
    checks: list[Check]


@dataclass(frozen=True)
class Assessment:
    """A results table, judged.

    Args:
        evidence: each labelled target at each site.
        outcomes: by site, and under "" of the whole table. Empty if it has none, as without a calibration.
        checks: every promise that applies, of the targets and of whole studies.
        unlabelled: the targets that have accepted answers, but at some site no label to check them by.
        cleared: of the whole table; None if its studies have no outcomes.
    """

    table: pd.DataFrame
    context: Context
    evidence: list[TargetEvidence]
    outcomes: dict[str, OutcomeRates]
    checks: list[Check]
    unlabelled: list[str]
    cleared: Cleared | None = None

    @property
    def decision(self) -> str:
        """Met promises are not enough where there were none about errors, or where they leave a danger unseen."""
        if any(check.verdict == BROKEN for check in self.error_checks):
            return NOT_SUPPORTED
        all_met = self.error_checks and all(check.verdict == MET for check in self.checks)
        blind = self.unlabelled or self.context.seen
        return SUPPORTED if all_met and not blind else UNDECIDED

    @property
    def error_checks(self) -> list[Check]:
        return [check for check in self.checks if check.band is None]

    @property
    def sites(self) -> list[str]:
        """Empty unless there are several."""
        return list(dict.fromkeys(each.site for each in self.evidence if each.site))

    @property
    def outcomes_within_sites(self) -> dict[str, OutcomeRates]:
        """`outcomes`, without the pooled ones if there are several sites."""
        return {site: rates for site, rates in self.outcomes.items() if site or not self.sites}

    @property
    def promised(self) -> bool:
        """Whether the limits are a calibration's promises, and not Demur's defaults."""
        return all(each.fitted for each in self.evidence)

    @property
    def targets(self) -> list[Target]:
        """All that the model answers, with or without labels."""
        known = self.context.calibration.questions if self.context.calibration else []
        return list({each.name: each for each in (*known, *(each.labelled.target for each in self.evidence))}.values())

    @property
    def validated(self) -> str:
        return validated_of(self.table)


def assess(table: pd.DataFrame, targets: Sequence[Target], context: Context) -> Assessment:
    """Judge a results table that has labels. Where its `site` column has several values, each is judged alone."""
    table, calibration = table.reset_index(drop=True), context.calibration
    promises = calibration.promises if calibration else Promises()
    sites = _by_site(table) if "label" in table else {}
    outcomes, cleared = {}, None
    if calibration and (decided := with_outcomes(table, calibration)) is not None:
        outcomes, cleared = _outcomes(decided, sites, calibration), count_cleared(decided, calibration)
    evidence, checks, unlabelled = [], [], list(cleared.unchecked if cleared and cleared.studies.hits else [])
    for site, rows in sites.items():
        labelled_targets = [each for target in targets if len(each := LabelledRows.of(rows, target, promises))]
        for labelled in labelled_targets:
            fitted = _fitted_for(labelled.target, context)
            own = [replace(check, site=site) for check in check_promises(labelled, fitted)]
            metrics = group_metrics(labelled) if site else all_metrics(labelled)
            evidence.append(TargetEvidence(site, labelled, fitted, metrics, own))
            checks += own
        relied_on = list(rows.target[rows.status == ACCEPTED].unique()) if "status" in rows else []
        if calibration and site in outcomes:
            checks += [replace(check, site=site) for check in check_clear(outcomes[site], calibration)]
            relied_on += calibration.clear.covers if outcomes[site].clear.hits else []
        unlabelled += [name for name in relied_on if all(each.target.name != name for each in labelled_targets)]
    if not evidence:
        raise DemurError("no row has both a label and an answer, so there is nothing to report")
    return Assessment(table, context, evidence, outcomes, checks, list(dict.fromkeys(unlabelled)), cleared)


def validated_of(table: pd.DataFrame) -> str:
    """The weakest of the rows' `validated`; empty if the table does not say."""
    given = set(table.validated) if "validated" in table else set()
    return next((word for word in (VOID, ELSEWHERE, HERE) if word in given), "")


def calibration_of(table: pd.DataFrame, context: Context) -> str:
    """The calibration's identifier, or several where folds were joined; empty if it is not known."""
    named = [name for name in table.calibration.unique() if name] if "calibration" in table else []
    return ", ".join(named) or (context.calibration.identifier if context.calibration else "")


def _by_site(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    sites = site_levels(table)
    return {"": table} if sites is None else {str(site): rows for site, rows in table.groupby(sites)}


def _outcomes(
    decided: pd.DataFrame, sites: dict[str, pd.DataFrame], calibration: Calibration
) -> dict[str, OutcomeRates]:
    parts = {"": decided} | {site: decided.loc[rows.index] for site, rows in sites.items() if site}
    return {site: rates for site, rows in parts.items() if (rates := outcome_rates(rows, calibration))}


def _fitted_for(target: Target, context: Context) -> TargetCalibration | None:
    """None also where the disease line was moved for the report, since the promises were made for the other."""
    calibrated = context.calibration.targets if context.calibration else []
    return next((f for f in calibrated if (f.target.name, f.target.ill_from) == (target.name, target.ill_from)), None)
