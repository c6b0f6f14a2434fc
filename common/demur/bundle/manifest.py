"""`models/manifest.json`: all that prediction needs to know of a bundle, as plain data.

It is written from inference.json, as a lock file is from a list of requirements. A *part* of it is JSON in which

- `{"_target_": name, ...}` is what that class or function gives for the other keys; or with `"_mode_": "callable"`,
  the function itself;
- `{"_file_": path}` is a path within the bundle;
- `{"_network_": name}` is one of the manifest's networks, as a function on arrays.
"""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from demur.config.entries import inlined, model_sha256
from demur.system.errors import DemurError
from demur.system.files import read_json, write_json
from demur.targets import Target, targets_of

FORMAT_VERSION = 1
MODEL = "model"
"""The name of the network that gives the answers."""

Part = Any
FileName = Annotated[str, StringConstraints(pattern=r"^[^/\\]+$")]
"""Of a file in the bundle's `models` folder."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Graph(_Record):
    """A network as one ONNX file. It takes one "image" (1, C, H, W), and has the network's names for its outputs.

    Args:
        made_from: the SHA-256 of the weights that it was made from. One calibration, tied to this, serves both.
        settings: what the torch network says changes its answers, which a calibration is tied to as well.
        explains: whether the torch network can make maps that the graph cannot, such as Grad-CAM.
    """

    file: FileName
    made_from: str
    settings: dict[str, Any] | None = None
    explains: bool = False


class Network(_Record):
    """A network as torch weights with the part that they fit, as a graph, or as both."""

    definition: Part = None
    weights: FileName | None = None
    graph: Graph | None = None


class Manifest(_Record):
    """A bundle's targets, its preprocessing and its networks.

    Args:
        config_sha256: of the entries of inference.json that it was written from.
        measurers: the parts that measure and outline each region.
        batch_size: the files whose frames go through the network at once.
        networks: `MODEL`, and any that the locator or the framing uses.
        files: the SHA-256 of every model file.
    """

    format_version: Literal[1] = 1
    config_sha256: str
    targets: list[Target] = Field(min_length=1)
    locator: Part
    framing: Part
    measurers: list[Part] = []
    batch_size: int
    networks: dict[str, Network]
    files: dict[FileName, str] = {}

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        content = read_json(path)
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise DemurError(f"{path} was written by a later Demur; upgrade this one")
        try:
            manifest = cls.model_validate(content)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise DemurError(f"{path} is damaged ({place}: {fault['msg']}); restore it from a copy") from None
        if MODEL not in manifest.networks:
            raise DemurError(f'{path} has no network called "{MODEL}"; restore it from a copy')
        return manifest

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    @classmethod
    def describe(cls, config: Mapping[str, Any]) -> "Manifest":
        """The model of an inference.json, as yet without graphs or hashes."""
        networks = {MODEL: Network(definition=inlined("@network", config), weights=f"{MODEL}.pt")}
        locator, framing = (_naming_networks(inlined(key, config), networks) for key in ("@locator", "@framing"))
        return cls(
            config_sha256=model_sha256(config),
            targets=targets_of(inlined("@targets", config)),
            locator=locator,
            framing=framing,
            measurers=inlined(config.get("measurers", []), config),
            batch_size=inlined("@batch_size", config),
            networks=networks,
        )

    def with_files_of(self, earlier: "Manifest") -> "Manifest":
        """This one, with the hashes of an earlier manifest of the bundle, and its graphs of the same networks."""
        networks = dict(self.networks)
        for name in networks.keys() & earlier.networks.keys():
            if earlier.networks[name].definition == networks[name].definition:
                networks[name] = earlier.networks[name]
            elif earlier.networks[name].weights is None:
                raise DemurError(
                    "the network's settings were changed, but an exported bundle has only the graph of the old ones; "
                    "change them in the original, and export that"
                )
        return self.model_copy(update={"networks": networks, "files": earlier.files})


def _naming_networks(part: Part, networks: dict[str, Network]) -> Part:
    """`part`, with each `ArrayNetwork` whose weights are among the model files moved into `networks`."""
    if isinstance(part, list):
        return [_naming_networks(item, networks) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("_target_") == "demur.inference.ArrayNetwork" and isinstance(part.get("weights"), dict):
        weights = PurePosixPath(part["weights"].get("_file_", ""))
        if weights.parent.name == "models":
            networks[weights.stem] = Network(definition=part.get("network"), weights=weights.name)
            return {"_network_": weights.stem}
    return {key: _naming_networks(value, networks) for key, value in part.items()}
