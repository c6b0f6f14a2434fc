"""Which row of a label table speaks of which region of a picture."""

from collections.abc import Sequence
from dataclasses import replace

from demur.anatomy.regions import Region
from demur.data.cases import Case


def match_cases(cases: Sequence[Case], regions: Sequence[Region], header_side: str = "") -> list[tuple[Case, Region]]:
    """For each region of one picture, the table row that speaks of it, with the side filled in.

    A row with a side belongs to that side's region, and a row with none to all of them. A region that no row
    speaks of gets no labels, rather than its neighbour's. Where sides cannot be matched, each row is doubted, so
    that it is referred and still counted.
    """
    by_side = {case.side: case for case in cases}
    if any(region.side for region in regions):
        unlisted = replace(cases[0], labels={}, extras=_shared_extras(cases[0]))
        return [(replace(by_side.get(r.side, by_side.get("", unlisted)), side=r.side), r) for r in regions]
    if len(by_side) == len(regions) == 1:
        return [(replace(cases[0], side=cases[0].side or header_side), regions[0])]
    if set(by_side) == {""}:
        return [(cases[0], region) for region in regions]
    doubt = regions[0].doubt or "the table lists both sides, but only one was found"
    return [(case, replace(regions[0], doubt=doubt)) for case in by_side.values()]


def _shared_extras(case: Case) -> dict[str, str]:
    return {name: value for name, value in case.extras.items() if "_rater" not in name}
