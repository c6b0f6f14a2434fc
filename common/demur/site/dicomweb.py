"""Studies that come by DICOMweb: STOW-RS (DICOM PS3.18, 10.5), for the bearer of the site's token."""

import secrets
from collections.abc import AsyncIterator

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydicom import Dataset
from python_multipart.exceptions import MultipartParseError
from python_multipart.multipart import MultipartParser, parse_options_header

from demur.imaging.dicom_header import discreetly
from demur.site.node import OUT_OF_RESOURCES, Inbox
from demur.site.spool import MEGABYTE

CALLER = "DICOMweb"
STATUSES = {
    200: "Every object was stored.",
    202: "Some were, and the others never will be.",
    400: "The body is malformed, or cut short.",
    401: "The token is missing or wrong.",
    409: "None was stored, or ever will be.",
    413: "An object is above the size limit.",
    415: "The body is not of DICOM files in parts.",
    503: "Some could not be written. Send the request again later.",
}


def dicomweb_routes(inbox: Inbox) -> APIRouter:
    settings, routes = inbox.spool.site.settings, APIRouter(prefix="/dicomweb")

    @routes.post("/studies")
    @routes.post("/studies/{study}")
    async def store(request: Request) -> JSONResponse:
        """Each object is filed under the study that it names itself."""
        offered = request.headers.get("authorization", "").encode()
        if not secrets.compare_digest(offered, f"Bearer {settings.dicomweb.token}".encode()):
            raise HTTPException(401, "send the token of site.toml as a bearer token", {"WWW-Authenticate": "Bearer"})
        stored, failed = [], []
        async for content in _parts(request, settings.node.most_image_megabytes):
            if content.startswith(b"\2\0") and content[128:132] != b"DICM":  # some clients leave out the preamble
                content = bytes(128) + b"DICM" + content
            status, _, uids = await run_in_threadpool(inbox.take, content, CALLER)
            entry = Dataset()
            if uids:
                with discreetly():
                    entry.ReferencedSOPClassUID, entry.ReferencedSOPInstanceUID = uids
                stored.append(entry)
            else:
                entry.FailureReason = status
                failed.append(entry)
        reply = Dataset()
        if stored:
            reply.ReferencedSOPSequence = stored
        if failed:
            reply.OtherFailuresSequence = failed
        # Senders seldom look inside a 202, so one that must try again is told so by the status.
        must_try_again = any(each.FailureReason == OUT_OF_RESOURCES for each in failed)
        code = 503 if must_try_again else 409 if not stored else 202 if failed else 200
        return JSONResponse(reply.to_json_dict(), code, media_type="application/dicom+json")

    return routes


async def _parts(request: Request, megabytes: int) -> AsyncIterator[bytes]:
    """Each as soon as it is whole, so that a study is never in memory at once."""
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    is_of_files = options.get(b"type", b"application/dicom") == b"application/dicom"
    if kind != b"multipart/related" or b"boundary" not in options or not is_of_files:
        raise HTTPException(415, 'send multipart/related; type="application/dicom", with a boundary')
    part, whole, has_ended = bytearray(), list[bytes](), list[bool]()

    def end_part() -> None:
        whole.append(bytes(part))
        part.clear()

    parser = MultipartParser(
        options[b"boundary"],
        {
            "on_part_data": lambda data, start, end: part.extend(data[start:end]),
            "on_part_end": end_part,
            "on_end": lambda: has_ended.append(True),
        },
    )
    async for chunk in request.stream():
        try:
            parser.write(chunk)
        except MultipartParseError:
            raise HTTPException(400, "the body is not in parts with that boundary") from None
        if max(map(len, (part, *whole))) > megabytes * MEGABYTE:
            raise HTTPException(413, f"an object is above the limit of {megabytes:,} MB")
        while whole:
            yield whole.pop(0)
    if not has_ended:
        raise HTTPException(400, "the body is cut short; send it again")
