from collections import Counter
from dataclasses import replace
from pathlib import Path

import pandas as pd

from demur.data.cases import Case
from demur.data.splits import draw_splits, group_cases, write_label_table

SHARES = {"val": 0.1, "calibration": 0.2, "test": 0.2}


def cases(split=lambda patient: ""):
    return [
        Case(f"{n}{side}", Path(f"{n}{side}"), {"kl": 4 if n % 20 == 0 else 0}, str(n), side=side, split=split(n))
        for n in range(200)
        for side in "LR"
    ]


def drawn(rows, seed=0, near_duplicates=()):
    return draw_splits(rows, group_cases(rows, near_duplicates), SHARES, seed)


def test_splits_take_whole_patients_and_share_out_a_rare_class():
    rows = drawn(cases())
    assert all(left.split == right.split for left, right in zip(rows[::2], rows[1::2], strict=True))
    assert Counter(case.split for case in rows[::2]) == {"train": 100, "val": 20, "calibration": 40, "test": 40}
    rare = Counter(case.split for case in rows[::2] if case.labels["kl"])
    assert rare == {"train": 5, "val": 1, "calibration": 2, "test": 2}


def test_the_seed_alone_decides_the_draw():
    assert drawn(cases()) == drawn(cases()) != drawn(cases(), seed=1)


def test_given_splits_stand_and_calibration_comes_from_train():
    rows = cases(lambda n: "val" if n < 30 else "train")
    moves = Counter((old.split, new.split) for old, new in zip(rows, drawn(rows), strict=True))
    assert moves == {("val", "val"): 60, ("train", "train"): 272, ("train", "calibration"): 68}


def test_twin_pictures_are_never_parted():
    near_duplicates = [(n, n + 200) for n in range(0, 200, 2)]
    rows = drawn(cases(), near_duplicates=near_duplicates)
    assert all(rows[a].split == rows[b].split for a, b in near_duplicates)


def test_a_label_for_one_side_of_a_film_that_was_listed_for_both_is_written_for_that_side(tmp_path):
    film = Case("a.png", tmp_path / "a.png", {"kl": 3}, both_sides=True)
    write_label_table([replace(film, side="L"), film], tmp_path / "labels.csv")
    assert pd.read_csv(tmp_path / "labels.csv").side.tolist() == ["L", "both"]
