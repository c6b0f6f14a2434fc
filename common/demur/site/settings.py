"""`site.toml`: every setting of a site, checked."""

import hashlib
import ipaddress
import json
import re
import ssl
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from demur.pacs import KINDS
from demur.system.errors import DemurError
from demur.targets import Target

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
_TITLE = r"[ -\[\]-~]{1,16}"  # DICOM's rule: up to 16 printable characters, and no backslash


@dataclass(frozen=True)
class Peer:
    """A DICOM node that takes results."""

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


def _peer(text: Any) -> Peer | None:
    if not text:
        return None
    parts = re.fullmatch(rf"({_TITLE})@(\S+):(\d+)", str(text))
    if not parts or not 0 < int(parts[3]) < 65536:
        raise ValueError("it must have the form AET@HOST:PORT, as in PACS@10.0.0.5:104")
    return Peer(parts[1], parts[2].strip("[]"), int(parts[3]))


def _private_address(text: str) -> str:
    """Patients' data and passwords leave this machine only over TLS."""
    parts = urlsplit(text)
    schemes = ("https", "http") if is_loopback(parts.hostname or "") else ("https",)
    if text and not (parts.hostname and parts.scheme in schemes):
        raise ValueError("it must begin with https://, unless it is on this machine")
    if parts.username:
        raise ValueError("it must not hold a name or a password, since it is shown in the status")
    return text


def _peer_or_address(text: Any) -> Peer | str | None:
    return _private_address(text.rstrip("/")) if "://" in str(text) else _peer(text or "?")


def _kind(name: str) -> str:
    if name not in KINDS:
        raise ValueError(f"it must be {' or '.join(KINDS)}")
    return name


def _database(url: str) -> str:
    if url and not re.match(r"postgresql(\+\w+)?://|sqlite:///.", url):
        raise ValueError("it must be a URL of PostgreSQL, as in postgresql://demur@db.example.org/demur")
    return url


def _caller(text: Any) -> Caller:
    try:
        title, address = str(text).rsplit("@", 1)
        return Caller(title.strip(), ipaddress.ip_network(address))
    except ValueError:
        raise ValueError("it must have the form AET@ADDRESS, as in PACS@10.0.0.5 or PACS@10.0.0.0/24") from None


Port = Annotated[int, Field(ge=0, le=65535)]
Share = Annotated[float, Field(gt=0, le=1)]
_NAME = r"^[A-Za-z0-9][\w-]*$"
_CODE = r"^([^:]+:.+)?$"
_SECRETS = ("database", "token", "client_secret", "authorization", "to")  # which no error may quote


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
    certificate: str = ""
    """For DICOM over TLS, a PEM file with the certificate chain. The node then takes nothing without TLS."""
    key: str = ""
    """The PEM file with its private key."""
    authorities: str = ""
    """A PEM file with the authorities that sign the callers' certificates. With it, each caller must show one."""


class Results(_Table):
    send_to: Annotated[Peer | None, BeforeValidator(_peer)] = None
    """Where reports go, as in "PACS@10.0.0.5:104". For TLS, DICOMweb or a second PACS, add [[destinations]]."""
    overlays: bool = False
    """Whether each image's overlay is sent too, as a secondary capture."""
    hold_until_read: bool = True
    """Whether the results of a study that awaits a blind read are held back, so that the PACS cannot give them away."""
    timeout_seconds: float = Field(default=20, gt=0)
    """How long to wait for each answer of the PACS."""
    retry_seconds: float = Field(default=30, gt=0, le=60)
    """The longest pause between two tries."""


class Destination(_Table):
    """A place that results are sent to."""

    name: str = Field(pattern=_NAME)
    """What the status calls it. Results wait under this name, so its address may change."""
    to: Annotated[Peer | str, BeforeValidator(_peer_or_address)]
    """A DICOM node, as in "PACS@10.0.0.5:104", or a DICOMweb service, as in "https://vna.example.org/dicom-web"."""
    objects: list[Annotated[str, AfterValidator(_kind)]] = Field(default=["report"], min_length=1)
    """What it gets, of report, overlay, pdf, and rejection: a note that takes back a wrong overlay or PDF."""
    tls: bool = False
    """Whether a DICOM node is called over TLS. Its certificate must name its host."""
    authorities: str = ""
    """A PEM file with the authorities that sign its certificate. By default, the system's."""
    certificate: str = ""
    """A PEM file with the certificate that Demur shows it. By default, that of [node]."""
    key: str = ""
    """The PEM file with its private key."""
    authorization: str = ""
    """For DICOMweb, the Authorization header, as in "Bearer TOKEN"."""

    @model_validator(mode="after")
    def _is_not_plain_by_mistake(self) -> "Destination":
        if isinstance(self.to, Peer) and not self.tls and (self.authorities or self.certificate):
            raise ValueError(f"the destination {self.name} has certificates, but they are used only with tls = true")
        return self


