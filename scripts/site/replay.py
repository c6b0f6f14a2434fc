"""Real knees through a running site:  python scripts/site/replay.py STORY BUNDLE DATA OUT

DATA holds knee_india and knee_oai, and OUT becomes the site. The data sets' grades stand in for the readers.
In the story "shadow", India's knees take the bundle from shadow to live. In "change", a site goes live on OAI's
knees, and is then sent India's until it is suspended. India's come one study at a time. It prints Markdown.
"""

import argparse
import logging
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sqlalchemy import select

from demur.bundle.folder import Bundle
from demur.data.seen import find_near_duplicates
from demur.evaluation.intervals import exact_interval
from demur.imaging import read_image
from demur.imaging.picture import signature
from demur.report.names import markdown
from demur.site.commissioning import commission
from demur.site.demo import Player, Scene
from demur.site.folder import create_site
from demur.site.schema import Report, Study
from demur.site.service import running
from demur.site.status import status_of

STUDIES_A_DAY = 40
READS_BETWEEN_TRIALS = 50
LIVE_OAI_STUDIES = 150


def scenes(folder: Path, rows: pd.DataFrame, prefix: str, first: int = 0) -> Iterator[Scene]:
    """Every study names the same device, so that only the pictures and the reads can tell the sources apart."""
    for number, row in enumerate(rows.to_dict("records")):
        picture = Image.open(folder / row["image"])
        pixels = np.asarray(picture if picture.mode.startswith("I;16") else picture.convert("L"))
        day = date(2025, 1, 1) + timedelta(days=(first + number) // STUDIES_A_DAY)
        yield Scene(f"{prefix}{number}", pixels, {"kl": row["kl"]}, day, side=row.get("side", ""), device="Replay")


def india(data: Path, seed: int, first: int = 0) -> Iterator[Scene]:
    """In a random order, with one of each set of near-duplicates."""
    folder = data / "knee_india"
    rows = pd.read_csv(folder / "labels.csv").sample(frac=1, random_state=seed, ignore_index=True)
    signatures = np.stack([signature(read_image(folder / image).grey) for image in rows.image])
    return scenes(folder, rows.drop(index=list({later for _, later in find_near_duplicates(signatures)})), "IN", first)


def oai(data: Path, seed: int) -> Iterator[Scene]:
    """One knee of each patient of the test split, in a random order."""
    rows = pd.read_csv(data / "knee_oai/labels.csv").query("split == 'test'").sample(frac=1, random_state=seed)
    return scenes(data / "knee_oai", rows.drop_duplicates("patient"), "OAI")


def play(player: Player, stream: Iterator[Scene], studies: int, at_once: int) -> bool:
    """Return whether the stream had so many."""
    taken = list(islice(stream, studies))
    for start in range(0, len(taken), at_once):
        player.play(taken[start : start + at_once])
    return len(taken) == studies


def go_live(player: Player, stream: Iterator[Scene], at_once: int) -> None:
    while play(player, stream, READS_BETWEEN_TRIALS, at_once) and status_of(player.site).bundles[0].reads_needed != 0:
        pass
    commission(player.site, player.bundle, "Replay", {})


def history(player: Player) -> pd.DataFrame:
    """A row for each study: what the thresholds made of it, and its true state, which the site knows only if read."""
    with player.site.ledger.reading() as session:
        found = session.execute(select(Report, Study.accession).join(Study).order_by(Report.id)).all()
        rows = [
            {"name": name, "state": report.change.state, "drawn": report.drawn, "recalled": report.recalled}
            | {"outcome": report.threshold_outcome, "status": report.threshold_status}
            # As it first went out: only a recall gives a report here a predecessor.
            | {"validated": "here" if report.details["predecessors"] else report.validated}
            for report, name in found
        ]
    studies = pd.DataFrame(rows)
    ill, accepted = np.array([player.truth[name]["kl"] >= 2 for name in studies.name]), studies.status == "accepted"
    return studies.assign(ill=ill, accepted=accepted, wrong=accepted & (ill != (studies.outcome == "finding")))


def rate(hits: pd.Series) -> str:
    if hits.empty:
        return "none"
    found = exact_interval(hits.mean(), len(hits))
    return f"{hits.sum()} of {len(hits)}, {found.value:.1%} ({found.low:.1%} to {found.high:.1%})"


def summary(stages: dict[str, pd.DataFrame]) -> str:
    measures = {
        "accepted": lambda s: s.accepted,
        "accepted, but wrong": lambda s: s.wrong[s.accepted],
        "ill, but called clear": lambda s: (s.outcome == "clear")[s.ill],
        "marked void": lambda s: s.validated == "void",
        "read by nobody": lambda s: s.accepted & (s.validated == "here") & ~s.drawn,
    }
    return markdown(["", *stages], [[name, *(rate(of(s)) for s in stages.values())] for name, of in measures.items()])


def first_void(studies: pd.DataFrame) -> str:
    void = np.flatnonzero(studies.validated == "void")
    return f"The first void result was study {void[0] + 1}." if len(void) else "No result was void."


def shadow_story(player: Player, data: Path, seed: int) -> None:
    stream = india(data, seed)
    go_live(player, stream, at_once=1)
    for scene in stream:
        player.play([scene])
    stages = dict(list(history(player).groupby("state", sort=False)))
    print(summary(stages), first_void(stages["shadow"]), sep="\n")


def change_story(player: Player, data: Path, seed: int) -> None:
    stream = oai(data, seed)
    go_live(player, stream, at_once=READS_BETWEEN_TRIALS)
    play(player, stream, LIVE_OAI_STUDIES, at_once=READS_BETWEEN_TRIALS)
    for scene in india(data, seed, len(player.truth)):
        player.play([scene])
        if player.state == "suspended":
            break
    studies = history(player)
    live, is_indian = studies.state == "live", studies.name.str.startswith("IN")
    after = studies[live & is_indian]
    print(summary({"live, OAI": studies[live & ~is_indian], "live, India": after}), first_void(after), sep="\n")
    unseen = after[after.wrong & (after.validated == "here") & ~after.drawn]
    print(
        f"Wrong answers on India's knees that nobody read: {len(unseen)}, of which recalled: {unseen.recalled.sum()}."
    )


def main() -> None:
    stories = {"shadow": shadow_story, "change": change_story}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("story", choices=stories)
    parser.add_argument("bundle", type=Bundle.find)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="for the order of the studies, and the audit draw")
    arguments = parser.parse_args()
    logging.getLogger("demur").setLevel(logging.WARNING)
    site = create_site(arguments.out, [arguments.bundle], {"node": {"port": 0, "quiet_seconds": 0}})
    (site.root / "secret.key").write_text(f"replay {arguments.seed}")
    with running(site) as service:
        stories[arguments.story](Player(service, "the data set's grades"), arguments.data, arguments.seed)
    [status] = status_of(site).bundles
    print(*(f"- {change.state}: {change.evidence}" for change in status.history), sep="\n")
    print(*(f"- {watch.title}: {watch.faults} of {watch.audits} audits" for watch in status.watches), sep="\n")


if __name__ == "__main__":
    main()
