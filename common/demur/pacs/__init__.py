"""What a PACS sends and takes back: the choice of a study's images, and results as DICOM objects."""
