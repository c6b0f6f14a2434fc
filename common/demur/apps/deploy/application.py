"""The graph on the MONAI Deploy App SDK: select a study's images, read them, and write the results.

The SDK's own loader drops files without a trace, and keeps one image of those at the same position; its selector
takes or leaves whole series. Radiographs and photographs are judged one by one, so the first operator is ours too.
"""

import os
from pathlib import Path
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Operator, OperatorSpec, RuntimeEnv
from monai.deploy.core.arg_parser import parse_args, set_up_logging

import demur
from demur.anatomy.suitability import Suitability
from demur.apps.deploy.results import RESULTS, read_selection, write_folder_results
from demur.inference import Reader
from demur.pacs.sources import select
from demur.results.folder import OutputFolder
from demur.system.console import count
from demur.system.errors import DemurError


class SelectImages(Operator):
    def __init__(self, app: Application, *conditions: Any, folder: Path, rules: Suitability) -> None:
        self.folder, self.rules = folder, rules
        super().__init__(app, *conditions, name="select_images")

    def setup(self, spec: OperatorSpec) -> None:
        spec.output("selection")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        op_output.emit(select(self.folder, self.rules), "selection")


class ReadImages(Operator):
    def __init__(self, app: Application, reader: Reader, folder: Path) -> None:
        self.reader, self.folder = reader, folder
        super().__init__(app, name="read_images")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("selection")
        spec.output("reading")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        op_output.emit(read_selection(self.reader, self.folder, op_input.receive("selection")), "reading")


class WriteResults(Operator):
    def __init__(self, app: Application, reader: Reader, folder: Path) -> None:
        self.reader, self.folder = reader, folder
        super().__init__(app, name="write_results")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("reading")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        write_folder_results(self.reader, op_input.receive("reading"), self.folder)


class DemurApplication(Application):
    def __init__(self, reader: Reader, study: Path, out: Path) -> None:
        self.reader, self.rules, self.study, self.out = reader, Suitability.of(reader.bundle), study, out
        super().__init__()

    def compose(self) -> None:
        selecting = SelectImages(self, CountCondition(self, 1), folder=self.study, rules=self.rules)
        reading, writing = ReadImages(self, self.reader, self.study), WriteResults(self, self.reader, self.out)
        self.add_flow(selecting, reading, {("selection", "selection")})
        self.add_flow(reading, writing, {("reading", "reading")})


def run_application(argv: list[str], models: Path) -> None:
    """Paths come from the SDK's usual options, or else from its environment variables, as in a container."""
    given, usual = parse_args(argv), RuntimeEnv({"model": ("HOLOSCAN_MODEL_PATH", str(models))})
    set_up_logging(given.log_level or "WARN")
    os.environ.setdefault("HOLOSCAN_LOG_LEVEL", given.log_level or "WARN")
    study, out = Path(given.input or usual.input), Path(given.output or usual.output)
    if not study.is_dir():
        raise DemurError(f"{study} is not a folder; give the folder of a DICOM study as --input")
    with OutputFolder(out, "deploy"):
        if (out / RESULTS).exists():
            raise DemurError(f"{out} already holds {RESULTS}; give another folder as --output")
        reader = demur.load(_bundle_in(Path(given.model or usual.model)))
        DemurApplication(reader, study, out).run()


def _bundle_in(folder: Path) -> Path:
    """The folder itself, or the one bundle in it, as the packager lays models out."""
    found = [*folder.glob("configs/metadata.json"), *folder.glob("*/configs/metadata.json")]
    if len(found) != 1:
        raise DemurError(f"{folder} holds {count(len(found), 'bundle')}; give the folder of one as --model")
    return found[0].parents[1]
