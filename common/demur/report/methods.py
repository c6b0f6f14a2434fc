"""A paper's methods, written from a run's own settings, and where each item of CLAIM and TRIPOD+AI is answered."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from demur import __version__
from demur.bundle.folder import Bundle
from demur.config.entries import plain_settings
from demur.evaluation.assessment import Assessment
from demur.evaluation.intervals import resamples_for
from demur.report.conclusion import conclude
from demur.report.names import markdown, score_name
from demur.system.console import count
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.statement import listed, percent

AUTHOR = "**Author to supply.**"

_UNFAMILIAR = "if its features lay farther from the reference images' than those of 99% of the calibration patients"
_SECTIONS = {
    "Data": ("task", "reference", "partitions", "disjoint", "missing"),
    "Model": ("preprocessing", "model", "initialisation", "training", "selection", "ensemble", "software"),
    "Calibration and referral": ("updating", "thresholds", "poor_input"),
    "Statistics": ("metrics", "uncertainty", "sites", "robustness"),
}
_PARTS = {
    "whole_picture": "Each image was taken whole",
    "whole_radiograph": "Each radiograph was taken whole",
    "find_retina": "Each photograph was cropped to its field of view",
    "KneeFinder": "Each knee was located by a detector",
    "PaddedFraming": "scaled with its proportions kept and padded",
    "KneeFraming": "cut to a band around the joint line and scaled",
    "ResizedFraming": "resized",
    "MonaiFraming": "brought by the model's own transforms",
}


@dataclass(frozen=True)
class Methods:
    """What is known of a run: whole sentences, by topic. A topic that is not known is missing."""

    facts: Mapping[str, str]

    @property
    def text(self) -> str:
        """`methods.md`."""
        parts = [
            "# Methods",
            "<!-- Written by Demur from this run's settings. checklist.md lists what only the authors can add. -->",
        ]
        for title, topics in _SECTIONS.items():
            if sentences := [self.facts[topic] for topic in topics if topic in self.facts]:
                parts += [f"## {title}", " ".join(sentences)]
        return "\n\n".join(parts) + "\n"


def methods_of(
    assessment: Assessment, sizes: Mapping[str, str], bundle: Bundle | None, trained: bool, robustness: bool
) -> Methods:
    """`sizes` has each split's images and patients in words. `trained`: whether this run trained the bundle."""
    facts = _of_data(assessment, sizes, trained) | _of_statistics(assessment, robustness)
    facts["software"] = f"The analysis used Demur {__version__}."
    if bundle is None:
        facts["model"] = "The model's outputs were given to Demur as a table."
    else:
        facts |= _of_model(bundle)
    if calibration := assessment.context.calibration:
        facts |= _of_calibration(calibration)
    return Methods({topic: text for topic, text in facts.items() if text})


def _of_data(assessment: Assessment, sizes: Mapping[str, str], trained: bool) -> dict[str, str]:
    table, context = assessment.table, assessment.context
    targets = [target for target in assessment.targets if target.name in set(table.target[table.label.notna()])]
    lines = [f"grade {t.ill_from} or more of 0 to {t.classes - 1} counted as {t.disease}" for t in targets if t.graded]
    partitions = listed([f"{size} for {name}" if len(sizes) > 1 else size for name, size in sizes.items()], "and")
    disjoint = "The data named no patients, so each image counted as one."
    if "patient" in table:
        disjoint = "No patient, and no copy of an image, was in two splits." * trained
    if context.seen:
        disjoint += f" The model had been trained or calibrated on {context.seen:,} of the scored images."
    dates = sorted(date for date in table.date.unique() if date) if "date" in table else []
    devices = sorted(device for device in table.device.unique() if device) if "device" in table else []
    return {
        "task": f"We {'developed and ' * trained}evaluated a model for {listed([t.disease for t in targets], 'and')}.",
        "reference": f"In the reference standard, {listed(lines, 'and')}." * bool(lines),
        "partitions": f"The data were {partitions}.",
        "disjoint": disjoint.strip(),
        "missing": (
            "Nothing was imputed. Images with no label were left out. An image that got no answer counted as "
            "referred in the shares of all cases, and not in the other metrics."
        ),
        "dates": f"The scored images were taken from {dates[0]} to {dates[-1]}." if dates else "",
        "devices": f"The headers name these devices: {', '.join(devices)}." * bool(devices),
        "result": conclude(assessment).sentence,
        "limits": " ".join(context.warnings),
    }


