"""A site's speed and memory:  python scripts/site/benchmark.py BUNDLE IMAGES

BUNDLE grades knees, and IMAGES is a folder of knee pictures. It needs Linux and dcmtk, and prints Markdown.
Times are CPU seconds of the process under test, which hold on a busy machine, unless they are called waits.
"""

import argparse
import logging
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date
from pathlib import Path

import numpy as np
from PIL import Image
from sqlalchemy import func, select

import demur
from demur.bundle.folder import Bundle
from demur.report.names import markdown
from demur.site.demo import Scene
from demur.site.folder import Site, create_site
from demur.site.schema import Delivery, Report, Study
from demur.site.service import running
from demur.workflows.prediction import predict

FILM = (2000, 2500)  # columns and rows of a usual radiograph
QUIET_SECONDS = 2
PAGES = {
    "the worklist": "/studies",
    "all studies": "/studies?to_read=false",
    "a search": "/studies?to_read=false&text=B777",
    "the status": "/status.json",
    "the charts": "/monitor/{bundle}",
}


def write_studies(pictures: Sequence[Path], folder: Path, as_films: bool) -> list[Path]:
    folder.mkdir()
    for number, path in enumerate(pictures):
        picture = Image.open(path).convert("L")
        pixels = np.asarray(picture)
        if as_films:
            pixels = np.zeros(FILM[::-1], np.uint16)
            height = min(round(FILM[0] * picture.height / picture.width), FILM[1])
            pixels[(FILM[1] - height) // 2 :][:height] = 16 * np.asarray(picture.resize((FILM[0], height)), np.uint16)
        scene = Scene(f"{folder.name}{number}", pixels, {}, date.today(), device="Benchmark")
        scene.dataset().save_as(folder / f"{number}.dcm", enforce_file_format=True)
    return sorted(folder.iterdir())


@contextmanager
def pacs() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "pynetdicom", "storescp", "--bind-address", "127.0.0.1", "--ignore", str(port)]
    with subprocess.Popen(command) as process:
        try:
            yield port
        finally:
            process.kill()


def deliver(site: Site, port: int, files: Sequence[Path]) -> None:
    """Send the files, and wait until the PACS has their reports."""

    def delivered() -> int:
        with site.ledger.reading() as session:
            return session.scalar(select(func.count(Delivery.sent_at))) or 0

    wanted = delivered() + len(files)
    storescu = Path(shutil.which("dcmdump") or sys.exit("dcmtk is missing")).with_name("storescu")
    subprocess.run([storescu, "127.0.0.1", str(port), *files], check=True, env=os.environ | {"TCP_NODELAY": "1"})
    while delivered() < wanted:
        time.sleep(0.5)


def cpu_seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.process_time()
    work(*arguments, **options)
    return time.process_time() - start


def throughput(bundle: Bundle, site: Site, port: int, files: Sequence[Path], out: Path, rounds: int) -> list[str]:
    """The median and range over several rounds, in each of which the three take turns on the same files."""
    reader = demur.load(bundle.root)
    predict(reader, files[:1], out / "first", dicom=True), deliver(site, port, files[:1])
    found = []
    for number in range(rounds):
        own = files[1 + number :: rounds]
        plain = cpu_seconds(predict, reader, own, out / f"plain{number}")
        dicom = cpu_seconds(predict, reader, own, out / f"dicom{number}", dicom=True)
        served = cpu_seconds(deliver, site, port, own)
        found.append([*(60 * len(own) / seconds for seconds in (plain, dicom, served)), plain / served, dicom / served])
    return [spread(values, 0 if column < 3 else 2) for column, values in enumerate(np.transpose(found))]


def waits(site: Site, port: int, files: Sequence[Path]) -> list[str]:
    """For studies that come alone: from the end of the quiet time to the report, and to its arrival at the PACS."""
    spent = [cpu_seconds(deliver, site, port, [file]) for file in files]
    times = select(Study.last_received, Report.at, Delivery.sent_at).select_from(Study).join(Report).join(Delivery)
    with site.ledger.reading() as session:
        received, reported, sent = np.transpose(
            session.execute(times.order_by(Study.id.desc()).limit(len(files))).all()
        )
    return [
        spread(values, 2) for values in (reported - received - QUIET_SECONDS, sent - received - QUIET_SECONDS, spent)
    ]


