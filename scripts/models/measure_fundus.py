"""The tables of the `fundus_screening` model card."""

import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from scipy import special
from sklearn.linear_model import LogisticRegression

import outline_tables
from demur.anatomy.evidence import Outline
from demur.anatomy.fundus.disc import NO_DISC, TOO_WIDE
from demur.data.cases import Case
from demur.data.formats.outlines import read_outline_table
from demur.data.sources import load_labelled
from demur.evaluation.assessment import Assessment, TargetEvidence, assess
from demur.evaluation.intervals import Estimate, bootstrap, interval, resample
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import Ranking
from demur.evaluation.subgroups import subgroups
from demur.imaging import read_image
from demur.inference import Reader
from demur.inference.predictor import RawOutput
from demur.inference.reader import Results
from demur.report.names import metric_text, of
from demur.synthetic import degradations
from kept_outputs import results_of, run_once
from results import ACCURACY, SAVED, Table, side_by_side
from training_tables import FUNDUS_SITES, fundus_photos

NEVER_TRAINED_ON = ("mexico", "drishti", "eyepacs")
NAMES = {"mexico": "Mexico", "drishti": "Drishti", "eyepacs": "EyePACS", "idrid": "IDRiD"}
AT_HOME = ("auroc", "auprc", "ece", "accepted_share", "accepted_error", "missed_share", "set_coverage_1")
REPROCESSING = {
    "sharpened": (degradations.sharpen, 0.25),
    "softened": (degradations.blur, 0.15),
    "enlarged to 784 pixels": (degradations.downscale, 784),
    "saved again as JPEG of quality 70": (degradations.compress, 70),
}
_HEALTHY_EYES = 150


def tables(reader: Reader, data: Path) -> dict[str, Table]:
    results = {site: read(reader, data, site) for site in (*FUNDUS_SITES, *NEVER_TRAINED_ON)}
    sites = {site: assess(own.table, reader.targets, own.context) for site, own in results.items()}
    odir, outcomes = sites["odir"], sites["odir"].outcomes[""]
    shares = {"with none of those": outcomes.healthy_clear, "with any of those": outcomes.ill_clear}
    shares |= {f"with `{name}`": each for name, each in outcomes.by_target.items() if name != "dr_grade"}
    cleared = (
        f"{outcomes.healthy_clear:.1%} of healthy patients `clear`",
        f"{outcomes.ill_clear:.1%} of the ill `clear`",
    )
    return {
        "accuracy": [ACCURACY, *headlines(sites)],
        "saved": [SAVED, ("`fundus_screening`", *cleared)],
        "studies": [("patients", "number", "clear"), *((name, s.cases, f"{s:.1%}") for name, s in shares.items())],
        "photos": side_by_side({each.labelled.target.name: each.metrics for each in diseases(odir)}, AT_HOME),
        "grades": grades(sites),
        "promises": [
            ("target", "promise", "observed", "verdict"),
            *(
                (c.target or "whole studies", c.promise, f"{c.observed:.1%}", c.verdict)
                for c in odir.checks
                if "set_" not in c.metric
            ),
        ],
        "sites": elsewhere({site: each for site, each in sites.items() if site != "odir"}),
        "reprocessed": reprocessed(reader, results["odir"]),
        "subgroups": by_subgroup(odir),
        "gate": [
            ("site", "too poor to read", "no disc in view", "too wide a field"),
            *(referred(site, own) for site, own in results.items()),
        ],
        "ratio": ratios(data, {site: results[site] for site in ("origa", "drishti")}),
        "ratio_as_input": ratio_as_input(reader, data, results),
        "lesions": lesions(reader, data, results["odir"]),
    }


def read(reader: Reader, data: Path, site: str) -> Results:
    cases = load_labelled(data / f"fundus_{site}", reader.targets)
    return results_of(reader, [case for case in cases if site in NEVER_TRAINED_ON or case.split == "test"])


def name_of(site: str) -> str:
    return NAMES.get(site, site.upper())


def diseases(assessment: Assessment) -> list[TargetEvidence]:
    """Without the retinopathy grade, whose AUROC is that of `dr`."""
    return [each for each in assessment.evidence if each.labelled.target.binary]


