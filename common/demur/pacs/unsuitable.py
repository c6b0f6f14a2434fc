"""An image that does not suit a bundle, as an entry of its study's results, without the cost of decoding it."""

from dataclasses import replace

from pydicom import Dataset

from demur.anatomy.suitability import Suitability
from demur.data.cases import Case, with_header
from demur.imaging.dicom_header import discreetly, header_of
from demur.inference.predictor import Refusal


def unsuitable_entry(case: Case, dataset: Dataset, suitability: Suitability) -> Refusal | None:
    """None if the image suits. Otherwise its study still needs to know of it: it may be the only view of one side."""
    with discreetly():
        header = header_of(dataset, also=suitability.values)
        objection = suitability.objection(header)
    if not objection:
        return None
    return Refusal(replace(with_header(case, header), side=header.side), objection, header, suits=False)
