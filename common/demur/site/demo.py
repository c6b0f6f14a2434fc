"""`demur site demo`: a bundle's whole life at a site, on synthetic knees, in a few minutes."""

import logging
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from itertools import count as counting
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from demur.bundle.folder import Bundle
from demur.site.commissioning import commission
from demur.site.folder import Site, create_site
from demur.site.playing import Player, Scene
from demur.site.service import Service
from demur.site.status import status_of
from demur.synthetic import SYNTHETIC_MARK
from demur.synthetic.knees import draw_knee
from demur.system.console import logger, say
from demur.system.errors import DemurError
from demur.system.files import write_text
from demur.uncertainty.statement import statement
from demur.workflows.outputs import empty_folder

_SETTINGS = {"node": {"port": 0, "quiet_seconds": 0}, "audit": {"share": 0.3, "reads_to_commission": 150}}
_GRADE_SHARES = (0.35, 0.15, 0.15, 0.2, 0.15)
_STUDIES_A_DAY = 15
_LIVE_DAYS, _MOST_DAYS_A_STAGE = 4, 30
_GRADES_HIDDEN = 2


def demo_site(folder: Path | None, bundle: Bundle, page: Mapping[str, Any]) -> Site:
    if [target.classes for target in bundle.targets] != [5]:
        raise DemurError(
            f"the demo plays knees, so it needs a bundle of five grades such as knee_kl, not {bundle.name}"
        )
    site = create_site(empty_folder(folder, "site-demo", "the site"), [bundle], _SETTINGS | {"page": page})
    write_text(site.root / SYNTHETIC_MARK, "This site's images were drawn by a program. They show no patient.\n")
    return site


def play_demo(service: Service) -> None:
    """The log's line for each study is left out meanwhile, since it would bury the story."""
    logger.addFilter(_is_not_of_one_study)
    try:
        _play(Player(service, "the demo's script"))
    finally:
        logger.removeFilter(_is_not_of_one_study)


def _play(player: Player) -> None:
    site, knees = player.site, _Knees(player.service.reporter.reader(player.bundle).targets[0].name)
    say(
        f"\nThe site is in {site.root}. Its knees are synthetic: they show how it works, not how accurate it is.\n"
        "\n1. SHADOW. Every study is read blind. Here a script reads them, with each knee's true grade."
    )
    for _ in range(_MOST_DAYS_A_STAGE // 2):
        player.play([*knees.day(), *knees.day()])
        [status] = status_of(site).bundles
        say(f"   {status.next_step}")
        if not status.reads_needed:
            break

    say("\n2. COMMISSIONING. The model is adapted to these reads, and certified on them.")
    calibration, record = commission(site, player.bundle, "Demo", {})
    say("\n".join(f"   {line}" for line in [*statement(calibration), f"The record is {record}"]))

    say(
        f"\n3. LIVE. People read what the model is unsure of, and {site.settings.audit.share:.0%} of all studies blind."
    )
    for _ in range(_LIVE_DAYS):
        player.play(knees.day())
    _say_audits(site)

    say("\n4. A FAULT. A new way of positioning hides the narrowing of the joint. The images look as usual.")
    for _ in range(_MOST_DAYS_A_STAGE):
        player.play(knees.day(_GRADES_HIDDEN), read=False)
        player.read_worklist(only_blind=True)
        _say_audits(site)
        if player.state == "suspended":
            break
    else:
        raise DemurError("no alarm was raised; this bundle accepts too few of the synthetic knees for the demo")

    player.play(knees.day()[:5], read=False)
    say("\n5. SUSPENDED. Results are void, and people read every study again. The worklist is now yours to try.")


class _Knees:
    """Synthetic patients, day by day. The first day lies in the past, so that the charts end about today."""

    def __init__(self, target: str) -> None:
        self.target, self.rng = target, np.random.default_rng(0)
        self.numbers: Iterator[int] = counting(1)
        self.today = date.today() - timedelta(days=22)

    def day(self, grades_hidden: int = 0) -> list[Scene]:
        self.today += timedelta(days=1)
        return [self._scene(number, grades_hidden) for number in islice(self.numbers, _STUDIES_A_DAY)]

    def _scene(self, number: int, grades_hidden: int) -> Scene:
        shown, side = int(self.rng.choice(5, p=_GRADE_SHARES)), str(self.rng.choice(["L", "R"]))
        pixels = draw_knee(shown + self.rng.normal(0, 0.3), side, self.rng, 224)
        labels = {self.target: min(shown + grades_hidden, 4)}
        return Scene(
            f"A{number:04}", pixels, labels, self.today, f"SYNTHETIC-{number:04}", side, f"Room {1 + number % 2}"
        )


def _say_audits(site: Site) -> None:
    watch = status_of(site).bundles[0].watches[0]
    say(f"   {watch.faults} of {watch.audits} audits wrong; sum {watch.sum:.1f}, alarm at {watch.threshold:.1f}")


def _is_not_of_one_study(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("Study ")
