"""A site to test with. Its model measures how much of a picture is bright, so that a test decides each answer."""

import io
import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from datetime import date

import numpy as np
import pydicom
from pydicom import uid
from pynetdicom import AE, evt
from sqlalchemy import select, update

from clinic import NAME, program
from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.imaging.rejections import REJECTIONS
from demur.inference.calibrating import calibrate
from demur.inference.loading import load_predictor
from demur.site.audits import review
from demur.site.demo import Scene
from demur.site.folder import create_site
from demur.site.reporter import Reporter
from demur.site.schema import Delivery, Report
from demur.site.spool import Spool
from demur.site.status import status_of
from demur.site.worklist import asked, question_of, reads_of, save_read
from demur.uncertainty import Plan, Promises
from demur.uncertainty.calibration import save_calibration
from samples import STORED, save_png

HEALTHY, UNSURE, ILL = 0.2, 0.49, 0.8
QUICK = {"node": {"port": 0, "quiet_seconds": 0}, "page": {"port": 0}, "storage": {"least_free_megabytes": 0}}


def picture(bright, rng, lying=False):
    """A bright band over this share of the picture, with noise. A `lying` one is unlike the calibration's."""
    band = np.clip(32 * bright - np.arange(32), 0, 1) * np.ones((32, 1))
    return (40 + 170 * (band.T if lying else band) + rng.normal(0, 8, (32, 32))).clip(0, 255).astype(np.uint8)


def usual(rng):
    """Half the patients are ill, and the model is never wrong about them."""
    ill = int(rng.random() < 0.5)
    return (ILL if ill else HEALTHY) + rng.normal(0, 0.04), ill


def write_bundle(folder, body_parts=("HAND",)):
    """As `demur export` would write it, with a graph of four steps."""
    from onnx import TensorProto, helper, numpy_helper

    shutil.copytree(STORED / "bone_exported_3/configs", folder / "configs")
    config, metadata = (json.loads((folder / f"configs/{name}.json").read_text()) for name in ("inference", "metadata"))
    config |= {"targets": [config["targets"][0] | {"boxes": ""}], "image_size": [16, 16], "batch_size": 16}
    config |= {"imports": ["$from demur.data import whole_picture"], "locator": "$whole_picture"}
    metadata = {key: metadata[key] for key in ("version", "task", "description", "exported")} | {"name": folder.name}
    metadata["dicom_images"] = {"Modality": ["CR", "DX"], "BodyPartExamined": list(body_parts)}
    for name, content in (("inference", config), ("metadata", metadata)):
        (folder / f"configs/{name}.json").write_text(json.dumps(content))

    weights = {"scale": np.float32([[0, 1]] * 16), "shift": np.float32([0, -8]), "shape": np.int64([1, 1, 2])}
    steps = [
        helper.make_node("AveragePool", ["image"], ["pooled"], kernel_shape=[4, 4], strides=[4, 4]),
        helper.make_node("Flatten", ["pooled"], ["features"]),
        helper.make_node("Gemm", ["features", "scale", "shift"], ["sums"]),
        helper.make_node("Reshape", ["sums", "shape"], ["logits"]),
    ]
    image, *outputs = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in ("image", "logits", "features")
    )
    graph = helper.make_graph(
        steps, "band", [image], outputs, [numpy_helper.from_array(v, n) for n, v in weights.items()]
    )
    (folder / "models").mkdir()
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    (folder / "models/model.onnx").write_bytes(model.SerializeToString())

    rng, cases, predictor = np.random.default_rng(0), [], load_predictor(Bundle(folder))
    for number in range(160):
        bright, ill = usual(rng)
        path = save_png(folder.parent / f"calibration/{number}.png", picture(bright, rng))
        cases.append(Case(path.name, path, {"fracture": ill}))
    save_calibration(calibrate(predictor, cases, Promises(), Plan()), Bundle(folder).calibration)
    (folder / "docs").mkdir()
    (folder / "docs/README.md").write_text("# A model for tests\n")
    return Bundle(folder)


def new_site(folder, bundles, **tables):
    return create_site(folder, bundles, tables | {name: own | tables.get(name, {}) for name, own in QUICK.items()})


def image(name, bright=HEALTHY, number=0, lying=False, **tags):
    """The image of this `number` in the study whose accession number is `name`."""
    rng = np.random.default_rng([number, *name.encode()])
    dataset = Scene(name, picture(bright, rng, lying), {}, date(2025, 1, 2), f"P-{name}", device="Acme").dataset()
    dataset.update({"SpecificCharacterSet": "ISO_IR 100", "PatientName": NAME} | tags)
    dataset.SOPInstanceUID += f".{number}"
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    return dataset


