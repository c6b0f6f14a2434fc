"""The running site, with dcmtk as the scanner."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from clinic import program, wait_for, without_network
from demur.site.schema import Delivery, Report, Study
from demur.site.sender import Sender
from demur.site.service import running
from demur.site.status import status_of
from demur.system.errors import DemurError
from samples import compress
from ward import ILL, Ward, column, dcmtk, free_port, image, new_site, pacs, storescu, values

pytestmark = pytest.mark.external
SUCCESS = "Received Store Response (Success)"


def saved(folder, *images):
    for each in images:
        each.save_as(folder / f"{each.SOPInstanceUID}.dcm", enforce_file_format=True)
    return [folder / f"{each.SOPInstanceUID}.dcm" for each in images]


def sending_site(band, tmp_path, node=(), **results):
    port = free_port()
    results = {"send_to": f"PACS@127.0.0.1:{port}", "retry_seconds": 0.1, "hold_until_read": False, **results}
    return new_site(tmp_path / "site", [band], results=results, node=dict(node)), port


@contextmanager
def site_process(site, log):
    """`demur site run`, killed with SIGKILL when the block ends. Yields its DICOM port."""
    start = log.stat().st_size if log.exists() else 0
    with log.open("a") as file:
        process = subprocess.Popen([sys.executable, "-m", "demur", "site", "run", site.root], stderr=file)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(rb"listens on 127\.0\.0\.1:(\d+)", log.read_bytes()[start:])

    try:
        yield int(wait_for(announced)[1])
    finally:
        process.kill()
        process.wait()


def test_every_transfer_syntax_is_taken_as_it_is_and_gives_the_same_answer(band, tmp_path):
    site, port = sending_site(band, tmp_path)
    converters = {
        "-xi": ["dcmconv", "+ti"],
        "-xb": ["dcmconv", "+tb"],
        "-xd": ["dcmconv", "+td"],
        "-xs": ["dcmcjpeg", "+e1"],
        "-xy": ["dcmcjpeg", "+eb", "+un"],
        "-xt": ["dcmcjpls"],
        "-xr": ["dcmcrle"],
        "-xv": None,
    }
    with pacs(port) as taken, running(site) as service:
        assert subprocess.run([dcmtk("echoscu"), "127.0.0.1", str(service.dicom_port)], check=False).returncode == 0
        for option, converter in converters.items():
            [path] = saved(tmp_path, image(option, ILL))
            if converter:
                subprocess.run([dcmtk(converter[0]), *converter[1:], path, path], check=True)
            else:
                compress(path, "JPEG2000Lossless")
            assert SUCCESS in storescu(service.dicom_port, path, options=[option]).stdout
        wait_for(lambda: len(taken) == len(converters))
        with pytest.raises(DemurError, match="is running already"), running(site):
            pass
    assert [values(report, "Outcome") for report in taken] == [["finding"]] * len(converters)
    assert sorted(report.AccessionNumber for report in taken) == sorted(converters)


def test_results_outlast_a_pacs_that_is_down_then_refuses_then_is_slow(band, tmp_path):
    site, port = sending_site(band, tmp_path, timeout_seconds=2)
    mood = ["refuses"]

    def answer(dataset):
        if mood == ["slow"]:
            wait_for(lambda: mood != ["slow"])
            return 0xA700
        return 0xA700 if mood == ["refuses"] or dataset.AccessionNumber == "never" else 0x0000

    def has_error(words):
        return lambda: any(words in error for error in column(site, Delivery.error))

    with running(site) as service:
        storescu(service.dicom_port, *saved(tmp_path, image("never"), image("a"), image("b")))
        wait_for(has_error("cannot be reached"))
        assert "Results are not reaching PACS@127.0.0.1" in status_of(site).warnings[0]
        with pacs(port, answer) as taken:
            wait_for(has_error("status A700"))
            mood[0] = "slow"
            wait_for(has_error("did not answer in time"))
            mood[0] = "well"
            wait_for(lambda: sum(map(bool, column(site, Delivery.sent_at))) == 2)
    assert {report.AccessionNumber for report in taken} == {"a", "b"}


def test_results_are_held_by_default_until_their_blind_read(band, tmp_path):
    port = free_port()
    site = new_site(tmp_path / "site", [band], results={"send_to": f"PACS@127.0.0.1:{port}"})
    ward = Ward(site)
    ward.receive(image("unread"), image("read"))
    ward.read(ward.reports("read"), label=0)
    with pacs(port) as taken, running(site):
        wait_for(lambda: taken)
    assert [report.AccessionNumber for report in taken] == ["read"]


def test_strangers_oversized_objects_and_one_association_too_many_are_turned_away(band, tmp_path):
    from pynetdicom import AE
    from pynetdicom.sop_class import Verification

    node = {"callers": ["CR1@127.0.0.1", "CR2@10.0.0.0/8"], "most_image_megabytes": 1, "most_associations": 2}
    site, large = new_site(tmp_path / "site", [band], node=node), image("large")
    large.set_pixel_data(np.zeros((1500, 1500), np.uint8), "MONOCHROME2", 8, generate_instance_uid=False)
    small, large = saved(tmp_path, image("small"), large)
    with running(site) as service:
        for title in ("STRANGER", "CR2"):
            assert (
                "Calling AE Title Not Recognized" in storescu(service.dicom_port, small, options=["-aet", title]).stdout
            )
        assert SUCCESS not in storescu(service.dicom_port, large, options=["-aet", "CR1"]).stdout
        wait_for(lambda: SUCCESS in storescu(service.dicom_port, small, options=["-aet", "CR1"]).stdout)

        idle = AE("CR1")
        idle.add_requested_context(Verification)
        for _ in range(2):
            wait_for(lambda: idle.associate("127.0.0.1", service.dicom_port, ae_title="DEMUR").is_established)
        assert "Local Limit Exceeded" in storescu(service.dicom_port, small, options=["-aet", "CR1"]).stdout
        idle.shutdown()
    assert column(site, Study.accession) == ["small"]


def test_every_acknowledged_study_is_reported_once_whenever_the_process_is_killed(band, tmp_path):
    site, port = sending_site(band, tmp_path)
    files = dict(zip(names := [f"K{n:02}" for n in range(24)], saved(tmp_path, *map(image, names)), strict=True))
    acknowledged, log = set(), tmp_path / "log"
    with pacs(port) as taken:
        # Once while it receives, and once while it reports and sends.
        for has_come_far in (lambda: len(column(site, Study.id)) >= 3, lambda: len(taken) >= 2):
            left = [name for name in files if name not in acknowledged]
            with site_process(site, log) as dicom_port:
                command = [dcmtk("storescu"), "-v", "127.0.0.1", str(dicom_port), *(files[name] for name in left)]
                scanner = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
                wait_for(has_come_far)
            acknowledged.update(left[: scanner.communicate()[0].count(SUCCESS)])
        with running(site):
            wait_for(lambda: not any(column(site, Study.waiting)) and not any(column(site, Delivery.due)))

    reported = {(report.AccessionNumber, report.SOPInstanceUID) for report in taken}
    assert len(acknowledged) >= 2 and acknowledged <= dict(reported).keys()
    assert len(reported) == len(dict(reported)) == len(column(site, Report.id)) == len(column(site, Study.id))
    assert not re.search(r"Müller|P-K\d|K\d\d|2\.25\.", log.read_text())


def test_two_nodes_report_each_study_once_and_either_may_be_killed(band, postgres, tmp_path):
    port, names = free_port(), [f"N{number:02}" for number in range(60)]
    results = {"send_to": f"PACS@127.0.0.1:{port}", "retry_seconds": 0.1, "hold_until_read": False}
    site = new_site(tmp_path / "site", [band], results=results, database=postgres())
    files, log = saved(tmp_path, *map(image, names)), tmp_path / "log"
    with pacs(port) as taken, running(site) as survivor:
        with site_process(site, log) as doomed:
            assert storescu(doomed, *files[:20]).stdout.count(SUCCESS) == 20
            command = [dcmtk("storescu"), "127.0.0.1", str(survivor.dicom_port), *files[10:]]  # ten go to both
            scanner = subprocess.Popen(command, env=os.environ | {"TCP_NODELAY": "1"})
            wait_for(lambda: "reported by" in log.read_text() and len(column(site, Study.id)) > 30)
        assert scanner.wait() == 0
        wait_for(lambda: not any(column(site, Study.waiting)) and not any(column(site, Delivery.due)))
    reported = {(report.AccessionNumber, report.SOPInstanceUID) for report in taken}
    assert sorted(name for name, _ in reported) == names and len(column(site, Report.id)) == 60
    assert 0 < log.read_text().count("reported by") < 60


def test_health_checks_never_lock_a_sender_out(band, tmp_path):
    site = new_site(tmp_path / "site", [band], node={"most_associations": 2})
    with running(site) as service, socket.create_connection(("127.0.0.1", service.dicom_port)):
        for number in range(15):
            with socket.create_connection(("127.0.0.1", service.dicom_port)) as probe:
                probe.sendall(b"GET / HTTP/1.0\r\n\r\n" * (number % 2))
        assert SUCCESS in storescu(service.dicom_port, *saved(tmp_path, image("a"))).stdout


def test_a_message_that_says_it_is_above_the_size_limit_is_not_waited_for(band, tmp_path):
    site = new_site(tmp_path / "site", [band])
    with running(site) as service, socket.create_connection(("127.0.0.1", service.dicom_port), timeout=8) as sender:
        sender.sendall(b"\1\0" + (900_000_000).to_bytes(4, "big"))
        assert sender.recv(1) == b""


def test_a_warning_is_a_delivery_that_is_logged_and_so_is_an_object_that_the_pacs_has(band, tmp_path, caplog, capsys):
    site, port = sending_site(band, tmp_path)
    Ward(site).receive(image("coerced"), image("known"))
    with pacs(port, lambda dataset: {"coerced": 0xB000, "known": 0x0111}[dataset.AccessionNumber]):
        assert Sender(site, site.settings.outboxes[""]).send_due()
    assert all(column(site, Delivery.sent_at)) and "warning status B000" in caplog.text + capsys.readouterr().err


def test_each_destination_gets_its_own_objects_and_one_that_is_down_holds_up_no_other(band, tmp_path):
    ports = {name: free_port() for name in ("archive", "viewer", "down")}
    wanted = {"archive": ["report"], "viewer": ["overlay"], "down": ["report"]}
    destinations = [{"name": n, "to": f"PACS@127.0.0.1:{ports[n]}", "objects": wanted[n]} for n in ports]
    site = new_site(tmp_path / "site", [band], destinations=destinations, results={"hold_until_read": False})
    Ward(site).receive(image("a"))
    with pacs(ports["archive"]) as reports, pacs(ports["viewer"]) as overlays, running(site):
        wait_for(lambda: reports and overlays and any(column(site, Delivery.error)))
    assert [each.Modality for each in (*reports, *overlays)] == ["SR", "OT"]
    assert f"not reaching PACS@127.0.0.1:{ports['down']}" in status_of(site).warnings[0]


@pytest.mark.parametrize("scene", ["full_disk", "orthanc", "tls"])
def test_in_a_namespace_of_its_own(scene, band, tmp_path):
    """See `isolated.py`: a disk that fills up, an Orthanc that forwards everything, and dcmtk over TLS."""
    program("Orthanc"), dcmtk("storescu")
    script = Path(__file__).with_name("isolated.py")
    command = without_network(program("unshare"), "--mount", sys.executable, script, scene, band.root, tmp_path)
    ended = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600)
    assert ended.returncode == 0, ended.stderr[-3000:]
