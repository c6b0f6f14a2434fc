"""Uploaded files as cases, for as long as it takes to read them."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fastapi import UploadFile

from demur.data.cases import Case
from demur.data.sources import named_case
from demur.system.console import printable


@contextmanager
def as_cases(files: Sequence[UploadFile]) -> Iterator[list[Case]]:
    """Each upload in a private folder of its own, under a harmless form of its name. Two of one name are told apart."""
    cases: dict[str, Case] = {}
    with tempfile.TemporaryDirectory(prefix="demur-upload-") as folder:
        for number, upload in enumerate(files, start=1):
            given = printable(re.split(r"[/\\]", upload.filename or "")[-1]) or "unnamed"
            path = Path(folder, str(number), re.sub(r"[^\w .()-]", "_", given)[-60:].strip(". ") or "unnamed")
            path.parent.mkdir()
            with path.open("wb") as file:
                shutil.copyfileobj(upload.file, file)
            while given in cases:
                given = f"{given} ({number})"
            cases[given] = replace(named_case(path, given), uploaded=True)
        yield list(cases.values())
