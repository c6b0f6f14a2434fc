"""The model card of a bundle that a user trained, recalibrated or exported."""

from collections.abc import Mapping
from typing import Any

from demur.bundle.folder import Bundle
from demur.report.names import metric_name, metric_text
from demur.system.console import NOTICE, SYNTHETIC_NOTICE
from demur.system.files import write_text
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.statement import statement
from demur.workflows.reporting import Metrics, headline_keys

_ORIGINAL = "\n## The card of the original bundle\n\n"
_EXPORTED = "This copy is exported to ONNX, and only predicts. Grad-CAM and fine-tuning need the original.\n"


def write_trained_card(bundle: Bundle, calibration: Calibration, settings: Mapping[str, Any], test: Metrics) -> None:
    training = bundle.metadata["training"]
    results = [
        f"| {target} | {metric_name(key)} | {metric_text(key, measured[key])} |"
        for target, measured in test.items()
        for key in headline_keys(measured)
    ]
    lines = [
        *_opening(bundle),
        "## Data\n",
        "Images: " + ", ".join(f"{number:,} {split}" for split, number in training["images"].items()) + ".",
        f"Their fingerprint is `{training['data_fingerprint']}`. Add their source before you share this bundle.",
        "\n## Promises\n",
        *statement(calibration),
        "\n## Results on the test split\n",
        *(["| target | metric | value (95% interval) |", "|---|---|---|", *results] if test else ["Not scored."]),
        "\n## Training\n",
        f"The weights are those of epoch {training['best_epoch']} of {training['epochs']}.",
        f"The card of the shipped `{bundle.name}` describes the method, and where it departs from its paper.\n",
        "| setting | value |\n|---|---|",
        *(f"| `{key}` | {value} |" for key, value in settings.items()),
    ]
    write_text(bundle.card, "\n".join(lines) + "\n")


def write_recalibrated_card(bundle: Bundle, calibration: Calibration) -> None:
    """The new promises, above the card that the bundle came with."""
    done = "adapted and recalibrated" if calibration.adaptation else "recalibrated"
    original = bundle.card.read_text(encoding="utf-8").rpartition(_ORIGINAL)[2] if bundle.card.is_file() else ""
    lines = [
        *_opening(bundle),
        f"It was {done} on {bundle.metadata['recalibrated']['images']:,} local images, with the same weights;",
        "these promises replace those of the original card, whose figures were not measured on these images.\n",
        *statement(calibration),
    ]
    write_text(bundle.card, "\n".join(lines) + "\n" + _ORIGINAL + original)


def write_exported_card(bundle: Bundle) -> None:
    """A note under the title of the card that the bundle came with."""
    card = bundle.card.read_text(encoding="utf-8") if bundle.card.is_file() else f"# {bundle.name}\n"
    title, _, rest = card.partition("\n")
    write_text(bundle.card, f"{title}\n\n{_EXPORTED}{rest}")


def _opening(bundle: Bundle) -> list[str]:
    metadata = bundle.metadata
    drawn = [f"**{SYNTHETIC_NOTICE}**\n"] if bundle.synthetic else []
    exported = [_EXPORTED] if bundle.exported else []
    return [f"# {bundle.name}\n", *exported, f"{metadata['description']}\n", f"**{NOTICE}**\n", *drawn]
