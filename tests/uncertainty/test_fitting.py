"""The one `fit`: which rows do what, the threshold for a whole study, and adapting to a site."""

import doctest
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from demur import uncertainty
from demur.system.errors import DemurError
from demur.targets import Target
from demur.uncertainty import Plan, Promises, Provenance, Sample, decide, fit, risk, target_fitting
from demur.uncertainty import calibration as records
from demur.uncertainty.calibration import load_calibration, save_calibration, study_score
from demur.uncertainty.sample import UNGRADABLE
from demur.uncertainty.statement import APPROXIMATE, UNKNOWN_PATIENTS, statement
from samples import KL, STORED

DISEASES = [Target("glaucoma"), Target("dr"), Target("amd")]
KINDS = Target("kind", 3)


@pytest.fixture(autouse=True)
def no_sweeps(monkeypatch):
    monkeypatch.setattr(target_fitting, "SWEPT_RISKS", ())


def eyes(rng, patients, prevalences=(0.08, 0.2, 0.08)):
    """Two eyes for each patient. A disease is in one eye or both."""
    has = (rng.random((patients, 3)) < prevalences).repeat(2, axis=0)
    labels = (has & ((np.arange(2 * patients) % 2 == 0)[:, None] | (rng.random(has.shape) < 0.6))).astype(int)
    raw = [np.stack([np.zeros(len(own)), rng.normal(2 * own)], 1) for own in labels.T]
    return Sample(raw, labels, np.arange(patients).repeat(2))


def other_site(rng, target, head, images):
    """A model that is thrown off by something in the pictures, which its features show."""
    labels, nuisance = rng.integers(target.classes, size=images), rng.normal(size=images)
    seen = labels + 1.2 * nuisance + rng.normal(0, 0.15, images)
    features = np.column_stack([seen, nuisance, seen - nuisance, rng.normal(size=(images, 3))])
    logits = -((np.arange(target.classes) - seen[:, None]) ** 2)
    raw = {
        "logits": logits,
        "samples": logits[:, None] + rng.normal(0, 0.1, (images, 3, target.classes)),
        "nig": np.column_stack([seen, np.tile([1, 4, 0.5], (images, 1))]),
    }[head]
    return Sample([raw], labels[:, None], np.arange(images), "nig" if head == "nig" else "logits", features=features)


