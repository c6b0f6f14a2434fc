"""Divide the reading of many files between the processes of torchrun. Every process gets the whole result."""

from collections.abc import Sequence

from demur.data.cases import Case, by_file
from demur.inference import Predictor, Reader
from demur.inference.predictor import RawOutput, Refusal
from demur.inference.reader import Results
from demur.system import processes


def shared_outputs(predictor: Predictor, cases: Sequence[Case], description: str) -> list[RawOutput | Refusal]:
    shares = processes.gather(predictor.run(_own_share(cases), description))
    return [output for share in shares for output in share]


def shared_results(reader: Reader, cases: Sequence[Case], description: str = "Reading") -> Results:
    return reader.results(shared_outputs(reader.predictor, cases, description))


def _own_share(cases: Sequence[Case]) -> list[Case]:
    """A run of neighbouring files, so that the shares joined by rank are in the order of `cases`."""
    files = by_file(cases)
    start, end = (len(files) * rank // processes.count() for rank in (processes.rank(), processes.rank() + 1))
    return [case for rows in files[start:end] for case in rows]
