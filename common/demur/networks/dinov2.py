"""Meta's DINOv2 ViT-S/14, as its makers publish it, in timm's vision transformer."""

import re
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file
from torch import Tensor

from demur.system.console import say
from demur.system.errors import DemurError
from demur.system.files import sha256

ARCHITECTURE = "vit_small_patch14_dinov2"
WIDTH = 384
REPOSITORY, FILE = "facebook/dinov2-small", "model.safetensors"
REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
IN_BUNDLE = "dinov2-small.safetensors"

_RENAMED = {
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention\.query": "attn.qkv",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
}


def find_file(models: Path | None) -> Path:
    """The published file, checked by its hash: from a bundle's `models` folder, the local cache, or the hub."""
    own = models / IN_BUNDLE if models else None
    cached = own if own and own.is_file() else try_to_load_from_cache(REPOSITORY, FILE, revision=REVISION)
    if not isinstance(cached, str | Path):
        say(f"Downloading {REPOSITORY} (88 MB), once")
        try:
            cached = hf_hub_download(REPOSITORY, FILE, revision=REVISION)
        except Exception as error:  # the hub's client and the HTTP library each have their own
            raise DemurError(
                f"{REPOSITORY} could not be downloaded from huggingface.co ({type(error).__name__}). Connect to it, or "
                "run `demur export BUNDLE --out FOLDER --with-torch` on a machine that can, and bring that folder here"
            ) from error
    if sha256(Path(cached)) != SHA256:
        raise DemurError(f"{cached} is not the file that the heads were trained on; delete it to download it again")
    return Path(cached)


def read_weights(path: Path) -> dict[str, Tensor]:
    """From the layout of `transformers`, which keeps query, key and value apart, into that of timm."""
    state, result = load_file(path), {}
    for name, tensor in state.items():
        if name.endswith("mask_token") or ".key." in name or ".value." in name:
            continue
        if ".query." in name:
            tensor = torch.cat([state[name.replace("query", part)] for part in ("query", "key", "value")])
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        result[name] = tensor
    return result
