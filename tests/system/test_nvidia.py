import pytest

from demur.system.machine import has_nvidia_card

LISTS_A_CARD = "echo 'GPU 0: Tesla V100-SXM2-16GB (UUID: GPU-0)'"


@pytest.mark.parametrize(
    ("nvidia_smi", "visible", "found"),
    [
        (LISTS_A_CARD, None, True),
        (LISTS_A_CARD, "0", True),
        (LISTS_A_CARD, "", False),
        (LISTS_A_CARD, "-1", False),
        ("echo 'No devices found.'", None, False),
        ("echo 'NVIDIA-SMI has failed'; exit 9", None, False),
        (None, None, False),
    ],
)
def test_a_card_is_one_that_the_driver_lists_and_the_user_has_not_hidden(
    nvidia_smi, visible, found, tmp_path, monkeypatch
):
    if nvidia_smi:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert has_nvidia_card() is found
