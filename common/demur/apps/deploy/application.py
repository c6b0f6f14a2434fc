"""The graph on the MONAI Deploy App SDK: select a study's images, read them, and write the results.

The SDK's own loader drops files without a trace, and keeps one image of those at the same position; its selector
takes or leaves whole series. Radiographs and photographs are judged one by one, so the first operator is ours too.
"""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Operator, OperatorSpec, RuntimeEnv
from monai.deploy.core.arg_parser import parse_args, set_up_logging

import demur
from demur.console import NOTICE, count, say, warn
from demur.errors import DemurError
from demur.files import write_json
from demur.inference import Reader
from demur.inference.overlay import Overlays
from demur.pacs.selection import Rules, rules_of, select
from demur.pacs.writing import DicomWriter
from demur.workflows.outputs import output_folder

FORMAT_VERSION = 1
RESULTS = "results.json"


class SelectImages(Operator):
    def __init__(self, app: Application, *conditions: Any, folder: Path, rules: Rules) -> None:
        self.folder, self.rules = folder, rules
        super().__init__(app, *conditions, name="select_images")

    def setup(self, spec: OperatorSpec) -> None:
        spec.output("selection")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        op_output.emit(select(self.folder, self.rules), "selection")


class ReadImages(Operator):
    def __init__(self, app: Application, reader: Reader) -> None:
        self.reader = reader
        super().__init__(app, name="read_images")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("selection")
        spec.output("results")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        cases = op_input.receive("selection").cases
        op_output.emit([self.reader.run(cases)] if cases else [], "results")


class WriteResults(Operator):
    """The DICOM objects, and last of all `results.json`, so that its presence means that the folder is complete."""

    def __init__(self, app: Application, reader: Reader, folder: Path) -> None:
        self.reader, self.folder = reader, folder
        super().__init__(app, name="write_results")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("selection")
        spec.input("results")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        selection, batches = op_input.receive("selection"), op_input.receive("results")
        passed_over = selection.passed_over
        images, warnings = [], ["No image of this study suits the bundle."]
        for results in batches:
            writer = DicomWriter(self.reader, selection.cases, results, Overlays(self.reader, results))
            filed, warnings = writer.save(self.folder), writer.warnings
            images = [asdict(image) | asdict(filed[image.image]) for image in writer.images]
        bundle = self.reader.bundle
        model = {"name": bundle.name, "version": bundle.metadata["version"]}
        write_json(
            self.folder / RESULTS,
            {
                "format_version": FORMAT_VERSION,
                "notice": NOTICE,
                "model": model | {"weights_sha256": self.reader.predictor.weights_sha256},
                "warnings": warnings,
                "images": images,
                "passed_over": [{"image": name, "reason": reason} for name, reason in passed_over.items()],
            },
        )
        for warning in warnings:
            warn(warning)
        refused = sum(bool(image["refusal"]) for image in images)
        say(
            f"Read {count(len(images) - refused, 'image')}, refused {refused:,} and passed over "
            f"{count(len(passed_over), 'file')}; see {self.folder / RESULTS}\n{NOTICE}"
        )


class DemurApplication(Application):
    def __init__(self, reader: Reader, study: Path, out: Path) -> None:
        self.reader, self.rules, self.study, self.out = reader, rules_of(reader.bundle), study, out
        super().__init__()

    def compose(self) -> None:
        selecting = SelectImages(self, CountCondition(self, 1), folder=self.study, rules=self.rules)
        reading, writing = ReadImages(self, self.reader), WriteResults(self, self.reader, self.out)
        self.add_flow(selecting, reading, {("selection", "selection")})
        self.add_flow(selecting, writing, {("selection", "selection")})
        self.add_flow(reading, writing, {("results", "results")})


def run_application(argv: list[str], models: Path) -> None:
    """Paths come from the SDK's usual options, or else from its environment variables, as in a container."""
    given, usual = parse_args(argv), RuntimeEnv({"model": ("HOLOSCAN_MODEL_PATH", str(models))})
    set_up_logging(given.log_level or "WARN")
    os.environ.setdefault("HOLOSCAN_LOG_LEVEL", given.log_level or "WARN")
    study, out = Path(given.input or usual.input), Path(given.output or usual.output)
    if not study.is_dir():
        raise DemurError(f"{study} is not a folder; give the folder of a DICOM study as --input")
    if (out / RESULTS).exists():
        raise DemurError(f"{out} already holds {RESULTS}; give another folder as --output")
    reader = demur.load(_bundle_in(Path(given.model or usual.model)))
    DemurApplication(reader, study, output_folder(out, "deploy", ())).run()


def _bundle_in(folder: Path) -> Path:
    """The folder itself, or the one bundle in it, as the packager lays models out."""
    found = [*folder.glob("configs/metadata.json"), *folder.glob("*/configs/metadata.json")]
    if len(found) != 1:
        raise DemurError(f"{folder} holds {count(len(found), 'bundle')}; give the folder of one as --model")
    return found[0].parents[1]