def _of_model(bundle: Bundle) -> dict[str, str]:
    metadata, manifest = bundle.metadata, bundle.manifest
    entries = plain_settings(bundle.read_config("inference"))
    rows, columns = metadata["network_data_format"]["inputs"]["image"]["spatial_shape"]
    locator, framing = (_name_of(part) for part in (manifest.locator, manifest.framing))
    located = _PARTS.get(locator, f"Each region was located by {locator}")
    network = (
        f"a neural network with a {entries['backbone']} backbone" if entries.get("backbone") else "a neural network"
    )
    if wrapped := metadata.get("wrapped"):
        network = f"a network that was trained elsewhere ({wrapped['source']})"
    facts = {
        "preprocessing": f"{located}, then {_PARTS.get(framing, f'framed by {framing}')} to {rows} x {columns} pixels.",
        "model": f"The model was {bundle.name} {bundle.version}, {network}."
        + " Its outputs were averaged over each image and its mirror image." * bool(entries.get("mirror")),
        "poor_input": (
            "An image was referred whatever its score if it failed the bundle's checks of suitability"
            + f", or {_UNFAMILIAR}" * ("features" in metadata["network_data_format"]["outputs"])
            + "."
        ),
        "ensemble": "It was an ensemble of several trained networks." * ("ensemble" in metadata),
    }
    training = metadata.get("training", {})
    if "best_epoch" in training and bundle.config("train").is_file():
        facts |= _of_training(bundle.read_config("train"), training)
    return facts


def _of_training(config: Mapping[str, Any], training: Mapping[str, Any]) -> dict[str, str]:
    """A run's train.json has the values that it was trained with, presets and overrides included."""
    settings = plain_settings(config)
    start = "the backbone's published weights" if settings.get("pretrained", True) else "random weights"
    if parent := settings.get("finetune_from"):
        start = f"the weights of the bundle {str(parent).rstrip('/').rpartition('/')[2]}"
    wanted = {
        "batch_size": "batch size",
        "learning_rate": "learning rate",
        "weight_decay": "weight decay",
        "seed": "seed",
    }
    values = ", ".join(f"{name} {settings[key]}" for key, name in wanted.items() if settings.get(key) is not None)
    sentence = (
        f"It was trained for {count(training['epochs'], 'epoch')} with {_name_of(config.get('optimizer'))} ({values}) "
        f"and the loss {_name_of(config.get('loss'))}."
    )
    if isinstance(augmentation := config.get("augmentation"), dict):
        sentence += f" Training images were augmented ({_arguments(augmentation, settings) or 'with the defaults'})."
    chosen = "the last" if settings.get("keep_last") else "which scored best on the tuning split"
    code = {name.removesuffix(".version"): version for name, version in training.get("code", {}).items()}
    used = [f"{title} {code[name]}" for name, title in (("monai", "MONAI"), ("torch", "PyTorch")) if name in code]
    libraries = f", and training {listed(used, 'and')}" * bool(used)
    return {
        "initialisation": f"Training started from {start}.",
        "training": sentence,
        "selection": f"The weights of epoch {training['best_epoch']}, {chosen}, were kept.",
        "software": f"The analysis used Demur {__version__}{libraries}.",
    }


def _name_of(component: Any) -> str:
    return str(component.get("_target_")).rpartition(".")[2] if isinstance(component, dict) else "the config's own"


