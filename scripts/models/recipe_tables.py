"""The tables of benchmarks/recipes.md:  python scripts/models/recipe_tables.py WORK

WORK is that of compare_recipes.py. Each trial gets a few figures at home and away, and a score that is their mean.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from scipy import special

from demur.evaluation.detection import Matches
from demur.evaluation.intervals import interval, resample
from demur.evaluation.metrics import Ranking, quadratic_kappa
from demur.inference.answers import suppress
from demur.report.names import table
from demur.system.files import read_json
from demur.targets import UNKNOWN, Target
from demur.uncertainty import Promises
from demur.uncertainty.predictions import SCALINGS
from recipes import TRIALS

Outputs = Mapping[str, np.ndarray]
Figures = Callable[[np.ndarray, np.ndarray], dict[str, float]]
"""From how often each row counts, at home and away, to named figures."""


def knee(home: Outputs, away: Outputs) -> Figures:
    """As in a bundle, the outputs are scaled at home, and the grade is their median."""
    head = "nig" if "nig" in home else "logits"
    scaling = SCALINGS[head].fit(home[head][:, 0].astype(float), home["label"][:, 0], 5)
    grade = partial(Promises(decision="median").predict, Target("kl", 5, ill_from=2))
    at_home, elsewhere = (5 * each["label"][:, 0] + grade(scaling(each[head][:, 0])) for each in (home, away))

    def figures(here: np.ndarray, there: np.ndarray) -> dict[str, float]:
        oai, india = (np.bincount(*each, 25).reshape(5, 5) for each in ((at_home, here), (elsewhere, there)))
        kappas = {"OAI: QWK": quadratic_kappa(oai), "India: QWK": quadratic_kappa(india)}
        return {"OAI: accuracy": np.trace(oai) / oai.sum(), **kappas, "score": np.mean(list(kappas.values()))}

    return figures


def fundus(home: Outputs, away: Outputs) -> Figures:
    names = ("glaucoma", "DR", "AMD", "referable DR")
    at_home, elsewhere = {f"ODIR: {name}": _auroc(home, n) for n, name in enumerate(names)}, _auroc(away, 3)

    def figures(here: np.ndarray, there: np.ndarray) -> dict[str, float]:
        odir, eyepacs = {name: area(here) for name, area in at_home.items()}, elsewhere(there)
        return {**odir, "EyePACS: referable DR": eyepacs, "score": (np.mean(list(odir.values())) + eyepacs) / 2}

    return figures


def bone(home: Outputs, away: Outputs) -> Figures:
    area, normal, web = _auroc(home, 0), home["label"][:, 0] == 0, _p_ill(away, 0)
    of_normal, fractures, implants, on_the_web = (
        _p_ill(home, 0)[normal],
        _boxes(home, 0),
        _boxes(home, 1),
        _boxes(away, 0),
    )

    def figures(here: np.ndarray, there: np.ndarray) -> dict[str, float]:
        threshold = np.quantile(of_normal, 0.9, weights=here[normal], method="inverted_cdf")
        found = {
            "FracAtlas: AUROC": area(here),
            "FracAtlas: AP": fractures.average_precision(here),
            "`bone_web`: found": np.average(web > threshold, weights=there),
            "`bone_web`: AP": on_the_web.average_precision(there),
        }
        return {"implants: AP": implants.average_precision(here), **found, "score": np.mean(list(found.values()))}

    return figures


FIGURES = {"knee_kl": knee, "fundus_screening": fundus, "bone_findings": bone}


def _p_ill(outputs: Outputs, target: int) -> np.ndarray:
    probabilities = special.softmax(outputs["logits"][:, target].astype(float), -1)[..., 1]
    return probabilities.reshape(len(probabilities), -1).mean(1)


def _auroc(outputs: Outputs, target: int) -> Callable[[np.ndarray], float]:
    labels = outputs["label"][:, target]
    ranking = Ranking(_p_ill(outputs, target), labels == 1)
    return lambda weights: ranking.areas(weights * (labels != UNKNOWN))["auroc"]


def _boxes(outputs: Outputs, target: int) -> Matches:
    found = [suppress(candidates[target]) for candidates in outputs["candidates"]]
    return Matches.of(found, [boxes[boxes[:, 4] == target, :4] for boxes in outputs["boxes"]])


def resampled(folder: Path, bundle: str) -> dict[str, np.ndarray]:
    """Every trial of a bundle has the same rows, and so gets the same resamples of their patients."""
    home, away = (dict(np.load(folder / f"{name}.npz")) for name in ("home", "away"))
    patients = np.unique([*home["patients"], *(f"away {each}" for each in away["patients"])], return_inverse=True)[1]
    figures = FIGURES[bundle](home, away)
    return resample(lambda weights: figures(*np.split(weights, [len(home["label"])])), patients, draws=400)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    for bundle in FIGURES:
        done = [
            each for each in TRIALS.values() if each.bundle == bundle and (work / each.name / "trial.json").is_file()
        ]
        figures, rows = {trial.name: resampled(work / trial.name, bundle) for trial in done}, []
        for trial in done:
            own, minutes = figures[trial.name], read_json(work / trial.name / "trial.json")["seconds"] / 60
            gain = interval(own["score"] - figures[trial.parent]["score"]) if trial.parent in figures else None
            recipe = f"{trial.parent} with {trial.change}" if trial.parent else trial.change
            cells = [f"{interval(values):.3f}" for name, values in own.items() if name != "score"]
            rows.append([trial.name, recipe, f"{minutes:.0f}", *cells, f"{gain:+.3f}" if gain else ""])
        if rows:
            table(
                ["trial", "recipe", "CPU minutes", *(name for name in own if name != "score"), "gain in the score"],
                rows,
            )


if __name__ == "__main__":
    main()
