"""Files and tables for tests to read."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
from PIL import Image
from pydicom import uid

from demur.anatomy.knee.prosthesis import ProsthesisNetwork
from demur.bundle.folder import Bundle
from demur.cli import main
from demur.inference import Reader, load_predictor
from demur.synthetic.knees import draw_knee
from demur.targets import Target

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "tests" / "stored"
PROSTHESIS_NETWORK = ProsthesisNetwork(Bundle.find("knee_kl").models / "prosthesis.npz")
KL = Target("kl", 5, 2, "OA")
TINY = ("--set", "drawn_patients=240", "--set", "image_size=[32,64]", "--set", "batch_size=16")
_BRIEF = {"preset": "demo", "epochs": 2, "score_test": False}
TINY_EYES = _BRIEF | {"backbone": "test_convnext", "image_size": [64, 64]}
TINY_BONES = _BRIEF | {"backbone": "test_resnet", "stage": 2, "image_size": [64, 64], "crop_size": 48, "steps": 3}


def run_cli(*arguments):
    """The exit status of `demur`, run in this process."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code
    return 0


def heavy_imports(*arguments):
    """Which of the slow packages `demur` imports, in a process of its own."""
    program = (
        "import sys; from demur.cli import main\n"
        "try: main(sys.argv[1:])\n"
        "except SystemExit as stop: assert not stop.code\n"
        "print('heavy:', *sorted({'torch', 'monai', 'numpy'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.rpartition("heavy:")[2].split()


def on_torch(bundle):
    """A reader that passes over the bundle's graphs."""
    return Reader(load_predictor(Bundle.find(bundle), "cpu", on_torch=True), bundle)


def knee(severity=2.0, side="L", seed=0, pixels=160):
    return draw_knee(severity, side, np.random.default_rng(seed), pixels)


def chest(kind, rng):
    """Two dark lungs: clear, with a bright patch ("pneumonia"), or with a base that is filled ("effusion")."""
    y, x = np.mgrid[-1:1:64j, -1:1:64j] + rng.normal(0, 0.04, (2, 1, 1))
    lungs = ((np.abs(x) - 0.42) / 0.3) ** 2 + (y / 0.7) ** 2 < 1
    side = rng.choice([-0.42, 0.42])
    filled = {"normal": False, "pneumonia": np.hypot(x - side, y + 0.2) < 0.22, "effusion": (y > 0.15) & (x * side > 0)}
    return (180 - 130 * (lungs & ~np.asarray(filled[kind])) + rng.normal(0, 8, x.shape)).clip(0, 255).astype(np.uint8)


def film(knees, size, places):
    """Drawn knees on a black film, each at its (top, left), with its bones drawn on to the film's edges."""
    canvas = np.zeros(size, np.uint8)
    for pixels, (top, left) in zip(knees, places, strict=True):
        leg = np.pad(pixels, ((top, size[0] - top - len(pixels)), (0, 0)), mode="edge")
        canvas[:, left : left + leg.shape[1]] = leg
    return canvas


def save_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG")
    return path


def dicom(pixels, photometric="MONOCHROME2", bits=None, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.ComputedRadiographyImageStorage
    dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, bits or 8 * pixels.itemsize)
    dataset.update(tags)
    return dataset


def save_dicom(path, pixels, photometric="MONOCHROME2", bits=None, **tags):
    dicom(pixels, photometric, bits, **tags).save_as(path, enforce_file_format=True)
    return path


def compress(path, syntax):
    """Encode a DICOM file in place, with GDCM."""
    import gdcm

    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    return path


def lossless_forms(pixels, folder):
    """One 8-bit grey picture, saved in every form that keeps it whole."""
    import nibabel

    image, deep = Image.fromarray(pixels), pixels.astype(np.uint16) * 16
    alpha = Image.fromarray(np.random.default_rng(0).integers(0, 256, pixels.shape, np.uint8))
    palette = Image.fromarray(255 - pixels).convert("P")
    palette.putpalette([255 - index for index in range(256) for _ in range(3)])
    for name, picture in {
        "grey.png": image,
        "GREY.TIF": image,
        "grey.bmp": image,
        "rgb.png": image.convert("RGB"),
        "rgba.png": Image.merge("RGBA", [image, image, image, alpha]),
        "grey_alpha.png": Image.merge("LA", [image, alpha]),
        "palette.png": palette,
        "12_bit.png": Image.fromarray(deep),
        "16_bit.tiff": Image.fromarray(pixels.astype(np.uint16) * 257),
        "float.tiff": Image.fromarray(pixels / np.float32(255)),
    }.items():
        picture.save(folder / name)
    image.save(folder / "no_ending", "PNG")
    image.save(folder / "png_called.jpg", "PNG")
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    for name in ("exif.png", "exif.tiff"):
        image.rotate(90, expand=True).save(folder / name, exif=exif)

    save_dicom(folder / "plain.dcm", pixels)
    save_dicom(folder / "1.2.840.5", deep, bits=12)
    save_dicom(folder / "mono1.dcm", 4095 - deep, "MONOCHROME1", 12)
    save_dicom(folder / "mono1_inverse.dcm", 4095 - deep, "MONOCHROME1", 12, PresentationLUTShape="INVERSE")
    save_dicom(folder / "signed.dcm", deep.astype(np.int16) - 2000)
    window = {"WindowCenter": [3072, 500], "WindowWidth": [8192, 10]}
    save_dicom(folder / "windows.dcm", deep, RescaleSlope=2, RescaleIntercept=-1024, **window)
    save_dicom(folder / "rgb.dcm", np.dstack([pixels] * 3), "RGB")
    save_dicom(folder / "ybr.dcm", np.dstack([pixels, *[np.full_like(pixels, 128)] * 2]), "YBR_FULL")
    for syntax in ("JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"):
        compress(save_dicom(folder / f"{syntax}.dcm", deep, bits=12), syntax)
    nibabel.save(nibabel.Nifti1Image(deep.T[..., None], np.eye(4)), folder / "slice.nii.gz")
    nibabel.save(nibabel.Nifti2Image(pixels.T, np.eye(4)), folder / "flat.nii")
    return sorted(folder.iterdir())


def simulated_table(rows=400, classes=5, seed=0, sharpness=1.0):
    """Predictions whose labels really follow their probabilities, two rows to a patient."""
    rng = np.random.default_rng(seed)
    centre = rng.uniform(-0.7, classes - 0.3, rows)
    probabilities = np.exp(-sharpness * (np.arange(classes) - centre[:, None]) ** 2)
    probabilities /= probabilities.sum(1, keepdims=True)
    table = pd.DataFrame(probabilities, columns=[f"p{k}" for k in range(classes)])
    labels = (rng.random(rows)[:, None] > probabilities.cumsum(1)[:, :-1]).sum(1)
    names = {"image": [f"{row}.png" for row in range(rows)], "patient": [f"P{row // 2}" for row in range(rows)]}
    return table.assign(label=labels, **names)
