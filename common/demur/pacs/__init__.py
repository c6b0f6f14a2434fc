"""What a PACS sends and takes back: the choice of a study's images, and results as DICOM objects."""

KINDS = {
    "report": "1.2.840.10008.5.1.4.1.1.88.33",
    "overlay": "1.2.840.10008.5.1.4.1.1.7",
    "pdf": "1.2.840.10008.5.1.4.1.1.104.1",
    "rejection": "1.2.840.10008.5.1.4.1.1.88.59",
}
"""The kinds of object that a destination can choose among, each with its SOP class."""