def grow(ledger: Path, studies: int) -> None:
    """Make the site live, and copy its first study until it has so many: a tenth audited, and a fiftieth unread."""
    drawn = "(n % 10 = 0)"
    changed = {
        "studies": {"uid": "n", "accession": "'B' || n", "patient": "'P' || n", "images_kept": "0"},
        "instances": {"study_id": "n"},
        "reports": {
            **{"study_id": "n", "change_id": "2", "validated": "'here'", "status": "'accepted'", "outcome": "'clear'"},
            **{"shown_as": "'clear'", "drawn": drawn, "audited": drawn, "audit_label": f"iif({drawn}, 0, NULL)"},
            **{"to_read": "n % 50 = 1", "distance": "NULL", "date": "date('2025-01-01', (n / 2000) || ' days')"},
        },
        "answers": {"report_id": "n", "status": "'accepted'", "audit_label": f"iif({drawn}, prediction, NULL)"},
        "deliveries": {"report_id": "n"},
        "outputs": {"report_id": "n"},
    }
    with closing(sqlite3.connect(ledger)) as connection, connection:
        connection.execute(
            'INSERT OR IGNORE INTO changes (id, bundle, state, at, "by", evidence, folder, calibration, origin) '
            "SELECT 2, bundle, 'live', at, \"by\", evidence, folder, calibration, origin FROM changes"
        )
        [(first,)] = connection.execute("SELECT max(id) + 1 FROM studies")
        numbers = (
            f"WITH RECURSIVE numbers(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {studies})"
        )
        for name, values in changed.items():
            columns = [column for (column,) in connection.execute("SELECT name FROM pragma_table_info(?)", (name,))]
            copied = ", ".join(
                ({"id": "n" if name in ("studies", "reports") else "NULL"} | values).get(c, f'"{c}"') for c in columns
            )
            only = f"AND {drawn}" if name == "outputs" else ""
            connection.execute(f"{numbers} INSERT INTO {name} SELECT {copied} FROM {name}, numbers WHERE id = 1 {only}")


def pages(site: Site, log: Path) -> list[str]:
    """Of `demur site run`: each page's milliseconds, and megabytes of memory before the charts and at most."""
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, "-m", "demur", "site", "run", site.root], stderr=file)

    def cpu() -> float:
        return sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")

    def megabytes(kind: str) -> str:
        return (
            f"{int(re.findall(rf'{kind}:.*?([0-9]+)', Path(f'/proc/{process.pid}/status').read_text())[0]) / 1000:.0f}"
        )

    def milliseconds(path: str, times: int) -> float:
        start = cpu()
        for _ in range(times):
            direct.open(address[0] + path.format(bundle=site.chosen(None))).read()
        return 1000 * (cpu() - start) / times

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
            time.sleep(0.2) if process.poll() is None else sys.exit(log.read_text())
        milliseconds(PAGES["the status"], 2)
        at_rest = megabytes("VmRSS")
        found = [
            spread([milliseconds(path, 5 if "studies" in path else 1) for _ in range(3)], 0) for path in PAGES.values()
        ]
        return [*found, at_rest, megabytes("VmHWM"), f"{site.ledger.path.stat().st_size / 1e6:.0f}"]
    finally:
        process.terminate()
        process.wait()


def spread(values: Sequence[float], digits: int) -> str:
    return f"{np.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Bundle.find)
    parser.add_argument("images", type=Path)
    parser.add_argument("--studies", type=int, default=8, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "scale"])
    arguments = parser.parse_args()
    logging.getLogger("demur").setLevel(logging.ERROR)
    pictures = sorted(arguments.images.glob("*.jpg"))[: arguments.studies * arguments.rounds + 1]

    with tempfile.TemporaryDirectory() as temporary, pacs() as pacs_port:
        folder = Path(temporary)
        settings = {"node": {"port": 0, "quiet_seconds": QUIET_SECONDS}, "page": {"port": 0}}
        settings["results"] = {"send_to": f"PACS@127.0.0.1:{pacs_port}", "retry_seconds": 1}
        site = create_site(folder / "site", [arguments.bundle], settings)
        with running(site) as service:
            port = service.dicom_port
            deliver(site, port, write_studies(pictures[:1], folder / "first", False))
            if arguments.only != "scale":
                rows = []
                for name, as_films in (("crops", False), ("films", True)):
                    files = write_studies(pictures, folder / name, as_films)
                    rows.append(
                        [
                            name,
                            *throughput(arguments.bundle, site, port, files, folder / f"of {name}", arguments.rounds),
                        ]
                    )
                header = [
                    "studies a CPU minute",
                    "predict",
                    "predict --dicom",
                    "site",
                    "site / predict",
                    "site / predict --dicom",
                ]
                print(markdown(header, rows), flush=True)
                alone = waits(site, port, write_studies(pictures[:7], folder / "alone", True))
                print(
                    markdown(["wait for the report, s", "wait for the PACS to have it, s", "CPU s"], [alone]),
                    flush=True,
                )
        if arguments.only != "speed":
            site.ledger.close()
            columns = []
            for studies in (1000, 100_000):
                grow(site.ledger.path, studies)
                columns.append(pages(site, folder / "log"))
            names = [*(f"{name}, ms" for name in PAGES), "memory, MB", "memory at most, MB", "the ledger, MB"]
            print(markdown(["studies in the ledger", "1,000", "100,000"], list(zip(names, *columns, strict=True))))


if __name__ == "__main__":
    main()