def _arguments(component: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Those that are in use, with each reference to a setting replaced by its value."""
    values = {
        key: settings.get(v[1:]) if str(v).startswith("@") else v for key, v in component.items() if key[0] != "_"
    }
    return ", ".join(f"{key} {json.dumps(value)}" for key, value in values.items() if value)


def _of_calibration(calibration: Calibration) -> dict[str, str]:
    promises, plan = calibration.promises, calibration.plan
    who = {
        "held_out": "who had no part in fitting or tuning",
        "pooled": "who had also been used for that scaling, which makes the guarantees approximate",
        "cross_fitted": "by cross-fitting, which makes the guarantees approximate",
    }[plan.rows]
    scores = listed(list(dict.fromkeys(score_name(fitted.score) for fitted in calibration.targets)), "and")
    number = max(fitted.patients for fitted in calibration.targets)
    graded = [target for target in calibration.questions if target.graded]
    thresholds = (
        f"The outputs were scaled to probabilities, and thresholds were then set on {count(number, calibration.unit)}, "
        f"{who}. Split conformal prediction gave sets of plausible answers with {percent(1 - promises.alpha)} "
        f"coverage. An answer was accepted if its uncertainty ({scores}) was below a threshold, and else referred to a "
        f"reader. The thresholds were tested in a fixed sequence with exact binomial tests (Learn then Test), so that "
        f"with {percent(1 - promises.delta)} confidence at most {percent(promises.max_error)} of the answers accepted "
        f"as healthy, and of those accepted as ill, are wrong, and at most {percent(promises.max_missed)} of the ill "
        f"are accepted as healthy."
    )
    if graded:
        thresholds += f" A grade counted as wrong if it was {promises.wrong_means(graded[0])}."
    if lacking := [f.target.disease for f in calibration.targets if any(r.threshold is None for r in f.rules)]:
        thresholds += (
            f" For {listed(lacking, 'and')}, not every kind of answer could be certified; those were all referred."
        )
    adapted = "The network's output was first corrected for this site from its features, with its weights unchanged."
    return {
        "thresholds": f"{thresholds} The calibration's identifier is {calibration.identifier}.",
        "updating": adapted if calibration.adaptation else "",
    }


def _of_statistics(assessment: Assessment, robustness: bool) -> dict[str, str]:
    evidence = assessment.evidence
    metrics = "We report accuracy and Cohen's kappa"
    if any(each.labelled.target.graded for each in evidence):
        metrics = "We report accuracy and the quadratic weighted kappa"
    if two_sided := any(each.labelled.target.ill_from is not None for each in evidence):
        metrics += ", sensitivity, specificity, predictive values and likelihood ratios"
    if two_sided and any(each.labelled.ranked for each in evidence):
        metrics += (
            "; the area under the ROC curve; the calibration slope and intercept, the Brier score and the expected "
            "calibration error in 15 bins; and net benefit"
        )
    uncertainty = (
        "All intervals are 95% intervals. Those of shares are Clopper-Pearson intervals at the effective sample size, "
        "which allows for several images of one patient, and those of likelihood ratios use the log method. The "
        f"others come from {resamples_for(len(evidence[0].labelled)):,} bootstrap resamples of patients"
        f"{' (200 within a site)' * bool(assessment.sites)}."
    )
    if assessment.error_checks:
        uncertainty += (
            " A limit on errors counted as met if its whole interval lay within it, and a mixture likelihood ratio "
            "that allows for repeated looks agreed; and as broken if the whole interval lay beyond it."
        )
    changes = "Up to 200 images were read again after rotation, added noise and blur, each at three strengths."
    return {
        "metrics": f"{metrics}.",
        "uncertainty": uncertainty,
        "sites": f"Each of the {len(assessment.sites)} sites was judged by itself." * bool(assessment.sites),
        "robustness": changes * robustness,
    }


_FILES = {
    "flow": "See flow.svg.",
    "table1": "See table1.csv.",
    "numbers": "See metrics.csv, and the report's figures and subgroups.",
    "failures": "The report's Worst cases lists the surest errors.",
}
# Each item: its number, its subject in short, and the topics that answer it. After a "+", the authors must add to them.
_CLAIM = """\
1|Title or abstract names the AI method|
2|Summary of the study|
3|Background and intended use|
4|Aims and hypotheses|
5|Prospective or retrospective|
6|Goal of the study|task
7|Sources of data|dates +
8|Inclusion and exclusion criteria|flow +
9|Preprocessing|preprocessing
10|Selection of subsets|partitions +
11|De-identification|
12|Missing data|missing
13|Acquisition protocol|devices +
14|Definition of the reference standard|reference +
15|Why that reference standard|
16|Source of the annotations|
17|Annotation of the test set|
18|Variability between and within raters|
19|Assignment to partitions|partitions +
20|Level at which partitions are disjoint|disjoint
21|Intended sample size|
22|Description of the model|model +
23|Software|software
24|Initialisation|initialisation
25|Training|training
26|Selection of the final model|selection
27|Ensembling|ensemble
28|Metrics|metrics
29|Significance and uncertainty|uncertainty
30|Robustness or sensitivity analysis|robustness
31|Explainability|
32|Evaluation on internal data|partitions +
33|Testing on external data|sites +
34|Trial registration|
35|Numbers included and excluded|flow
36|Characteristics of each partition|table1
37|Performance with its uncertainty|numbers
38|Diagnostic performance and its precision|result numbers
39|Analysis of failures|failures +
40|Limitations|limits +
41|Implications for practice|
42|Full protocol or technical details|
43|Availability of software, model and data|software +
44|Funding|"""
_TRIPOD = """\
1|Title|
2|Abstract|
3a|Context and rationale|
3b|Target population and intended use|
3c|Known health inequalities|
4|Objectives|task +
5a|Sources of data|
5b|Dates|dates
6a|Setting and centres|sites +
6b|Eligibility|
6c|Treatments|
7|Data preparation and quality checks|preprocessing poor_input
8a|Definition of the outcome|reference +
8b|Who assessed the outcome|
8c|Blinding of the outcome's assessment|
9a|Choice of predictors|
9b|Definition of predictors|preprocessing +
9c|Who assessed the predictors|
10|Sample size|
11|Missing data|missing
12a|Use and partition of the data|partitions disjoint
12b|Handling of predictors|preprocessing
12c|Type of model, and its building|model training selection +
12d|Heterogeneity across clusters|sites
12e|Measures of performance|metrics uncertainty
12f|Updating of the model|updating
12g|How predictions were calculated|model software
13|Class imbalance|
14|Fairness|
15|Output and thresholds|thresholds
16|Differences between development and evaluation data|table1 +
17|Ethical approval|
18a|Funding|
18b|Conflicts of interest|
18c|Protocol|
18d|Registration|
18e|Data sharing|
18f|Code sharing|software +
19|Patient and public involvement|
20a|Flow of participants|flow
20b|Characteristics|table1
20c|Comparison with the development data|table1 +
21|Participants and events in each analysis|partitions table1
22|Specification of the model|model +
23a|Performance with intervals|result numbers
23b|Performance across clusters|sites
24|Results of updating|updating +
25|Interpretation|
26|Limitations|limits +
27a|Poor or missing input in use|poor_input
27b|What users must do and know|
27c|Next steps|"""


def checklist(methods: Methods) -> str:
    """`checklist.md`: every item by its number, either filled in or marked as the authors' to supply."""
    known = {**methods.facts, **_FILES}

    def rows(items: str) -> list[list[str]]:
        found = []
        for number, subject, topics in (line.split("|") for line in items.splitlines()):
            sentences = [known[topic].replace("|", "/") for topic in topics.split() if topic in known]
            found.append([number, subject, " ".join(sentences + [AUTHOR] * (not sentences or "+" in topics))])
        return found

    header = ("Item", "Subject", "Answer")
    return "\n".join(
        [
            "# Reporting checklists\n",
            "<!-- Written by Demur. The subjects are shortened: take each item's wording from its guideline. -->\n",
            "## CLAIM 2024\n",
            "Tejani and others, Radiology: Artificial Intelligence 2024; doi:10.1148/ryai.240300.\n",
            markdown(header, rows(_CLAIM)),
            "## TRIPOD+AI\n",
            "Collins and others, BMJ 2024; doi:10.1136/bmj-2023-078378.\n",
            markdown(header, rows(_TRIPOD)),
        ]
    )
