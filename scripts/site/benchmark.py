"""A site's speed and memory:  python scripts/site/benchmark.py BUNDLE IMAGES

BUNDLE grades knees, and IMAGES is a folder of knee pictures. It needs Linux and dcmtk, and prints Markdown. With
`--database URL`, of an empty PostgreSQL database, it compares two nodes with one instead.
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
from contextlib import ExitStack, closing, contextmanager
from datetime import date
from pathlib import Path

import numpy as np
from PIL import Image
from sqlalchemy import func, select

import demur
from demur.bundle.folder import Bundle
from demur.report.names import markdown
from demur.site.demo import Scene
from demur.site.folder import LEDGER, Site, create_site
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
    "the metrics": "/metrics",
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


def deliver(site: Site, port: int, files: Sequence[Path], *more_ports: int) -> None:
    """Send the files, in equal shares to the nodes at these ports, and wait until the PACS has their reports."""

    def delivered() -> int:
        with site.ledger.reading() as session:
            return session.scalar(select(func.count(Delivery.sent_at))) or 0

    wanted, ports = delivered() + len(files), (port, *more_ports)
    storescu = Path(shutil.which("dcmdump") or sys.exit("dcmtk is missing")).with_name("storescu")
    commands = [[storescu, "127.0.0.1", str(each), *files[place :: len(ports)]] for place, each in enumerate(ports)]
    scanners = [subprocess.Popen(command, env=os.environ | {"TCP_NODELAY": "1"}) for command in commands]
    if any(scanner.wait() for scanner in scanners):
        sys.exit("storescu failed")
    while delivered() < wanted:
        time.sleep(0.5)


@contextmanager
def node(site: Site, log: Path, core: int | None = None) -> Iterator[tuple[int, int, str]]:
    """`demur site run`, perhaps on one core: its process's id, its DICOM port, and its page's link with the token."""
    command = [
        *(["taskset", "-c", str(core)] if core is not None else []),
        sys.executable,
        "-m",
        "demur",
        "site",
        "run",
    ]
    with log.open("w") as file, subprocess.Popen([*command, site.root], stderr=file) as process:
        try:
            while not (found := re.search(r"(?s)listens on [\d.]+:(\d+).*Open (\S+)", log.read_text())):
                time.sleep(0.2) if process.poll() is None else sys.exit(log.read_text())
            yield process.pid, int(found[1]), found[2]
        finally:
            process.terminate()


def cpu_of(pid: int) -> float:
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def several_nodes(site: Site, pictures: Sequence[Path], folder: Path, rounds: int) -> str:
    """Each node has a core of its own, as far as there are enough. The scanners and the database use the same cores."""
    cores, rows = sorted(os.sched_getaffinity(0)), []
    for count in (1, 2):
        files, found = write_studies(pictures, folder / f"for {count}-", False), []
        with ExitStack() as stack:
            nodes = [stack.enter_context(node(site, folder / f"log{n}", cores[n % len(cores)])) for n in range(count)]
            pids, (port, *more_ports), _ = zip(*nodes, strict=True)
            deliver(site, port, files[:1])
            for own in (files[1 + number :: rounds] for number in range(rounds)):
                began, before = time.monotonic(), np.array([*map(cpu_of, pids)])
                deliver(site, port, own, *more_ports)
                spent = np.array([*map(cpu_of, pids)]) - before
                found.append(60 * len(own) / np.array([time.monotonic() - began, spent.max(), spent.sum()]))
        rows.append(
            [f"{count}, on {min(count, len(cores))} core(s)", *(spread(each, 0) for each in np.transpose(found))]
        )
    with site.ledger.reading() as session:
        reports, deliveries = (session.scalar(select(func.count(each.id))) for each in (Report, Delivery))
    header = ["nodes", "studies a minute", "a CPU minute of the busier node", "a CPU minute of all nodes"]
    return f"{markdown(header, rows)}\n{2 * len(pictures)} studies had {reports} reports and {deliveries} deliveries."


def cpu_seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.process_time()
    work(*arguments, **options)
    return time.process_time() - start


def throughput(bundle: Bundle, site: Site, port: int, files: Sequence[Path], out: Path, rounds: int) -> list[str]:
    """The median and range over several rounds, in each of which the two take turns on the same files."""
    reader = demur.load(bundle.root)
    predict(reader, files[:1], out / "first"), deliver(site, port, files[:1])
    found = []
    for number in range(rounds):
        own = files[1 + number :: rounds]
        plain = cpu_seconds(predict, reader, own, out / f"plain{number}")
        served = cpu_seconds(deliver, site, port, own)
        found.append([60 * len(own) / plain, 60 * len(own) / served, plain / served])
    return [spread(values, 0 if column < 2 else 2) for column, values in enumerate(np.transpose(found))]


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
            **{"threshold_status": "'accepted'", "threshold_outcome": "'clear'"},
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

    def megabytes(kind: str) -> str:
        return f"{int(re.findall(rf'{kind}:.*?([0-9]+)', Path(f'/proc/{pid}/status').read_text())[0]) / 1000:.0f}"

    def milliseconds(path: str, times: int) -> float:
        start, (address, _, token) = cpu_of(pid), link.partition("/?token=")
        request = urllib.request.Request(address + path.format(bundle=site.chosen(None)))
        request.add_header("Authorization", f"Bearer {token}")
        for _ in range(times):
            direct.open(request).read()
        return 1000 * (cpu_of(pid) - start) / times

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with node(site, log) as (pid, _, link):
        milliseconds(PAGES["the status"], 2)
        at_rest = megabytes("VmRSS")
        found = [
            spread([milliseconds(path, 5 if "studies" in path else 1) for _ in range(3)], 0) for path in PAGES.values()
        ]
        return [*found, at_rest, megabytes("VmHWM"), f"{(site.root / LEDGER).stat().st_size / 1e6:.0f}"]


def spread(values: Sequence[float], digits: int) -> str:
    return f"{np.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Bundle.find)
    parser.add_argument("images", type=Path)
    parser.add_argument("--studies", type=int, default=32, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "scale"])
    parser.add_argument("--database", default="")
    arguments = parser.parse_args()
    logging.getLogger("demur").setLevel(logging.ERROR)
    pictures = sorted(arguments.images.glob("*.jpg"))[: arguments.studies * arguments.rounds + 1]

    with tempfile.TemporaryDirectory() as temporary, pacs() as pacs_port:
        folder = Path(temporary)
        settings = {"node": {"port": 0, "quiet_seconds": QUIET_SECONDS}, "page": {"port": 0}}
        settings["results"] = {"send_to": f"PACS@127.0.0.1:{pacs_port}", "retry_seconds": 1, "hold_until_read": False}
        site = create_site(folder / "site", [arguments.bundle], settings | {"database": arguments.database})
        if arguments.database:
            return print(several_nodes(site, pictures, folder, arguments.rounds))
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
                header = ["studies a CPU minute", "predict", "site", "site / predict"]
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
                grow(site.root / LEDGER, studies)
                columns.append(pages(site, folder / "log"))
            names = [*(f"{name}, ms" for name in PAGES), "memory, MB", "memory at most, MB", "the ledger, MB"]
            print(markdown(["studies in the ledger", "1,000", "100,000"], list(zip(names, *columns, strict=True))))


if __name__ == "__main__":
    main()