@pytest.mark.parametrize("module", [uncertainty, risk, records])
def test_the_examples_in_the_docstrings_hold(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def test_a_patient_with_a_tuning_row_sets_no_threshold():
    sample = eyes(np.random.default_rng(0), 100)
    splits = np.where(np.isin(np.arange(200), np.arange(0, 60, 2)), "tuning", "calibration")
    assert fit(replace(sample, splits=splits), DISEASES).targets[1].patients == 70


def test_without_splits_seven_patients_in_ten_set_the_thresholds():
    assert fit(eyes(np.random.default_rng(0), 200), DISEASES).targets[0].patients == 140


def test_a_handful_of_patients_is_refused_with_their_number():
    with pytest.raises(DemurError, match="6 labelled patients cannot calibrate"):
        fit(eyes(np.random.default_rng(0), 6), DISEASES)


@pytest.mark.slow
def test_one_threshold_for_a_study_keeps_its_bounds_and_clears_far_more_than_all_its_rows_would():
    rng, draws, rates, cleared, all_accepted = np.random.default_rng(0), 15, [], [], []
    population = eyes(rng, 3000)
    ill = population.labels.reshape(-1, 6).any(1)
    for _ in range(draws):
        calibration = fit(eyes(rng, 700), DISEASES)
        answers = decide(calibration, population.raw)
        p_ill = np.stack([each.probabilities[:, 1] for each in answers], 1).reshape(-1, 6)
        clear = (1 - np.prod(1 - p_ill, 1) <= (calibration.clear.threshold or -1)) & (p_ill < 0.5).all(1)
        rates.append([clear[ill].mean(), ill[clear].sum() / max(clear.sum(), 1)])
        cleared.append(clear[~ill].mean())
        accepted = np.stack([(each.status == "accepted") & (each.prediction == 0) for each in answers], 1)
        all_accepted.append(accepted.reshape(-1, 6).all(1)[~ill].mean())
    assert ((np.array(rates) > 0.1).sum(0) <= stats.binom.ppf(0.99, draws, 0.1)).all()
    assert np.mean(cleared) > max(0.45, 3 * np.mean(all_accepted))


def test_pooled_studies_are_cleared_within_their_bounds_though_a_patients_diseases_come_together():
    def alike(patients):
        ill = (rng.random(patients) < 0.3).repeat(2).astype(int)
        raw = np.stack([np.zeros(len(ill)), 1.4 * ill + rng.normal(size=patients).repeat(2)], 1)
        return Sample([raw] * 3, np.tile(ill[:, None], 3), np.arange(patients).repeat(2))

    rng, draws, rates, cleared = np.random.default_rng(0), 10, [], []
    *samples, population = map(alike, [400] * draws + [3000])
    ill = population.labels[:, 0] == 1
    for sample in samples:
        calibration = fit(sample, DISEASES, plan=Plan(rows="pooled"))
        p_ill = decide(calibration, population.raw)[0].probabilities[:, 1]
        clear = 1 - (1 - p_ill) ** 6 <= (calibration.clear.threshold or -1)
        rates.append([clear[ill].mean(), ill[clear].mean()])
        cleared.append(clear[~ill].mean())
    assert min(cleared) > 0.15 and ((np.array(rates) > 0.1).sum(0) <= stats.binom.ppf(0.99, draws, 0.1)).all()


def test_clear_names_only_the_diseases_that_enough_patients_had_and_that_count():
    targets = [DISEASES[0], replace(DISEASES[1], in_clear=False), DISEASES[2]]
    calibration = fit(eyes(np.random.default_rng(0), 800, (0.15, 0.2, 0.01)), targets)
    assert calibration.clear.covers == ["glaucoma"] and "- It does not rule out dr or amd." in statement(calibration)


def test_a_study_with_one_eye_is_not_cleared_more_easily_than_one_with_two_like_it():
    assert study_score(np.array([[0.05, 0.1]]), 2) == pytest.approx(1 - (0.95 * 0.9) ** 2)


@pytest.mark.parametrize(
    ("target", "head"), [(KL, "nig"), (KL, "logits"), (DISEASES[0], "samples"), (KINDS, "logits")], ids=str
)
def test_adapting_mends_what_the_features_show_and_is_stored_whole(target, head, tmp_path):
    rng = np.random.default_rng(0)
    local, later = other_site(rng, target, head, 300), other_site(rng, target, head, 2000)
    plain, adapted = (fit(local, [target], plan=Plan.of_options(adapt=adapt)) for adapt in (False, True))
    save_calibration(adapted, tmp_path / "calibration.json")
    stored = load_calibration(tmp_path / "calibration.json")
    before, after, again = (decide(each, later.raw, later.features)[0] for each in (plain, adapted, stored))

    errors = Promises().errors(target)
    wrong_before, wrong_after = (errors[each.prediction, later.labels[:, 0]] for each in (before, after))
    assert wrong_after.mean() < 0.7 * wrong_before.mean()
    assert (after.status == "accepted").mean() > (before.status == "accepted").mean() + 0.1
    assert wrong_after[after.status == "accepted"].mean() < 0.12 and APPROXIMATE["cross_fitted"] in statement(adapted)
    np.testing.assert_array_equal(again.probabilities, after.probabilities)
    assert stored.identifier == adapted.identifier != plain.identifier


@pytest.mark.parametrize("seed", range(3))
def test_cross_fitting_certifies_a_rare_answer_whose_patients_have_several_images(seed):
    """The surest 42 images are of 14 patients, who are too few to pass. The surest 26 patients are all ill."""
    rng = np.random.default_rng(seed)
    patients = np.concatenate([np.arange(14).repeat(3), np.arange(14, 500)])
    logit = np.select([patients < 14, patients < 26], [5, 1], -1.5) + rng.normal(0, 0.1, len(patients))
    labels = (patients < 26) | (rng.random(len(patients)) < 0.2)
    sample = Sample([np.stack([np.zeros(len(logit)), logit], 1)], labels[:, None].astype(int), patients)
    _, ill = fit(sample, DISEASES[:1], plan=Plan(seed, rows="cross_fitted")).targets[0].rules
    assert ill.threshold is not None


@pytest.mark.slow
def test_cross_fitted_thresholds_keep_their_bounds_about_as_often_as_exact_ones():
    rng, draws, exceeded, accepted = np.random.default_rng(0), 12, np.zeros(3), []
    later = other_site(rng, DISEASES[0], "logits", 4000)
    ill = later.labels[:, 0] == 1
    for seed in range(draws):
        calibration = fit(
            other_site(rng, DISEASES[0], "logits", 200), DISEASES[:1], plan=Plan.of_options(seed, adapt=True)
        )
        (answers,) = decide(calibration, later.raw, later.features)
        as_healthy, as_ill = ((answers.status == "accepted") & (answers.prediction == k) for k in (0, 1))
        errors = [(as_healthy & ill).sum(), (as_ill & ~ill).sum(), (as_healthy & ill).sum()]
        exceeded += np.array(errors) > 0.1 * np.array([as_healthy.sum(), as_ill.sum(), ill.sum()])
        accepted.append((as_healthy | as_ill).mean())
    assert (exceeded <= stats.binom.ppf(0.99, draws, 0.1)).all() and np.mean(accepted) > 0.3


def test_adapting_to_features_of_noise_certifies_nothing():
    rng = np.random.default_rng(0)
    noise = Sample([rng.normal(size=(300, 2))], rng.integers(2, size=(300, 1)), np.arange(300))
    calibration = fit(
        replace(noise, features=rng.normal(size=(300, 400))), DISEASES[:1], plan=Plan.of_options(adapt=True)
    )
    assert calibration.targets[0].accepted_share == 0 and calibration.clear.threshold is None


def test_a_calibration_with_one_rule_for_all_grades_promises_no_bound_on_the_missed():
    lines = " ".join(statement(load_calibration(STORED / "knee_1/models/calibration.json")))
    assert "at most 30% of accepted answers" in lines and "of the ill are accepted" not in lines


def sure_model(patients, seed=0):
    """One image a patient, and a model that is never wrong."""
    labels = np.arange(patients) % 2
    logit = 8.0 * labels - 4 + np.random.default_rng(seed).normal(0, 0.5, patients)
    return Sample([np.stack([np.zeros(patients), logit], 1)], labels[:, None], np.arange(patients))


@pytest.mark.parametrize("split", ["test", "training"])
def test_a_patient_with_a_row_that_tests_or_trained_sets_no_threshold(split):
    splits = np.where(np.arange(400) < 100, "tuning", "calibration").astype("U11")
    splits[100:200:2] = split  # one eye each of 50 patients
    assert fit(replace(eyes(np.random.default_rng(0), 200), splits=splits), DISEASES).targets[1].patients == 100


def test_the_plan_is_stored_and_the_promise_is_worded_from_it(tmp_path):
    sample = replace(sure_model(200), splits=np.where(np.arange(200) < 60, "tuning", "calibration"), unit="image")
    save_calibration(fit(sample, DISEASES[:1], plan=Plan(rows="pooled")), tmp_path / "calibration.json")
    said = statement(load_calibration(tmp_path / "calibration.json"))
    assert said[0] == "glaucoma, for an image like the 200 images that set the thresholds:"
    assert {APPROXIMATE["pooled"], UNKNOWN_PATIENTS} <= set(said)
    assert not any("cross-fitted" in line or "patients" in line for line in said)
    assert "the 140 patients who" in statement(fit(replace(sample, unit="patient"), DISEASES[:1]))[0]


@pytest.mark.parametrize(("look", "ill_patients"), [(0, 22), (1, 29), (2, 36)])
def test_each_look_spends_half_of_the_delta_of_the_one_before(look, ill_patients):
    def certified(ill):  # 0.9 ** 22 < 0.1, 0.9 ** 29 < 0.05 and 0.9 ** 36 < 0.025
        splits = np.where(np.arange(100 + 2 * ill) < 100, "tuning", "calibration")
        sample = replace(sure_model(len(splits)), splits=splits)
        return fit(sample, DISEASES[:1], plan=Plan(look=look)).targets[0].certifies(0)

    assert certified(ill_patients) and not certified(ill_patients - 1)


def test_images_that_their_reader_found_ungradable_count_as_errors_if_they_would_be_accepted():
    sample = sure_model(600)
    unreadable = (np.arange(600) % 6 == 0)[:, None]  # a third of those that the model calls healthy
    unknown, judged = (
        fit(replace(sample, labels=np.where(unreadable, label, sample.labels)), DISEASES[:1])
        for label in (-1, UNGRADABLE)
    )
    assert unknown.targets[0].certifies(0) and unknown.clear.threshold is not None
    assert not judged.targets[0].certifies(0) and judged.clear.threshold is None


def test_a_calibration_is_tied_to_its_provenance():
    provenance = Provenance("abc", {"size": 3}, {"trained": ["k"]}, mirrored=True, devices=("Acme",))
    made = fit(sure_model(100), DISEASES[:1], provenance=provenance)
    assert Provenance(made.weights, made.settings, made.seen, made.mirrored, made.devices) == provenance


def test_a_stored_calibration_keeps_its_identifier():
    assert load_calibration(STORED / "knee_1/models/calibration.json").identifier == "ce3fb2f598"


@pytest.mark.parametrize("hard_share", [0.15, 0.6])
def test_one_sites_easy_cases_do_not_pay_for_anothers_errors(hard_share):
    def two_sites(patients, seed):
        rng = np.random.default_rng(seed)
        labels, hard = rng.integers(2, size=patients), rng.random(patients) < hard_share
        logit = rng.normal(np.where(hard, 2, 4) * (2 * labels - 1), np.where(hard, 2.5, 1))
        raw = np.stack([np.zeros(patients), logit], 1)
        return Sample([raw], labels[:, None], np.arange(patients), sites=np.where(hard, "hard", "easy"))

    def wrong_at_the_hard_site(sample):
        later = two_sites(20_000, 1)
        (answers,) = decide(fit(sample, DISEASES[:1]), later.raw)
        accepted = (answers.status == "accepted") & (later.sites == "hard")
        assert accepted.sum() > 300
        return np.mean(((later.raw[0][:, 1] > 0) != later.labels[:, 0])[accepted])

    sample = two_sites(6000, 0)
    assert wrong_at_the_hard_site(sample) < 0.115 < 0.135 < wrong_at_the_hard_site(replace(sample, sites=None))