def grades(sites: dict[str, Assessment]) -> Table:
    columns = {
        f"{name_of(site)} ({len(each.labelled)} photos)": each.metrics
        for site, assessment in sites.items()
        for each in assessment.evidence
        if each.labelled.target.graded
    }
    return side_by_side(columns, ("qwk", "accuracy", "set_coverage", "accepted_share"))


def headlines(sites: dict[str, Assessment]) -> list[tuple[str, ...]]:
    rows = []
    for home in diseases(sites["odir"]):
        target = home.labelled.target
        away = [
            (site, each) for site in NEVER_TRAINED_ON for each in sites[site].evidence if each.labelled.target == target
        ]
        others = "; ".join(f"{name_of(site)}: {each.metrics['auroc']}" for site, each in away) or "not measured"
        rows.append((target.disease, f"ODIR, {len(home.labelled):,}", f"AUROC {home.metrics['auroc']}", others))
    return rows


def elsewhere(sites: dict[str, Assessment]) -> Table:
    rows = [
        (
            name_of(site),
            "no" if site in NEVER_TRAINED_ON else "yes",
            each.labelled.target.name,
            f"{len(each.labelled)} ({each.labelled.ill.sum()})",
            *(metric_text(key, each.metrics[key]) for key in ("auroc", "missed_share")),
            "yes" if assessment.validated == "void" else "no",
        )
        for site, assessment in sites.items()
        for each in diseases(assessment)
    ]
    return [("site", "trained on", "target", "photos (ill)", "AUROC", "ill but accepted as healthy", "void"), *rows]


def by_subgroup(odir: Assessment) -> Table:
    by_group: dict[str, list[object]] = {}
    for each in diseases(odir):
        for group in subgroups(each.labelled):
            if group.column in ("sex", "age") and group.level != "unknown":
                by_group.setdefault(f"{group.column} {group.level}", []).append(group.metrics["auroc"])
    names = [each.labelled.target.name for each in diseases(odir)]
    return [("AUROC", *names), *((group, *areas) for group, areas in by_group.items())]


def reprocessed(reader: Reader, odir: Results) -> Table:
    """The change in each AUROC, on the same photographs, when their files are processed again."""
    targets = [target for target in reader.targets if target.binary]

    def areas(results: Results) -> list[np.ndarray]:
        rows = [LabelledRows.of(results.table, target, reader.calibration.promises) for target in targets]
        return [resample(Ranking(each.p_ill, each.ill).areas, each.patients)["auroc"] for each in rows]

    rows, before = [("change in the AUROC", *(target.name for target in targets))], areas(odir)
    for name, (degradation, strength) in REPROCESSING.items():
        alter = partial(degradations.degrade, degradation=degradation, strength=strength)
        after = areas(reader.run(odir.cases, name, alter))
        rows.append((name, *(f"{interval(new - old):+.3f}" for new, old in zip(after, before, strict=True))))
    return rows


def referred(site: str, results: Results) -> tuple[str, ...]:
    regions = [image.regions[0] for image in results.images]
    doubts = [each.evidence.doubt for each in regions]
    counts = sum(not each.gradable for each in regions), doubts.count(NO_DISC), doubts.count(TOO_WIDE)
    return name_of(site), *(of(each, len(regions)) for each in counts)


def ratios(data: Path, results: dict[str, Results]) -> Table:
    """Drishti's outlines taught the network, so only its held-out photographs count."""
    with tempfile.TemporaryDirectory() as folder:
        graded = outline_tables.all_discs(data, Path(folder)).query("split == 'test'").dropna(subset="cdr_vertical")
    rows = [("photographs", "measured", "mean difference from the graders", "AUROC for glaucoma")]
    for site, own in results.items():
        folder = (data / f"fundus_{site}").resolve()
        found = own.table.query("target == 'glaucoma'").merge(own.measurements[["image", "value"]], "left", "image")
        both = found.assign(image=[str(folder / name) for name in found.image]).merge(graded, on="image")
        known = both.dropna(subset="value")
        ranking = Ranking(known.value.to_numpy(float), known.label.to_numpy(int) > 0)
        area = bootstrap(ranking.areas, np.arange(len(known)))["auroc"]
        difference = mean_of((known.value - known.cdr_vertical).abs().to_numpy(float))
        rows.append((f"{name_of(site)}, held out", f"{len(known)} of {len(both)}", difference, area))
    experts = pd.read_csv(data / "fundus_drishti" / "cdr.csv").filter(like="cdr_rater").to_numpy().T
    apart = np.nanmean([np.abs(one - other) for one, other in combinations(experts, 2)], 0)
    return [*rows, ("two of Drishti's four experts, with each other", len(apart), mean_of(apart), "")]


