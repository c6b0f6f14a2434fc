"""python isolated.py SCENE BUNDLE FOLDER: a test that needs network and mount namespaces of its own.

Orthanc and storescp listen on every address, and only a small file system of our own can be filled to the last byte.
"""

import io
import json
import logging
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pydicom
import requests
import trustme

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "apps"))

from clinic import NAME, program, wait_for
from demur.bundle.folder import Bundle
from demur.site.schema import Delivery, Instance, Study
from demur.site.service import running
from demur.site.serving import serving
from demur.site.spool import Spool
from ward import HEALTHY, ILL, as_bytes, column, dcmtk, image, new_site, storescu

TOKEN = "a-secret-of-the-test"
SETTINGS = {"results": {"send_to": "PACS@127.0.0.1:4242", "retry_seconds": 0.2, "hold_until_read": False}}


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
    """Images come by C-STORE and by STOW-RS. Reports go back by C-STORE, and the other objects by STOW-RS."""
    web = {"name": "web", "to": "http://127.0.0.1:8042/dicom-web", "objects": ["overlay", "pdf"]}
    tables = {"node": {"port": 11112}, "page": {"port": 8044}, "dicomweb": {"token": TOKEN}, "destinations": [web]}
    site = new_site(folder / "site", [bundle], **tables, **SETTINGS)
    forwarding = (
        "function OnStoredInstance(id, tags) if tags.InstanceNumber ~= '77' then SendToModality(id, 'demur') end end"
    )
    (folder / "forward.lua").write_text(forwarding)
    settings = {"StorageDirectory": str(folder), "DicomAet": "PACS", "LuaScripts": [str(folder / "forward.lua")]}
    settings |= {"DicomModalities": {"demur": ["DEMUR", "127.0.0.1", 11112]}}
    server = {"Url": "http://127.0.0.1:8044/dicomweb/", "HttpHeaders": {"Authorization": f"Bearer {TOKEN}"}}
    settings |= {
        "Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"],
        "DicomWeb": {"Servers": {"demur": server}},
    }
    (folder / "orthanc.json").write_text(json.dumps(settings))
    session = requests.Session()
    session.trust_env = False

    def get(path):
        with suppress(requests.ConnectionError):
            return session.get(f"http://127.0.0.1:8042/{path}").json()

    def post(path, *content, **options):
        (reply := session.post(f"http://127.0.0.1:8042/{path}", *content, **options)).raise_for_status()
        return reply.json()

    forwarded, store = [], Spool.store
    Spool.store = lambda *arguments: forwarded.append(store(*arguments)) or forwarded[-1]
    with process(program("Orthanc"), folder / "orthanc.json"), serving(site):
        wait_for(lambda: get("system"))
        post("instances", as_bytes(image("a", HEALTHY)))  # which gives a report, an overlay and a page
        wait_for(lambda: len(forwarded) == 4 and not any(column(site, Delivery.due)))
        late = post("instances", as_bytes(image("a", ILL, number=1, InstanceNumber=77)))["ID"]
        post("dicom-web/servers/demur/stow", json={"Resources": [late]})
        wait_for(lambda: len(forwarded) == 9 and not any(column(site, Delivery.due)))
        [study] = get("studies?expand")
        series = [(each["MainDicomTags"]["Modality"], len(each["Instances"])) for each in get("series?expand")]
    assert study["PatientMainDicomTags"]["PatientName"] == NAME
    assert sorted(series) == [("CR", 2), ("DOC", 2), ("OT", 3), ("SR", 2)]
    assert column(site, Study.waiting) == [False] and sorted(column(site, Instance.caller)) == ["DICOMweb", "PACS"]


def tls(bundle, folder):
    """Both ways, and each side demands the other's certificate."""
    authority, archive = trustme.CA(), folder / "pacs"
    archive.mkdir()
    authority.cert_pem.write_to_path(ca := folder / "ca.pem")
    for name, issuer in (("demur", authority), ("pacs", authority), ("stranger", trustme.CA())):
        issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    own = str(folder / "demur.pem")
    secure = {"to": "PACS@127.0.0.1:4242", "tls": True}
    destinations = [{"name": "pacs", "authorities": str(ca), **secure}, {"name": "untrusted", **secure}]
    node = {"certificate": own, "key": own, "authorities": str(ca)}
    site = new_site(folder / "site", [bundle], node=node, destinations=destinations, results={"hold_until_read": False})
    (folder / "a").write_bytes(as_bytes(image("a")))

    def shown(name):
        return ["+tls", *[str(folder / f"{name}.pem")] * 2, "+cf", str(ca)]

    with process(dcmtk("storescp"), *shown("pacs"), "-od", archive, "4242"), running(site) as service:
        with socket.create_connection(("127.0.0.1", service.dicom_port)):  # a silent caller holds up nobody
            for refused in ([], ["+tla", "+cf", str(ca)], shown("stranger")):
                assert "(Success)" not in storescu(service.dicom_port, folder / "a", options=refused).stdout
            assert "(Success)" in storescu(service.dicom_port, folder / "a", options=shown("pacs")).stdout
        wait_for(lambda: any(column(site, Delivery.sent_at)) and all(column(site, Delivery.attempts)))
    assert [pydicom.dcmread(path).AccessionNumber for path in archive.iterdir()] == ["a"]
    assert ["TLS failed" in error for error in sorted(column(site, Delivery.error))] == [False, True]


if __name__ == "__main__":
    scenes = {"full_disk": full_disk, "orthanc": orthanc, "tls": tls}
    scenes[sys.argv[1]](Bundle(Path(sys.argv[2])), Path(sys.argv[3]))