def note(*images, title="113037"):
    """A key object selection, as highdicom writes it. By default it is a rejection note."""
    import highdicom as hd

    for each in images:
        each.update({name: each.get(name, "") for name in ("PatientBirthDate", "PatientSex", "StudyID", "StudyTime")})
    content = hd.ko.KeyObjectSelection(hd.sr.CodedConcept(title, "DCM", REJECTIONS.get(title, "Of Interest")), images)
    return hd.ko.KeyObjectSelectionDocument(images, content, hd.UID(), 99, hd.UID(), 1, manufacturer="A PACS")


def as_bytes(dataset):
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


class Ward:
    """A site's spool and reporter, stepped by the test instead of by threads."""

    def __init__(self, site):
        self.site, self.spool, self.reporter = site, Spool(site), Reporter(site)
        self.truth, self.rng = {}, np.random.default_rng(1)

    def receive(self, *images):
        for each in images:
            self.spool.store(each if isinstance(each, bytes) else as_bytes(each), "TEST")
        while self.reporter.report_due():
            pass

    def receive_usual(self, prefix, studies, **tags):
        patients = {f"{prefix}{number}": usual(self.rng) for number in range(studies)}
        self.truth |= {name: ill for name, (_, ill) in patients.items()}
        self.receive(*(image(name, bright, **tags) for name, (bright, _) in patients.items()))

    def reports(self, prefix="", current=True):
        """With their studies and answers, in their order."""
        with self.site.ledger.reading() as session:
            reports = session.scalars(select(Report).order_by(Report.id)).all()
            chosen = [r for r in reports if r.study.accession.startswith(prefix) and (r.current or not current)]
            return [report for report in chosen if report.answers]

    def read(self, reports, label=None):
        """As the truth has it, or all with one `label`."""
        for report in reports:
            given = self.truth[report.study.accession] if label is None else label
            with self.site.ledger.reading() as session:
                seen = len(reads_of(session, report.study_id, report.bundle))
            save_read(self.site, report.id, {question_of(each): given for each in asked(report)}, "Dr Ames", seen)
        review(self.site, reports[0].bundle)

    def outbox(self, destination=""):
        """The objects that await sending, in their order."""
        waiting = select(Delivery.content).where(Delivery.due.is_not(None), Delivery.destination == destination)
        with self.site.ledger.reading() as session:
            return [pydicom.dcmread(io.BytesIO(each)) for each in session.scalars(waiting.order_by(Delivery.id))]

    def deliver(self, destination=""):
        """Empty the outbox as a sender would, and return what was in it."""
        objects, sent = self.outbox(destination), {"due": None, "content": None, "sent_at": time.time(), "attempts": 1}
        with self.site.ledger.writing() as session:
            session.execute(
                update(Delivery).where(Delivery.due.is_not(None), Delivery.destination == destination).values(sent)
            )
        return objects

    @property
    def status(self):
        return status_of(self.site).bundles[0]


def column(site, what):
    with site.ledger.reading() as session:
        return session.scalars(select(what)).all()


def items(dataset):
    for item in dataset.get("ContentSequence", []):
        yield item
        yield from items(item)


def values(dataset, meaning):
    """Of a report's content items of this name, read with pydicom alone."""
    named = [i for i in items(dataset) if "ConceptNameCodeSequence" in i]
    named = [i for i in named if i.ConceptNameCodeSequence[0].CodeMeaning == meaning]
    return [i.TextValue if i.ValueType == "TEXT" else i.ConceptCodeSequence[0].CodeValue for i in named]


def assert_valid(dataset, folder, kind="ComprehensiveSR"):
    dataset.save_as(folder / "checked.dcm")
    said = subprocess.run([program("dciodvfy"), folder / "checked.dcm"], capture_output=True, check=False).stderr
    assert kind.encode() in said and b"\nError" not in b"\n" + said, said.decode(errors="replace")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def dcmtk(name):
    """pynetdicom installs programs of the same names, so dcmtk's are taken from beside one that it lacks."""
    return program("dcmdump").removesuffix("dcmdump") + name


def storescu(port, *files, options=()):
    command = [dcmtk("storescu"), "-v", "-aec", "DEMUR", *options, "127.0.0.1", str(port), *map(str, files)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


@contextmanager
def pacs(port, answer=lambda dataset: 0x0000):
    """A PACS on the loopback, which answers each object with the status that `answer` gives. Yields what it took."""
    taken, entity = [], AE("PACS")

    def store(event):
        if (status := answer(event.dataset)) in (0x0000, 0xB000):
            taken.append(pydicom.dcmread(io.BytesIO(event.encoded_dataset())))
        return status

    for kind in (uid.ComprehensiveSRStorage, uid.SecondaryCaptureImageStorage):
        entity.add_supported_context(kind)
    entity.start_server(("127.0.0.1", port), block=False, evt_handlers=[(evt.EVT_C_STORE, store)])
    try:
        yield taken
    finally:
        entity.shutdown()
