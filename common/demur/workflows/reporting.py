"""The report of a table of predictions, from Demur or from any other model, without torch."""

from pathlib import Path

from demur.evaluation import Costs
from demur.evaluation.located import Located
from demur.report.evaluation import write_report
from demur.results.any_model import read_results
from demur.results.context import Context
from demur.system.console import say
from demur.system.locks import job
from demur.workflows.outputs import REPORT_FILES, Out, output_folder
from demur.workflows.summary import closing_lines, log_evaluation


@job
def report(
    path: Path, out: Out, costs: Costs, ill_from: int | None = None, unordered: bool = False, overwrite: bool = False
) -> None:
    folder = output_folder(out, "report", REPORT_FILES, overwrite, [path])
    table, context = read_results(path), Context.beside(path)
    metrics = write_report(
        table, context.targets_of(table, ill_from, unordered), context, folder, costs, located=Located.beside(path)
    )
    log_evaluation(metrics, folder, "reports", {"model": context.model})
    say("\n".join(closing_lines(metrics, folder)))
