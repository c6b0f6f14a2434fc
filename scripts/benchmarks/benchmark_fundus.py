"""The fundus benchmark, disease by model by method:  python scripts/benchmarks/benchmark_fundus.py DATA OUT

DATA holds fundus_odir, fundus_mexico and fundus_drishti. It trains the paper's models and the `compact`
preset, and writes the tables and plots to OUT/benchmark, with each run and its split table beside them. The
backbone sees each photo once. Repeat the command to resume. Nothing that it measures is used to choose anything.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import fundus_figures as figures
from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.data.sources import load_labelled
from demur.data.splits import deal, group_cases, worst_labels, write_label_table
from demur.evaluation.intervals import Estimate, bootstrap
from demur.evaluation.metrics import all_metrics, quality_statistic, rates, selection_statistic
from demur.evaluation.referral import Policy, by_rater_agreement, compare_scores, risk_sweep
from demur.report.names import markdown, metric_name, metric_text, score_name
from demur.report.page import p_text
from demur.system.console import NOTICE, say
from demur.system.files import write_text
from demur.targets import targets_of
from demur.uncertainty.calibration import Calibration, load_calibration
from demur.workflows.training import train_or_resume
from fundus_draws import DRAWS, repeated_draws
from fundus_variants import CONFIG, SCORES, Variant

SHIPPED = Bundle.find("fundus_screening")
DISEASES = ["glaucoma", "dr", "amd"]
TARGETS = [entry for entry in CONFIG["targets"] if entry["name"] in DISEASES]  # the paper has no referable DR
METHODS = ("msp", "entropy", "mc_dropout", "ensemble", "conformal")
OF_ONE_PASS = ("entropy", "conformal")  # they differ from "msp" only in their score
SHOWN_RISKS = (0.02, 0.05, 0.1)
SITES = {"Mexico": "fundus_mexico", "Drishti": "fundus_drishti"}
QUALITY = ("auroc", "auprc", "ppv", "npv", "ece", "nll", "brier")
SELECTION = ("aurc", "risk_at_90_coverage", "coverage_at_5_risk", "accepted_share", "missed_share")


class Benchmark:
    def __init__(self, data: Path, out: Path, cache: str, methods: Sequence[str], views: int) -> None:
        self.data, self.out, self.cache, self.methods, self.views = data, out, cache, methods, views
        self.pages = out / "benchmark"
        self.pages.mkdir(parents=True, exist_ok=True)
        self.sites = {name: load_labelled(data / folder, targets_of(TARGETS)) for name, folder in SITES.items()}
        self.last: Variant | None = None
        self.entries: dict[tuple[str, str, str, str], figures.Entry] = {}  # by site, disease, model and method
        self.sweeps: dict[tuple[str, str, str, str], list[Policy]] = {}

    def train(self, name: str, **settings: object) -> tuple[Bundle, list[Case]]:
        settings |= {"cache_dir": self.cache, "score_test": False, "targets": TARGETS}
        run = train_or_resume(SHIPPED, self.data / "fundus_odir", self.out / name, settings)
        return run, load_labelled(run.splits, run.targets)

    def variant(self, run: Bundle, method: str, score: str = "") -> Variant:
        folder, score = self.out / "variant", score or SCORES[method]
        self.last = Variant.of(run, folder, self.cache, self.last, score, method=method, views=self.views)
        return self.last

    def measure(self, model: str, run: Bundle, cases: Sequence[Case]) -> None:
        """Each method at home, and at each other site after calibrating on half of it."""
        for method in self.methods:
            say(f"Measuring {model} with {method}")
            variant = self.variant(run, method)
            calibration = variant.calibrate(cases)
            self._note("ODIR", model, method, variant, calibration, variant.read(cases, "test"))
            for site, local in self.sites.items():
                halves = self._halves(site, local)
                own = variant.calibrate(halves)
                self._note(site, model, method, variant, own, variant.read(halves, "test"))
                if site == "Drishti":  # all of it, under the calibration of ODIR
                    self._note("raters", model, method, variant, calibration, variant.read(local))

    def _halves(self, site: str, cases: Sequence[Case]) -> list[Case]:
        groups = group_cases(cases)
        parts = deal(worst_labels(cases, groups), {"calibration": 1, "test": 1}, 0)
        halves = [replace(case, split=parts[group]) for case, group in zip(cases, groups, strict=True)]
        write_label_table(halves, self.out / f"splits-{SITES[site]}.csv")
        return halves

    def _note(
        self, site: str, model: str, method: str, variant: Variant, calibration: Calibration, readings: list
    ) -> None:
        for disease, labelled in variant.labelled(variant.answer(calibration, readings)).items():
            key, fitted = (site, disease, model, method), calibration.targets[DISEASES.index(disease)]
            self.entries[key] = labelled, fitted
            if site != "raters":
                self.sweeps[key] = risk_sweep(labelled, fitted)

    def by_model_and_method(self, site: str) -> Iterator[str]:
        quality, selection = [], []
        for (at, disease, model, method), (labelled, _) in sorted(self.entries.items(), key=by_disease):
            if at != site:
                continue
            measured = bootstrap(selection_statistic(labelled), labelled.patients) | rates(labelled)
            selection.append([disease, model, method, *cells(measured, SELECTION)])
            if method not in OF_ONE_PASS:
                measured |= bootstrap(quality_statistic(labelled), labelled.patients)
                quality.append([disease, model, prediction_name(method), *cells(measured, QUALITY)])
        yield markdown(["", "model", "method", *(key.upper() for key in QUALITY[:-1]), "Brier"], quality)
        yield markdown(["", "model", "method", "AURC", *map(metric_name, SELECTION[1:])], selection)

    def ensemble_scores(self) -> str:
        columns = {d: self.entries["ODIR", d, "compact", "ensemble"][0] for d in DISEASES}
        qualities = {disease: compare_scores(labelled, labelled.wrong) for disease, labelled in columns.items()}
        names = [name for name in qualities[DISEASES[0]] if name != "error"]
        return markdown(["AURC", *columns], [[score_name(n), *(q[n].aurc for q in qualities.values())] for n in names])

    def sweep(self, model: str, site: str = "ODIR") -> str:
        rows = [
            [
                disease,
                p.name,
                f"{p.risk:.0%}" if p.risk else "",
                *(f"{e:.1%}" for e in (p.accepted, p.error, p.ppv, p.npv)),
                p.verdict,
            ]
            for disease in DISEASES
            for p in self.sweeps.get((site, disease, model, "msp"), [])
            if p.risk in (None, *SHOWN_RISKS)
        ]
        return markdown(["", "policy", "target", "accepted", "error", "PPV", "NPV", "outcome"], rows)

    def sweep_by_method(self, site: str) -> str:
        columns = [(name, risk) for name in ("certified", "plain threshold") for risk in SHOWN_RISKS]
        rows = []
        for (at, *names), policies in sorted(self.sweeps.items(), key=by_disease):
            if at == site:
                found = {(policy.name, policy.risk): policy for policy in policies}
                rows.append([*names, *(policy_cell(found[column]) for column in columns)])
        return markdown(["", "model", "method", *(f"{name}, {risk:.0%}" for name, risk in columns)], rows)

    def write_sweeps(self) -> None:
        rows = [
            [*key, p.name, p.risk, *(e.value for e in (p.accepted, p.error, p.ppv, p.npv)), p.verdict]
            for key, policies in self.sweeps.items()
            for p in policies
        ]
        names = ["site", "disease", "model", "method", "policy", "target", "accepted", "error", "ppv", "npv", "outcome"]
        write_text(self.pages / "target_risk.csv", pd.DataFrame(rows, columns=names).round(3).to_csv(index=False))

    def rater_table(self) -> str:
        rows = []
        for (site, _, model, method), (labelled, _) in self.entries.items():
            if site == "raters":
                agreed, disputed, p_value = by_rater_agreement(labelled)
                rows.append([model, method, *(f"{mean(part):.2g}" for part in (agreed, disputed)), p_text(p_value)])
        return markdown(["model", "method", "mean score, raters agree", "raters differ", "p"], rows)

    def augmented(self, model: str, run: Bundle, cases: Sequence[Case], each: int) -> str:
        """On some test patients with each disease and as many with none, all under the scaling of one pass."""
        test = [case for case in cases if case.split == "test" and len(case.labels) == len(DISEASES)]
        test = list({case.patient: case for case in np.random.default_rng(0).permutation(np.array(test))}.values())
        groups = [[c for c in test if c.labels[d]] for d in DISEASES] + [
            [c for c in test if not any(c.labels.values())]
        ]
        subset = list({case.path: case for group in groups for case in group[:each]}.values())
        one_pass, rows = self.variant(run, "msp").calibrate(cases), []
        for method in ("msp", "mc_dropout", "ensemble", "tta"):
            variant = self.variant(run, method)
            scored = replace(one_pass, targets=[replace(each, score=SCORES[method]) for each in one_pass.targets])
            for disease, labelled in variant.labelled(variant.answer(scored, variant.read(subset))).items():
                rows.append([disease, method, *cells(all_metrics(labelled), ("auroc", "auprc", "nll", "aurc"))])
        heading = f"{model} on {len(subset)} test photos, of one patient each, with {self.views} views.\n\n"
        return heading + markdown(["", "method", "AUROC", "AUPRC", "NLL", "AURC"], sorted(rows, key=by_first))

    def plots(self, models: Sequence[str]) -> None:
        def lines(places: dict[str, tuple[str, str]], pairs: dict[str, tuple[str, str]]) -> dict:
            return {c: {label: self.entries[(*at, *pair)] for label, pair in pairs.items()} for c, at in places.items()}

        home = {disease: ("ODIR", disease) for disease in DISEASES}
        away = {"dr in Mexico": ("Mexico", "dr"), "glaucoma in Drishti": ("Drishti", "glaucoma")}
        panels = (figures.roc, figures.precision_recall, figures.reliable, figures.coverage)
        for name, places in (("odir", home), ("other_sites", away)):
            by_model = lines(places, {model: (model, "msp") for model in models})
            figures.save_grid(self.pages / f"{name}_models.png", [("", panel, by_model) for panel in panels])
            rows = [(m, figures.risk_coverage, lines(places, {k: (m, k) for k in self.methods})) for m in models]
            figures.save_grid(self.pages / f"{name}_methods.png", rows)
            rows = [(model, figures.target_risk, lines(places, {"": (model, "msp")})) for model in models]
            figures.save_grid(self.pages / f"{name}_target_risk.png", rows)
        for model in models:
            pairs = {prediction_name(method): (model, method) for method in self.methods if method not in OF_ONE_PASS}
            rows = [("", panel, lines(home | away, pairs)) for panel in panels]
            figures.save_grid(self.pages / f"curves_{file_name(model)}.png", rows)
            self._by_method(f"scores_{file_name(model)}", figures.distributions, model, home | away)
        self._by_method("raters", figures.raters, "compact", {"compact": ("raters", "glaucoma")})

    def _by_method(self, name: str, panel: figures.Panel, model: str, places: dict[str, tuple[str, str]]) -> None:
        rows = [
            (row, panel, {method: {"": self.entries[(*at, model, method)]} for method in self.methods})
            for row, at in places.items()
        ]
        figures.save_grid(self.pages / f"{name}.png", rows)


def file_name(model: str) -> str:
    return model.lower().replace(" ", "_")


def prediction_name(method: str) -> str:
    return "one pass" if method == "msp" else method


def policy_cell(policy: Policy) -> str:
    if not policy.accepted.value:
        return "none"
    return f"{policy.accepted.value:.0%} at {policy.error.value:.1%}, {policy.verdict}"


def cells(measured: dict[str, Estimate], keys: Sequence[str]) -> list[str]:
    return [metric_text(key, measured[key]) for key in keys]


def mean(values: np.ndarray) -> Estimate:
    return bootstrap(lambda weights: {"mean": weights @ values / weights.sum()}, np.arange(len(values)))["mean"]


def by_disease(item: tuple[tuple[str, ...], object]) -> int:
    return DISEASES.index(item[0][1])


def by_first(row: list) -> int:
    return DISEASES.index(row[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cache", default="runs/cache")
    parser.add_argument("--retfound", metavar="FILE", help="RETFound-Green's weights, to add that model")
    parser.add_argument("--training-views", type=int, default=0, help="each costs a backbone pass; the preset has 3")
    parser.add_argument("--tta", action="store_true", help="test-time augmentation in every table and plot; slow")
    parser.add_argument("--tta-patients", type=int, default=15, help="without --tta: with each disease, and with none")
    parser.add_argument("--tta-views", type=int, default=6, help="the paper has 20")
    arguments = parser.parse_args()
    methods = (*METHODS, "tta") if arguments.tta else METHODS
    bench = Benchmark(arguments.data, arguments.out, arguments.cache, methods, arguments.tta_views)
    paper = {"preset": "paper", "training_views": arguments.training_views}
    runs = {"ViT": bench.train("vit", **paper), "ViT FLSD-53": bench.train("vit_flsd53", **paper, loss_kind="flsd53")}
    if arguments.retfound:
        runs["RETFound-Green"] = bench.train(
            "green", **paper, backbone="retfound_green", backbone_file=arguments.retfound
        )
    compact, cases = runs["compact"] = bench.train("compact", preset="compact")
    draws = repeated_draws(bench.variant(compact, "ensemble", "error"), load_calibration(compact.calibration), cases)
    for model, (run, splits) in runs.items():
        bench.measure(model, run, splits)
    bench.plots(list(runs))
    bench.write_sweeps()

    sections = {
        "ODIR test rows": [*bench.by_model_and_method("ODIR"), "![](odir_models.png)\n![](odir_methods.png)\n"],
        "Each method's curves": [f"{m}:\n\n![](curves_{file_name(m)}.png)\n" for m in runs],
        "The ensemble's scores, for compact": [bench.ensemble_scores()],
        "Each score, for right and for wrong answers": [f"{m}:\n\n![](scores_{file_name(m)}.png)\n" for m in runs],
        "Target-risk sweep, for ViT with one pass": [bench.sweep("ViT")],
        "Target-risk sweep, for compact with one pass": [bench.sweep("compact"), "![](odir_target_risk.png)\n"],
        f"{DRAWS} calibration draws, for compact": [draws],
        "Mexico: half to calibrate, half to test": list(bench.by_model_and_method("Mexico")),
        "Drishti: half to calibrate, half to test": [
            *bench.by_model_and_method("Drishti"),
            "![](other_sites_models.png)\n![](other_sites_methods.png)\n",
        ],
        "Target-risk sweep in Mexico and on Drishti, for compact with one pass": [
            *(bench.sweep("compact", site) for site in SITES),
            "![](other_sites_target_risk.png)\n",
        ],
        "Target-risk sweep, for every model and method": [
            "Each cell has the share accepted and the error among them. [target_risk.csv](target_risk.csv) has every "
            "target and policy, with PPV and NPV.\n",
            *(f"{site}:\n\n{bench.sweep_by_method(site)}" for site in ("ODIR", *SITES)),
        ],
        "Rater disagreement on Drishti": [bench.rater_table(), "![](raters.png)\n"],
    }
    write_page(bench.pages, sections)
    if not arguments.tta:
        sections["Test-time augmentation"] = [bench.augmented("compact", *runs["compact"], arguments.tta_patients)]
        write_page(bench.pages, sections)
    say(f"The benchmark is {bench.pages / 'README.md'}")


def write_page(folder: Path, sections: dict[str, list[str]]) -> None:
    lead = (
        "# Fundus benchmark\n\nWritten by `scripts/benchmarks/benchmark_fundus.py`; [the fundus page](../fundus.md) "
        f"gives the method and what it shows.\nRanges are 95% intervals by patient. {NOTICE}\n"
    )
    write_text(
        folder / "README.md",
        "\n".join([lead, *(f"## {title}\n\n" + "\n".join(parts) for title, parts in sections.items())]),
    )


if __name__ == "__main__":
    main()
