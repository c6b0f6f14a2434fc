"""`site.toml`: every setting of a site, checked."""

import ipaddress
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from demur.system.errors import DemurError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
_TITLE = r"[ -\[\]-~]{1,16}"  # DICOM's rule: up to 16 printable characters, and no backslash


@dataclass(frozen=True)
class Destination:
    title: str
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


@dataclass(frozen=True)
class Caller:
    """A node that may send. An AE title is no secret, so its address counts too."""

    title: str
    addresses: ipaddress.IPv4Network | ipaddress.IPv6Network

    def matches(self, title: str, address: str) -> bool:
        return title.strip() == self.title and ipaddress.ip_address(address) in self.addresses


def _destination(text: Any) -> Destination | None:
    if not text:
        return None
    parts = re.fullmatch(rf"({_TITLE})@(\S+):(\d+)", str(text))
    if not parts or not 0 < int(parts[3]) < 65536:
        raise ValueError("it must have the form AET@HOST:PORT, as in PACS@10.0.0.5:104")
    return Destination(parts[1], parts[2].strip("[]"), int(parts[3]))


def _caller(text: Any) -> Caller:
    try:
        title, address = str(text).rsplit("@", 1)
        return Caller(title.strip(), ipaddress.ip_network(address))
    except ValueError:
        raise ValueError("it must have the form AET@ADDRESS, as in PACS@10.0.0.5 or PACS@10.0.0.0/24") from None


Port = Annotated[int, Field(ge=0, le=65535)]
Share = Annotated[float, Field(gt=0, le=1)]


class _Table(BaseModel):
    """Each field's description is its comment in a new `site.toml`."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Node(_Table):
    title: str = Field(default="DEMUR", pattern=f"^{_TITLE}$")
    """The node's AE title."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but the loopback needs `callers`."""
    port: Port = 11112
    """The DICOM port; 0 takes any that is free."""
    callers: list[Annotated[Caller, BeforeValidator(_caller)]] = []
    """Who may send, as in ["PACS@10.0.0.5", "CR1@10.0.1.0/24"]. With none, anyone on this machine may."""
    quiet_seconds: float = Field(default=15, ge=0)
    """A study is complete when no image of it has come for this long. A later image reopens it."""
    most_associations: int = Field(default=10, ge=1)
    """More associations at once are rejected, and the caller may try again."""
    most_image_megabytes: int = Field(default=200, ge=1)
    """An association that sends a larger object is aborted."""
    most_study_images: int = Field(default=200, ge=1)
    """Further objects of one study are refused."""


class Results(_Table):
    send_to: Annotated[Destination | None, BeforeValidator(_destination)] = None
    """Where reports go, as in "PACS@10.0.0.5:104". With none, they wait in the ledger as long as images are kept."""
    overlays: bool = False
    """Whether each image's overlay is sent too, as a secondary capture."""
    hold_until_read: bool = True
    """Whether the results of a study that awaits a blind read are held back, so that the PACS cannot give them away."""
    timeout_seconds: float = Field(default=20, gt=0)
    """How long to wait for each answer of the PACS."""
    retry_seconds: float = Field(default=30, gt=0, le=60)
    """The longest pause between two tries."""


class Page(_Table):
    host: str = "127.0.0.1"
    """The address to listen on. Any but the loopback needs accounts, `address`, and `certificate` or `behind_proxy`."""
    port: Port = 8044
    """The port of the worklist and the status; 0 takes any that is free."""
    address: str = Field(default="", pattern=r"^(https://[a-z0-9.-]+(:\d+)?)?$")
    """What readers on other machines open, in lower case, as in "https://demur.example.org:8443"."""
    certificate: str = ""
    """For TLS, a PEM file with the certificate chain."""
    key: str = ""
    """The PEM file with its private key."""
    behind_proxy: bool = False
    """Whether a reverse proxy serves `address` over TLS, and passes requests on to this port."""
    session_hours: float = Field(default=12, gt=0)
    """A reader must sign in again after this long."""

    @property
    def is_public(self) -> bool:
        return self.behind_proxy or bool(self.address) or not is_loopback(self.host)


class Audit(_Table):
    share: Share = 0.1
    """The share of a live bundle's studies that are drawn for a blind read."""
    share_after_warning: Share = 0.3
    """The same, while the monitor warns that a device's images have changed."""
    reads_to_commission: int = Field(default=300, ge=20)
    """The blind reads at the first look of `demur site commission`. Each later look has twice as many."""


class Storage(_Table):
    keep_images_days: float = Field(default=30, ge=0)
    """Images, and the patient's name, are deleted this long after a study's last image came."""
    least_free_megabytes: int = Field(default=500, ge=0)
    """With less room on the disk, images are refused, so that the ledger and the reports can still be written."""


class Settings(_Table):
    format_version: int = Field(default=FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    """The version of this file's format."""
    bundles: list[str] = Field(min_length=1)
    """The bundles' folders. Each goes by its folder's name, and starts in shadow."""
    device: str = "auto"
    """Where the networks run: auto, cpu or cuda:N."""
    node: Node = Node()
    results: Results = Results()
    page: Page = Page()
    audit: Audit = Audit()
    storage: Storage = Storage()

    @model_validator(mode="after")
    def _names_differ(self) -> "Settings":
        if len({Path(folder).name for folder in self.bundles}) < len(self.bundles):
            raise ValueError("two bundles are in folders of the same name; rename one")
        return self


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def checked_settings(content: dict[str, Any], source: object) -> Settings:
    try:
        return Settings.model_validate(content)
    except ValidationError as error:
        raise DemurError(f"{source}: {'; '.join(map(_fault, error.errors()))}") from None


def load_settings(path: Path) -> Settings:
    try:
        return checked_settings(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DemurError(f"{path} is not valid TOML: {error}") from error


def commented(settings: Settings) -> str:
    """The text of `site.toml`, with every setting under its description."""
    lines = ["# A Demur site. Paths are relative to this file. After a change, start `demur site run` again."]
    tables = {"": settings} | {name: value for name, value in settings if isinstance(value, _Table)}
    for title, table in tables.items():
        lines += ["", f"[{title}]"] if title else []
        for name, value in table:
            if not isinstance(value, _Table):
                lines += [f"# {type(table).model_fields[name].description}", f"{name} = {_as_toml(value)}"]
    return "\n".join(lines) + "\n"


def _as_toml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_toml, value))}]"
    if isinstance(value, Caller):
        return _as_toml(f"{value.title}@{value.addresses}")
    if value is None or isinstance(value, Destination):
        return _as_toml(str(value or ""))
    return json.dumps(value, ensure_ascii=False)


def _fault(error: Any) -> str:
    name = ".".join(str(part) for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        return f"{name} is not a setting; correct its spelling or remove it"
    if error["type"] == "missing":
        return f"{name} is missing"
    if name == "format_version":
        return "it was written by a later Demur; upgrade"
    if error["type"] == "string_pattern_mismatch":
        return f"{name} is {error['input']!r}, which does not have the form that its comment shows"
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return f"{name} is {error['input']!r}, but {message[0].lower()}{message[1:]}" if name else message