def ratio_as_input(reader: Reader, data: Path, results: dict[str, Results]) -> Table:
    """What a logistic model of the network's odds and the ratio gains. ODIR's calibration pool fits it."""

    def measured(own: Results) -> pd.DataFrame:
        rows = (
            own.table.query("target == 'glaucoma'").merge(own.measurements[["image", "value"]]).dropna(subset="label")
        )
        return rows.assign(odds=special.logit(rows.p1.astype(float)), ill=rows.label.astype(int) > 0)

    pool = [
        case for case in fundus_photos(data) if case.extras["site"] == "odir" and case.split in ("val", "calibration")
    ]
    fitted_on, inputs = measured(results_of(reader, pool)), ["odds", "value"]
    model = LogisticRegression(C=100).fit(fitted_on[inputs], fitted_on.ill)
    table: list[tuple[object, ...]] = [("AUROC for glaucoma", "the network", "with the ratio", "gain")]
    for site in ("odir", "origa", "hygd"):
        rows = measured(results[site])
        alone, both = (
            resample(Ranking(np.asarray(score), rows.ill.to_numpy()).areas, pd.factorize(rows.patient)[0])["auroc"]
            for score in (rows.odds, model.decision_function(rows[inputs]))
        )
        gain = f"{interval(both - alone):+.3f}"
        table.append((f"{name_of(site)}, {len(rows)} measured", interval(alone), interval(both), gain))
    return table


def mean_of(values: np.ndarray) -> Estimate:
    return bootstrap(lambda weights: {"mean": np.average(values, weights=weights)}, np.arange(len(values)))["mean"]


def lesions(reader: Reader, data: Path, odir: Results, split: str = "test") -> Table:
    """A mark is right if an outlined lesion of its kind lies within its ring."""
    with tempfile.TemporaryDirectory() as folder:
        outline_tables.lesions(data, Path(folder)).to_csv(table := Path(folder, "lesions.csv"), index=False)
        rows = [row for row in read_outline_table(table, ("haemorrhage", "exudate")) if row.split == split]
        truth = [row.masks_on(read_image(row.path)) for row in rows]
    marks = marked(reader, [Case(str(row.path), row.path) for row in rows])
    right = [[is_right(mark, masks) for mark in own] for own, masks in zip(marks, truth, strict=True)]
    hits = np.array([hit for own in right for hit in own], float)
    photos = np.repeat(np.arange(len(right)), [len(own) for own in right])
    of_all = bootstrap(lambda weights: {"share": np.average(hits, weights=weights)}, photos)["share"]

    healthy = [case for case in odir.cases if case.labels.get("dr") == 0]
    answers = {case.image: odir.find(case.image)[1].regions[0] for case in healthy}
    found = [
        case
        for case in healthy
        if answers[case.image].gradable
        and any(each.is_finding and each.target.name == "dr" for each in answers[case.image].answers)
    ]
    anyway = marked(reader, healthy[:_HEALTHY_EYES])
    return [
        ("", "share"),
        (
            "IDRiD's held-out photographs whose strongest mark is right",
            of(sum(any(own[:1]) for own in right), len(rows)),
        ),
        (f"all {len(hits)} marks on them that are right", f"{of_all:.1%}"),
        (
            "ODIR's eyes without retinopathy that are shown a mark",
            of(sum(map(bool, marked(reader, found))), len(healthy)),
        ),
        ("the same, if every eye were marked", of(sum(map(bool, anyway)), len(anyway))),
    ]


def marked(reader: Reader, cases: Sequence[Case]) -> list[tuple[Outline, ...]]:
    """Each photograph's marks, the strongest first, whatever the model finds in it."""
    outputs = [each for each in run_once(reader.predictor, cases) if isinstance(each, RawOutput)]
    return [reader.predictor.marks(output, ["dr"]).outlines for output in outputs]


def is_right(mark: Outline, masks: dict[str, np.ndarray]) -> bool:
    ring = Image.new("1", masks[mark.label].shape[::-1])
    ImageDraw.Draw(ring).polygon(mark.points, fill=1)
    return bool((masks[mark.label][np.asarray(ring)] > 0.5).any())
