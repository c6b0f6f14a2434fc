"""The running site, with dcmtk as the scanner."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from clinic import program, wait_for, without_network
from demur.site.schema import Delivery, Report, Study
from demur.site.service import running
from demur.site.status import status_of
from demur.system.errors import DemurError
from samples import compress
from ward import ILL, Ward, column, dcmtk, free_port, image, new_site, pacs, storescu, values

SUCCESS = "Received Store Response (Success)"


def saved(folder, *images):
    for each in images:
        each.save_as(folder / f"{each.SOPInstanceUID}.dcm", enforce_file_format=True)
    return [folder / f"{each.SOPInstanceUID}.dcm" for each in images]


def sending_site(band, tmp_path, node=(), **results):
    port = free_port()
    results = {"send_to": f"PACS@127.0.0.1:{port}", "retry_seconds": 0.1, **results}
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


def test_results_can_be_held_until_their_blind_read(band, tmp_path):
    site, port = sending_site(band, tmp_path, hold_until_read=True)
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


@pytest.mark.parametrize("scene", ["full_disk", "orthanc"])
def test_in_a_namespace_of_its_own(scene, band, tmp_path):
    """See `isolated.py`: a disk that fills up, and an Orthanc that forwards everything, Demur's results too."""
    program("Orthanc"), dcmtk("storescu")
    script = Path(__file__).with_name("isolated.py")
    command = without_network(program("unshare"), "--mount", sys.executable, script, scene, band.root, tmp_path)
    ended = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600)
    assert ended.returncode == 0, ended.stderr[-3000:]
