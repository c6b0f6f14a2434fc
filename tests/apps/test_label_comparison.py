"""The verdict on a round."""

import numpy as np
import pandas as pd
import pytest

from demur.apps.label.learning import compare
from demur.targets import Target

FRACTURE = Target("fracture")


def verdict(labels, old, new, patients=None, labelled=100):
    rows = {"image": map(str, range(len(labels))), "instance": 0, "target": "fracture", "label": labels}
    table = pd.DataFrame(rows | ({} if patients is None else {"patient": patients}))
    return compare([table.assign(prediction=old), table.assign(prediction=new)], [FRACTURE], labelled)


def test_six_patients_won_and_none_lost_decide_and_five_do_not():  # 2 / 2**6 < 0.05 < 2 / 2**5
    assert verdict([1] * 6, [0] * 6, [1] * 6).verdict == "better"
    assert verdict([1] * 6, [1] * 6, [0] * 6).verdict == "worse"
    five = verdict([1] * 5, [0] * 5, [1] * 5)
    assert (five.verdict, five.more_images) == ("undecided", 50)
    assert "it got 0 of 5 answers wrong, and the model before it 5" in five.words[1]


def test_the_images_of_one_patient_count_once():
    assert verdict([1] * 12, [0] * 12, [1] * 12, patients=["a", "b"] * 6).verdict == "undecided"


def test_fewer_errors_at_the_price_of_missed_disease_are_not_called_better():
    result = verdict([0] * 20 + [1] * 2, [1] * 22, [0] * 22)
    assert result.verdict == "mixed" and "Of 2 cases of disease it missed 2, and the model before it 0." in result.words


def test_equally_good_models_are_seldom_told_apart():
    rng = np.random.default_rng(0)
    verdicts = [verdict([0] * 60, *(rng.random((2, 60)) < 0.3).astype(int)).verdict for _ in range(60)]
    assert verdicts.count("undecided") >= 54


@pytest.mark.parametrize("tables", [[], [pd.DataFrame({"image": ["a"], "prediction": [None]})] * 2])
def test_no_fair_label_gives_no_verdict(tables):
    assert "cannot be compared" in compare(tables, [FRACTURE], 50).words[0]
