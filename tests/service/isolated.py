"""python isolated.py SCENE BUNDLE FOLDER: a test that needs network and mount namespaces of its own.

Orthanc and storescp listen on every address, and only a small file system of our own can be filled to the last byte.
"""

import io
import json
import logging
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pydicom
import requests

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "apps"))

from clinic import NAME, program, wait_for
from demur.bundle.folder import Bundle
from demur.site.schema import Delivery, Study
from demur.site.service import running
from demur.site.spool import Spool
from ward import HEALTHY, ILL, as_bytes, column, dcmtk, image, new_site, storescu

SETTINGS = {"results": {"send_to": "PACS@127.0.0.1:4242", "retry_seconds": 0.2}}


@contextmanager
def process(*command):
    with subprocess.Popen(command) as started:
        try:
            yield
        finally:
            started.kill()


def full_disk(bundle, folder):
    disk, archive = folder / "disk", folder / "pacs"
    disk.mkdir(), archive.mkdir()
    subprocess.run([program("mount"), "-t", "tmpfs", "-o", "size=4m", "none", disk], check=True)
    site = new_site(disk / "site", [bundle], node={"quiet_seconds": 1}, **SETTINGS)
    logging.getLogger("demur").addHandler(logging.StreamHandler(log := io.StringIO()))
    for name in "ab":
        (folder / name).write_bytes(as_bytes(image(name)))

    with process(dcmtk("storescp"), "-od", archive, "4242"), running(site) as service:
        assert "(Success)" in storescu(service.dicom_port, folder / "a").stdout
        with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass
        assert "Refused: OutOfResources" in storescu(service.dicom_port, folder / "b").stdout
        # The first study's report falls due meanwhile. It fails, unless the ledger's log still had room for it.
        wait_for(lambda: "reporting failed" in log.getvalue() or not any(column(site, Study.waiting)))
        (disk / "filler").unlink()
        assert "(Success)" in storescu(service.dicom_port, folder / "b").stdout
        wait_for(lambda: sum(map(bool, column(site, Delivery.sent_at))) == 2)
    assert sorted(pydicom.dcmread(path).AccessionNumber for path in archive.iterdir()) == ["a", "b"]


def orthanc(bundle, folder):
    site = new_site(folder / "site", [bundle], node={"port": 11112}, results=SETTINGS["results"] | {"overlays": True})
    (folder / "forward.lua").write_text("function OnStoredInstance(id) SendToModality(id, 'demur') end")
    settings = {"StorageDirectory": str(folder), "DicomAet": "PACS", "LuaScripts": [str(folder / "forward.lua")]}
    settings |= {"DicomModalities": {"demur": ["DEMUR", "127.0.0.1", 11112]}}
    (folder / "orthanc.json").write_text(json.dumps(settings))
    session = requests.Session()
    session.trust_env = False

    def get(path):
        with suppress(requests.ConnectionError):
            return session.get(f"http://127.0.0.1:8042/{path}").json()

    forwarded, store = [], Spool.store
    Spool.store = lambda *arguments: forwarded.append(store(*arguments))
    with process(program("Orthanc"), folder / "orthanc.json"), running(site):
        wait_for(lambda: get("system"))
        # The first image gives a report and an overlay. The late one gives a new report, and an overlay of its own.
        for scanned, objects in ((image("a", HEALTHY), 3), (image("a", ILL, number=1), 6)):
            session.post("http://127.0.0.1:8042/instances", as_bytes(scanned)).raise_for_status()
            wait_for(lambda objects=objects: len(forwarded) == objects and not any(column(site, Delivery.due)))
        [study] = get("studies?expand")
        series = [each["MainDicomTags"] for each in get("series?expand")]
        assert len(get("instances")) == 6
    assert study["PatientMainDicomTags"]["PatientName"] == NAME
    assert sorted(each["SeriesDescription"] for each in series if each["Modality"] == "SR") == [
        "Demur band: clear, not validated (research)",
        "Demur band: finding, not validated (research)",
    ]
    assert column(site, Study.waiting) == [False]
    assert len(list(site.root.glob("images/*/*/*"))) == 2


if __name__ == "__main__":
    {"full_disk": full_disk, "orthanc": orthanc}[sys.argv[1]](Bundle(Path(sys.argv[2])), Path(sys.argv[3]))