class DicomWeb(_Table):
    token: str = Field(default="", pattern=r"^([!-~]{20,})?$")
    """With a secret of 20 characters or more, its bearer may send studies to /dicomweb/studies of the page's port."""


class SignIn(_Table):
    issuer: Annotated[str, AfterValidator(_private_address)] = ""
    """The hospital's OpenID Connect provider, as in "https://login.example.org/realms/staff"."""
    client_id: str = ""
    """What the provider calls this site. Register the page's address with /oidc/callback as its redirect URI."""
    client_secret: str = ""
    """The secret that the provider gave out with it."""
    groups: list[str] = []
    """Who may read, as in ["radiology"]. With ["*"], anyone may whom the provider lets through."""
    groups_claim: str = "groups"
    """The claim that lists a person's groups."""
    name_claim: str = "preferred_username"
    """The claim that each read and the log name a person by. No two people may share it."""
    scope: str = "openid profile email"
    """What is asked of the provider. Some give the groups only for a further scope."""
    authorities: str = ""
    """A PEM file with the authorities that sign its certificate. By default, the system's."""

    @model_validator(mode="after")
    def _is_whole(self) -> "SignIn":
        if self.issuer and not (self.client_id and self.groups):
            raise ValueError('[sign_in] needs client_id, and the groups that may read, as in groups = ["radiology"]')
        return self


class ProductTarget(_Table):
    """One question that a product answers. A code is its scheme and its value, as in "SCT:125605004"."""

    name: str = Field(pattern=_NAME)
    """Its column in tables of reads and of results."""
    condition: str = "disease"
    """What reports call it, as in "a fracture"."""
    classes: int = Field(default=2, ge=2)
    """The number of grades; 2 for present or absent."""
    ill_from: int = Field(default=1, ge=1)
    """The first grade that counts as disease."""
    finding: str = Field(default="", pattern=_CODE)
    """Where a report has several measurement groups, the code of the Finding of those that answer this."""
    score: str = Field(default="", pattern=_CODE)
    """The code of the number that rises with the chance of disease."""
    highest_score: float = Field(default=1, gt=0)
    """Scores run from 0 to this."""
    answer: str = Field(default="", pattern=_CODE)
    """Without a score, the code of the item whose value is the class: a code of `values`, or the grade as a number."""
    values: dict[str, int] = {}
    """The class of each value, as in {"SCT:52101004" = 1, "SCT:272519000" = 0}."""

    @model_validator(mode="after")
    def _fits_its_classes(self) -> "ProductTarget":
        if not all(0 <= number < self.classes for number in (self.ill_from, *self.values.values())):
            raise ValueError(f"the classes of {self.name} run from 0 to {self.classes - 1}; check ill_from and values")
        if self.score and (self.classes > 2 or self.answer):
            raise ValueError(f"{self.name} has a score, so it can have neither an answer nor more than two classes")
        return self

    @property
    def target(self) -> Target:
        return Target(self.name, self.classes, self.ill_from, self.condition)


class Product(_Table):
    """Another maker's model, which Demur does not run. Its results come as structured reports, or in tables."""

    name: str = Field(pattern=_NAME)
    """It goes by this name wherever a bundle's is asked for."""
    version: str = Field(min_length=1)
    """As in its reports' Software Versions. Results of another version are never accepted."""
    manufacturer: str = ""
    """The Manufacturer of its structured reports. With none, its results come only in tables."""
    dicom_images: dict[str, list[str]] = {}
    """The images that it reads, as in {"Modality" = ["CR", "DX"], "BodyPartExamined" = ["WRIST"]}."""
    wait_minutes: float = Field(default=30, ge=0)
    """How long a study waits for its result, before it goes to a reader without one."""
    targets: list[ProductTarget] = Field(min_length=1)

    @model_validator(mode="after")
    def _can_be_read(self) -> "Product":
        if len({each.classes for each in self.targets}) > 1:
            raise ValueError(f"the targets of {self.name} differ in their classes; enter it once for each kind")
        if len({each.name for each in self.targets}) < len(self.targets):
            raise ValueError(f"two targets of {self.name} have the same name; rename one")
        if self.manufacturer and not all(each.score or each.answer for each in self.targets):
            raise ValueError(
                f"{self.name} sends reports, so each of its targets needs the code of a score or an answer"
            )
        return self

    @property
    def fingerprint(self) -> str:
        """Stands for its weights. What it was certified for holds only as long as this does."""
        return hashlib.sha256(
            self.model_dump_json(exclude={"wait_minutes"}, exclude_defaults=True).encode()
        ).hexdigest()

    @property
    def folder(self) -> str:
        """Where the site keeps its description, and its calibration before commissioning."""
        return f"products/{self.fingerprint[:12]}/{self.name}"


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
    idle_minutes: float = Field(default=15, gt=0)
    """A reader who has done nothing for this long is signed out."""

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
    """Images, and the patient's name, are deleted this long after a study's last image came, once it has been read."""
    least_free_megabytes: int = Field(default=500, ge=0)
    """With less room on the disk, images are refused, so that the ledger and the reports can still be written."""


