"""Write the DICOM conformance statement from the code's own tables:  python scripts/site/conformance.py"""

import argparse
from collections.abc import Iterable
from pathlib import Path

from pydicom.datadict import dictionary_description
from pydicom.uid import UID

from demur.imaging.rejections import REJECTIONS
from demur.pacs import KINDS
from demur.pacs.objects import IMPLEMENTATION_UID, SERIES_NUMBERS
from demur.pacs.sources import ALWAYS_COPIED, COPIED_IF_PRESENT
from demur.report.names import markdown
from demur.site import dicomweb, node, sender
from demur.site.settings import Node, Results

PAGE = Path(__file__).resolve().parents[2] / "docs" / "conformance.md"
_SERIES_OF_KINDS = {"report": "study", "overlay": "overlay", "pdf": "page", "rejection": "rejection"}


def uids(title: str, listed: Iterable[str]) -> str:
    return markdown([title, "UID"], [[UID(each).name.partition(":")[0], each] for each in listed]).strip()


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    return markdown(header, [[str(cell) for cell in row] for row in rows]).strip()


def statement() -> str:
    own, results = Node(), Results()
    limits = [
        ("AE title", own.title, "`node.title`"),
        ("Address and port", f"{own.host}:{own.port}", "`node.host`, `node.port`"),
        ("Associations accepted at once", own.most_associations, "`node.most_associations`"),
        ("Associations opened at once", "one for each destination", ""),
        ("Largest object, also once inflated", f"{own.most_image_megabytes} MB", "`node.most_image_megabytes`"),
        ("Objects in a study", own.most_study_images, "`node.most_study_images`"),
        ("Quiet time that completes a study", f"{own.quiet_seconds:g} s", "`node.quiet_seconds`"),
        ("Wait for an association request", f"{node.SECONDS_TO_ASK} s", ""),
        ("Wait for a destination's answer", f"{results.timeout_seconds:g} s", "`results.timeout_seconds`"),
        ("Longest pause between tries", f"{results.retry_seconds:g} s", "`results.retry_seconds`"),
        ("Largest PDU received", f"{node.LARGEST_PDU:,} bytes", ""),
        ("Implementation Class UID", IMPLEMENTATION_UID, ""),
    ]
    sent = [(f"`{kind}`", UID(each).name, each, SERIES_NUMBERS[_SERIES_OF_KINDS[kind]]) for kind, each in KINDS.items()]
    always, if_present = (", ".join(map(dictionary_description, each)) for each in (ALWAYS_COPIED, COPIED_IF_PRESENT))
    return f"""# DICOM conformance statement

```sh
python scripts/site/conformance.py
```

That command writes this page from the code's tables, and a test fails if the two differ. It describes
[a site](site.md). Demur is research software, and no third party has tested its conformance.

## Services

| service | receives | sends |
|---|---|---|
| Verification (C-ECHO) | yes | no |
| Storage (C-STORE) | every standard storage class that pynetdicom lists | the classes below |
| STOW-RS | `application/dicom` parts, at `/dicomweb/studies` | the classes below, one to a request |
| Query/Retrieve, Storage Commitment, worklists, QIDO-RS, WADO-RS, media | no | no |

There is no extended negotiation, and there are no asynchronous operations.

{table(["parameter", "default", "in `site.toml`"], limits)}

## Receiving

Where `callers` are set, an association needs one's AE title and address, and the node's own title as the called one.
Of the transfer syntaxes that a caller offers together, the node takes the first in this list. Objects are kept as
they came.

{uids("transfer syntax", node.SYNTAXES)}

{table(["C-STORE status", "meaning"], [(f"{code:04X}", f"{meaning}.") for code, meaning in node.STATUSES.items()])}

An association that sends an object above the size limit is aborted. STOW-RS gives the same codes as Failure Reasons:

{table(["HTTP status", "meaning"], dicomweb.STATUSES.items())}

A Key Object Selection with one of these titles withdraws the objects that it lists (IHE IOCM):

{table(["code (DCM)", "title"], REJECTIONS.items())}

## Sending

{table(["in `objects`", "SOP class", "UID", "series number"], sent)}

Each class is offered in {" and in ".join(UID(each).name for each in sender.SENT_SYNTAXES)}.
Success, any warning, and status {sender.HAS_IT_ALREADY:04X} count as delivered. After anything else,
the object is sent again.

Text is in UTF-8 (ISO_IR 192). The Study Instance UID and these attributes are copied from the study's latest image:

- Always, though perhaps empty: {always}.
- Where it has them: {if_present}.

A report follows TID 1500, with [these codes](deploy.md#dicom-results). It has an Image Library, and a Referenced
Request Sequence if the study has an order. A replacing report has its predecessor's series, a higher Instance Number,
and a Predecessor Documents Sequence. No object has a private attribute.

## Security

Both directions can use TLS 1.2 or later, with the cipher suites of Python's `ssl`, and with certificates on both sides.
STOW-RS takes a bearer token. Demur sends no ATNA audit messages: it keeps
[its own log](site_operation.md#who-may-enter).
"""


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(statement(), encoding="utf-8")


if __name__ == "__main__":
    main()
