"""Whether this machine has an NVIDIA GPU, found out without importing torch."""

import os
import subprocess


def has_nvidia_card() -> bool:
    """Whether NVIDIA's driver lists a GPU, and `CUDA_VISIBLE_DEVICES` does not hide them all.

    Torch may still be unable to use it: only `torch.cuda` can tell, and that takes seconds to import.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):  # no driver is installed, or it finds no card
        return False
    return listing.stdout.startswith(b"GPU ")