class Settings(_Table):
    format_version: int = Field(default=FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    """The version of this file's format."""
    bundles: list[str] = []
    """The bundles' folders. Each goes by its folder's name, and starts in shadow."""
    device: str = "auto"
    """Where the networks run: auto, cpu or cuda:N."""
    database: Annotated[str, AfterValidator(_database)] = ""
    """For several nodes, as in "postgresql://demur@db.example.org/demur". `demur site move` sets it."""
    node: Node = Node()
    dicomweb: DicomWeb = DicomWeb()
    results: Results = Results()
    page: Page = Page()
    sign_in: SignIn = SignIn()
    audit: Audit = Audit()
    storage: Storage = Storage()
    destinations: list[Destination] = []
    products: list[Product] = []

    @model_validator(mode="after")
    def _names_differ(self) -> "Settings":
        if not self.folders:
            raise ValueError("it has neither bundles nor products; give at least one")
        if len(self.folders) < len(self.bundles) + len(self.products):
            raise ValueError("two bundles or products have the same name; rename one, or its folder")
        if len({each.name for each in self.destinations}) < len(self.destinations):
            raise ValueError("two destinations have the same name; rename one")
        return self

    @property
    def folders(self) -> dict[str, str]:
        """That of each bundle and product, by its name."""
        return {Path(folder).name: folder for folder in (*self.bundles, *(each.folder for each in self.products))}

    @property
    def outboxes(self) -> dict[str, Destination]:
        """By name, where "" is `send_to`. A site that sends nowhere yet has that one, so that its results wait."""
        named, results = {each.name: each for each in self.destinations}, self.results
        if named and not results.send_to:
            return named
        objects = ["report", *["overlay"] * results.overlays]
        return {"": Destination.model_construct(name="", to=results.send_to or "", objects=objects)} | named


def tls_context(root: Path, serving: bool, certificate: str, key: str, authorities: str) -> ssl.SSLContext:
    """TLS 1.2 or later, with files relative to `root`. A server with `authorities` demands a client's certificate."""
    purpose = ssl.Purpose.CLIENT_AUTH if serving else ssl.Purpose.SERVER_AUTH
    try:
        context = ssl.create_default_context(purpose, cafile=root / authorities if authorities else None)
    except OSError as error:
        raise DemurError(f"{root / authorities} must hold certificates, in PEM: {error.strerror}") from error
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if authorities:
        context.verify_mode = ssl.CERT_REQUIRED
    try:
        if certificate:
            context.load_cert_chain(root / certificate, root / (key or certificate), password="")
    except OSError as error:
        raise DemurError(
            f"{root / certificate} and {root / key} must be a certificate and its unencrypted key, in PEM: "
            f"{error.strerror}"
        ) from error
    return context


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


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DemurError(f"{path} is not valid TOML: {error}") from error


def load_settings(path: Path) -> Settings:
    return checked_settings(read_toml(path), path)


def commented(settings: Settings) -> str:
    """The text of `site.toml`, with every setting under its description."""
    first = "# A Demur site. Paths are relative to this file. After a change, start `demur site run` again."
    return "\n".join([first, *_lines(settings, "")]) + "\n"


def _lines(table: _Table, prefix: str) -> list[str]:
    """A table's own settings, which TOML wants first, and then the tables inside it."""
    own, inner = [], []
    for name, value in table:
        if description := type(table).model_fields[name].description:
            own += [f"# {description}", f"{name} = {_as_toml(value)}"]
        elif isinstance(value, _Table):
            inner += ["", f"[{prefix}{name}]", *_lines(value, f"{prefix}{name}.")]
        else:
            inner += [line for each in value for line in ("", f"[[{prefix}{name}]]", *_lines(each, f"{prefix}{name}."))]
    return own + inner


def _as_toml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_toml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_toml(key)} = {_as_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, Caller):
        return _as_toml(f"{value.title}@{value.addresses}")
    if value is None or isinstance(value, Peer):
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
    found = "wrong" if name.rpartition(".")[2] in _SECRETS else repr(error["input"])
    if error["type"] == "string_pattern_mismatch":
        return f"{name} is {found}: it does not have the form that its comment or the manual shows"
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if isinstance(error["input"], dict):  # a whole table, whose message names what is wrong with it
        return message if error["type"] == "value_error" else f"{name}: {message}"
    return f"{name} is {found}{':' if found == 'wrong' else ', but'} {message[0].lower()}{message[1:]}"
