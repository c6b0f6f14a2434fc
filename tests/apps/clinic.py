"""Studies to send to the apps, and the ways to start them."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import requests
from pydicom import uid

from demur.synthetic.bones import draw_bone
from demur.synthetic.retinas import draw_retina
from samples import film, knee, save_dicom

BUNDLES = ("knee_kl", "fundus_screening", "bone_abnormality", "bone_findings")
NAME, BORN = "Zoë Müller^Anna", "19510203"
TOKEN = "the-token-of-every-test-server"
WITH_TOKEN = {"Authorization": f"Bearer {TOKEN}"}
DEPLOY_PYTHON = Path(sys.prefix, "deploy", "bin", "python")


def need(present, what, command="make test-tools"):
    if not present:
        (pytest.fail if os.environ.get("DEMUR_REQUIRE_TOOLS") else pytest.skip)(f"needs {what}: run `{command}`")


def program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    need(path, name)
    return path


def node():
    need((Path(__file__).parents[2] / "node_modules/dcmjs").is_dir(), "the packages of package.json", "npm ci")
    return program("node")


def need_label():
    need(find_spec("monailabel"), "MONAI Label", "make label")


def without_network(*command):
    """The command, in a network namespace that has only a loopback."""
    inside = [
        program("unshare"),
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        f'{program("ip")} link set lo up && "$@"',
        "-",
    ]
    need(subprocess.run([*inside, "true"], check=False).returncode == 0, "a kernel that allows user namespaces")
    return [*inside, *map(str, command)]


def run_app(*arguments, home, **environment):
    """Run the Deploy environment's Python with no network, and with no cache of downloads."""
    need(DEPLOY_PYTHON.is_file(), "the MONAI Deploy App SDK", "make deploy")
    environment = {
        name: str(value) for name, value in {"PATH": os.environ["PATH"], "HOME": home, **environment}.items()
    }
    environment |= {name: os.environ[name] for name in ("OMP_NUM_THREADS",) if name in os.environ}
    command = without_network(DEPLOY_PYTHON, *arguments)
    return subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, check=False, timeout=300)


def two_knees():
    return film([knee(0.2, "R", 1), knee(3.6, "L", 2)], (330, 420), [(80, 30), (80, 230)])


def save_study_image(path, pixels, **tags):
    """An image with a header as a scanner writes it, in Latin-1."""
    header = {
        **{"SpecificCharacterSet": "ISO_IR 100", "PatientName": NAME, "PatientBirthDate": BORN, "PatientID": "P7"},
        **{"StudyInstanceUID": "2.25.1", "SeriesInstanceUID": "2.25.2", "AccessionNumber": "A1", "Modality": "CR"},
        **{"StudyDate": "20240102", "StudyTime": "101500", "StudyID": "1", "StudyDescription": "Röntgen"},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    return save_dicom(path, pixels, "RGB" if pixels.ndim == 3 else "MONOCHROME2", **header | tags)


def save_sample(bundle, path):
    """A DICOM image that suits the shipped bundle of this name."""
    rng = np.random.default_rng(3)
    if bundle == "fundus_screening":
        photograph = {"SOPClassUID": uid.OphthalmicPhotography8BitImageStorage, "Modality": "OP"}
        return save_study_image(path, draw_retina({"dr": 1.0}, "L", rng, 256), ImageLaterality="L", **photograph)
    if bundle == "knee_kl":
        return save_study_image(path, two_knees(), BodyPartExamined="KNEE", ViewPosition="AP")
    return save_study_image(path, draw_bone(["fracture", "implant"], rng)[0], BodyPartExamined="LEG")


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return result


@contextmanager
def served(app):
    """The address of a real server for `app` in this process, which saves importing torch again."""
    from demur.pages.server import listen, server_for

    server = server_for(app)
    with listen(0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def label_server(bundle, studies, out=None):
    need_label()
    from demur.apps.label.server import label_app
    from demur.bundle.folder import Bundle

    with label_app(Bundle.find(bundle), studies, out) as app, served(app) as address:
        yield address


@contextmanager
def command_server(*arguments, log, **environment):
    """The process of `demur ARGUMENTS --port 0`, and the address that it announces."""
    command = [Path(sys.executable).with_name("demur"), *map(str, arguments), "--port", "0"]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | environment)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://127\.0\.0\.1:\d+", log.read_text())

    try:
        yield process, wait_for(announced)[0]
    finally:
        process.terminate()
        process.wait(60)


def put_label(address, image, label, **parameters):
    files = {"label": ("label.json", json.dumps({"annotator": "Tester", **label}))}
    form = {"params": json.dumps(parameters)} if parameters else {}
    return requests.put(f"{address}/datastore/label", form, params={"image": image}, files=files)
