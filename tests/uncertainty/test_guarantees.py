"""The promises themselves, on simulated classifiers whose truth is known."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from demur.system.errors import DemurError
from demur.targets import Target
from demur.uncertainty import Promises, decide
from demur.uncertainty.calibration import Calibration, ClearRule, accepted_by, load_calibration, save_calibration
from demur.uncertainty.out_of_distribution import OodDetector
from demur.uncertainty.sample import TargetSample
from demur.uncertainty.statement import statement
from demur.uncertainty.target_fitting import fit_target
from samples import KL, STORED

DRAWS = 60
PROMISES = Promises()
ILL = Target("ill")
MOST_BROKEN = stats.binom.ppf(0.99, DRAWS, PROMISES.delta)  # delta, within simulation error


def grades(rng, patients, copies=1, ties=False, top=4, sharpness=0.8):
    centre = rng.uniform(-0.5, top + 0.5, patients)
    true = -sharpness * (np.arange(5) - centre[:, None]) ** 2 - 99 * (np.arange(5) > top)
    labels = (true + rng.gumbel(size=true.shape)).argmax(1)
    stated = -2 * sharpness * (np.arange(5) - (centre.round(1) if ties else centre)[:, None]) ** 2
    return TargetSample("logits", stated, labels, np.arange(patients), np.full(patients, True))[
        np.arange(patients).repeat(copies)
    ]


def screening(rng, patients, prevalence=0.3, separation=2.2, copies=1):
    labels = (rng.random(patients) < prevalence).astype(int)
    logits = np.stack([np.zeros(patients), rng.normal(separation * labels)], 1)
    return TargetSample("logits", logits, labels, np.arange(patients), np.full(patients, True))[
        np.arange(patients).repeat(copies)
    ]


def evidential(rng, patients, copies=1):
    """Grades around gamma, with a spread that the head states only half of."""
    gamma, spread = rng.uniform(-0.3, 4.3, patients), rng.uniform(0.2, 0.8, patients)
    nig = np.stack([gamma, np.ones(patients), np.full(patients, 4.0), 2 * (spread / 2) ** 2], 1)
    labels = (gamma + spread * rng.standard_t(8, patients)).round().clip(0, 4).astype(int)
    return TargetSample("nig", nig, labels, np.arange(patients), np.full(patients, True))


def tied(rng, patients, **options):
    sample = screening(rng, patients, **options)
    return replace(sample, raw=(4 * sample.raw).round() / 4)


def simulate(draw, target, patients, draws=DRAWS, everyone=20_000, **options):
    """A large population, and for each draw of calibration patients the fitted thresholds with their answers on it."""
    rng = np.random.default_rng(0)
    population = draw(rng, everyone, **{**options, "copies": 1})
    for _ in range(draws):
        fitted = fit_target(target, draw(rng, 300, **options), draw(rng, patients, **options), PROMISES, sweeps=False)
        yield population.labels, answer(fitted, population.raw, PROMISES)


def answer(fitted, raw, promises):
    return decide(Calibration(promises, [fitted], ClearRule([])), [raw])[0]


def side_rates(ill, called_ill, accepted):
    """The error of the accepted "healthy" answers and of the "ill" ones, and the share of the ill who are missed."""
    healthy = accepted & ~called_ill
    return np.array([rate(ill[healthy]), rate(~ill[accepted & called_ill]), rate(healthy[ill])])


def accepted_of(answers):
    return answers.status == "accepted"


def rate(events):
    return events.mean() if len(events) else 0


@pytest.mark.parametrize(
    ("options", "patients", "most_coverage", "least_accepted"),
    [
        ({}, 300, 0.915, 0.6),
        ({"copies": 4}, 300, 0.915, 0.6),
        ({"ties": True}, 300, 0.93, 0.55),
        ({"top": 3}, 300, 0.915, 0.4),
        ({}, 10, 0.96, 0),
    ],
    ids=["plain", "correlated", "ties", "absent class", "ten rows"],
)
@pytest.mark.slow
def test_grades_keep_both_promises_without_waste(options, patients, most_coverage, least_accepted):
    coverage, broken, accepted = [], 0, []
    for labels, answers in simulate(grades, KL, patients, **options):
        coverage.append(answers.sets[np.arange(len(labels)), labels].mean())
        broken += side_rates(labels >= 2, answers.prediction >= 2, accepted_of(answers)) > 0.1
        accepted.append(accepted_of(answers).mean())
    assert (
        0.9 - 3 * stats.sem(coverage) - 0.004 < np.mean(coverage) < most_coverage
    )  # 0.004: the population's own error
    assert (broken <= MOST_BROKEN).all()
    assert np.mean(accepted) >= least_accepted


@pytest.mark.parametrize(
    ("options", "patients"),
    [({}, 400), ({"copies": 3}, 400), ({"prevalence": 0.05}, 1500)],
    ids=["plain", "correlated", "rare"],
)
@pytest.mark.slow
def test_screening_keeps_every_bound_and_covers_each_class(options, patients):
    rates, coverage, accepted = [], [], []
    for labels, answers in simulate(screening, ILL, patients, **options):
        healthy, ill = (accepted_of(answers) & (answers.prediction == k) for k in (0, 1))
        rates.append([rate(labels[healthy] == 1), rate(labels[ill] == 0), rate(healthy[labels == 1])])
        coverage.append([answers.sets[labels == k, k].mean() for k in (0, 1)])
        accepted.append(accepted_of(answers).mean())
    assert ((np.array(rates) > 0.1).sum(0) <= MOST_BROKEN).all()
    assert (np.mean(coverage, 0) > 0.885).all() and np.mean(coverage, 0)[1] < 0.92
    assert np.mean(accepted) > 0.35


def test_screening_keeps_its_promises_with_tied_scores():
    rates, coverage = [], []
    for labels, answers in simulate(tied, ILL, 400, draws=30, everyone=5000):
        healthy, ill = (accepted_of(answers) & (answers.prediction == k) for k in (0, 1))
        rates.append([rate(labels[healthy] == 1), rate(labels[ill] == 0), rate(healthy[labels == 1])])
        coverage.append([answers.sets[labels == k, k].mean() for k in (0, 1)])
    assert ((np.array(rates) > 0.1).sum(0) <= stats.binom.ppf(0.99, 30, 0.1)).all()
    assert np.mean(coverage, 0) == pytest.approx(0.925, abs=0.035)


@pytest.mark.parametrize(("patients", "prevalence"), [(10, 0.3), (400, 0)], ids=["ten rows", "absent class"])
def test_screening_with_too_few_ill_accepts_nothing_and_keeps_them_in_every_set(patients, prevalence):
    rng = np.random.default_rng(0)
    tuning, calibration = screening(rng, 300), screening(rng, patients, prevalence)
    answers = answer(fit_target(ILL, tuning, calibration, PROMISES, sweeps=False), tuning.raw, PROMISES)
    assert not accepted_of(answers).any() and answers.sets[:, 1].all()


def test_an_evidential_head_keeps_both_promises_without_waste():
    coverage, broken, accepted = [], 0, []
    for labels, answers in simulate(evidential, KL, 300, draws=15, everyone=4000):
        coverage.append(answers.sets[np.arange(len(labels)), labels].mean())
        broken += side_rates(labels >= 2, answers.prediction >= 2, accepted_of(answers)) > 0.1
        accepted.append(accepted_of(answers).mean())
    assert np.mean(coverage) == pytest.approx(0.9, abs=0.02)
    assert (broken <= stats.binom.ppf(0.99, 15, 0.1)).all() and np.mean(accepted) > 0.6


@pytest.mark.slow
def test_the_plain_threshold_breaks_its_target_about_half_the_time():
    rng = np.random.default_rng(0)
    population, broken = grades(rng, 20_000), []
    for _ in range(40):
        fitted = fit_target(KL, grades(rng, 300), grades(rng, 300), PROMISES)
        answers = answer(fitted, population.raw, PROMISES)
        (point,) = (point for point in fitted.risk_sweep if point.risk == 0.05)
        accepted = accepted_by(point.plain, answers.prediction, answers.uncertainty)
        broken.append(((answers.prediction >= 2) != (population.labels >= 2))[accepted].mean() > 0.05)
    assert 0.3 < np.mean(broken) < 0.8


def fitted_on(draw, target, patients, **options):
    rng = np.random.default_rng(1)
    return fit_target(target, draw(rng, 400, **options), draw(rng, patients, **options), PROMISES)


def words(fitted):
    return "\n".join(statement(Calibration(PROMISES, [fitted], ClearRule([]))))


def test_calling_everyone_healthy_does_not_pass_at_low_prevalence():
    fitted = fitted_on(screening, ILL, 2000, prevalence=0.03, separation=0)
    assert fitted.accepted_share < 0.12


def test_a_side_without_cases_accepts_nothing_and_does_not_hold_up_the_other():
    healthy, ill = fitted_on(screening, ILL, 1500, prevalence=0.04, separation=1.8).rules
    assert healthy.threshold is not None and ill.threshold is None


def test_rows_that_are_referred_anyway_do_not_count_towards_a_certificate():
    rng = np.random.default_rng(0)
    calibration = grades(rng, 300, sharpness=20)
    calibration.eligible[15:] = False
    assert fit_target(KL, grades(rng, 300, sharpness=20), calibration, PROMISES).rules[0].threshold is None


def test_a_grader_at_chance_cannot_accept_the_ill_as_healthy_where_they_are_rare():
    def at_chance(patients):
        labels = rng.choice(5, patients, p=[0.6, 0.35, 0.03, 0.01, 0.01])
        return TargetSample("logits", rng.normal(size=(patients, 5)), labels, np.arange(patients), labels >= 0)

    rng, missed = np.random.default_rng(0), []
    population = at_chance(10_000)
    for _ in range(15):
        answers = answer(
            fit_target(KL, at_chance(300), at_chance(1500), PROMISES, sweeps=False), population.raw, PROMISES
        )
        missed.append(accepted_of(answers)[population.labels >= 2].mean())
    assert np.sum(np.array(missed) > 0.1) <= stats.binom.ppf(0.99, 15, 0.1) and max(missed) < 0.2


def test_a_grade_that_the_calibration_rows_lack_is_named_and_never_accepted():
    rng = np.random.default_rng(0)
    fitted = fit_target(KL, grades(rng, 300, sharpness=5), grades(rng, 600, top=3, sharpness=5), PROMISES)
    answers = answer(fitted, np.array([[-20.0, -20, -20, 0, -20], [-20, -20, -20, -20, 0]]), PROMISES)
    assert answers.status.tolist() == ["accepted", "referred"] and "No calibration case had grade 4" in words(fitted)


def planned(rng, patients, **options):
    """The rule for "healthy" answers from that many labelled patients, of whom 30% tune."""
    sample, tuning = screening(rng, patients, **options), int(0.3 * patients)
    return fit_target(ILL, sample[:tuning], sample[tuning:], PROMISES, sweeps=False).rules[0]


def test_labelling_as_many_images_as_planned_usually_settles_it():
    rng, settled, asked = np.random.default_rng(0), [], []
    for _ in range(30):
        if (shortfall := planned(rng, 80, separation=2).shortfall) and shortfall.cause == "sample":
            asked.append(shortfall.more_images)
            settled.append(planned(rng, 80 + shortfall.more_images, separation=2).threshold is not None)
    assert len(settled) > 20 and np.mean(settled) > 0.75 and np.median(asked) < 400


@pytest.mark.parametrize(("patients", "prevalence"), [(40, 0.5), (100, 0.1), (300, 0.4)])
def test_a_model_at_chance_is_never_told_that_more_labels_would_settle_it(patients, prevalence):
    rng = np.random.default_rng(0)
    causes = [planned(rng, patients, prevalence=prevalence, separation=0).shortfall.cause for _ in range(25)]
    assert causes.count("sample") <= 1 and (patients < 300 or causes.count("model") >= 24)


def test_a_rare_disease_with_too_few_ill_does_not_get_the_model_blamed():
    fitted = fitted_on(screening, ILL, 100, prevalence=0.02, separation=1.0)
    assert "more labels would not help" not in words(fitted) and "sample is too small" in words(fitted)


def test_choices_come_from_the_tuning_rows_and_thresholds_from_the_others():
    rng = np.random.default_rng(0)
    tuning = grades(rng, 200)
    easy, hard = (fit_target(KL, tuning, grades(rng, 400, sharpness=s), PROMISES, sweeps=False) for s in (1.5, 0.5))
    assert (easy.scaling, easy.score) == (hard.scaling, hard.score)
    assert easy.set_thresholds[0] < hard.set_thresholds[0] and easy.rules != hard.rules


def test_at_5_percent_prevalence_plain_sets_miss_the_ill_and_sets_per_class_do_not():
    rng = np.random.default_rng(0)
    tuning, calibration, population = (screening(rng, size, 0.05, 1.5) for size in (500, 4000, 10_000))
    for per_class, least, most in ((False, 0, 0.4), (True, 0.85, 0.95)):
        promises = Promises(per_class=per_class)
        sets = answer(fit_target(ILL, tuning, calibration, promises, sweeps=False), population.raw, promises).sets
        assert sets[np.arange(10_000), population.labels].mean() > 0.89
        assert least < sets[population.labels == 1, 1].mean() < most


@pytest.mark.parametrize(("ill_patients", "certified"), [(21, False), (22, True)])
def test_the_bound_on_the_missed_counts_one_ill_image_of_each_ill_patient(ill_patients, certified):
    def three_healthy_images_and_two_more(ill, patients=200):
        labels = (np.arange(patients)[:, None] < ill) & (np.arange(5) < 2)
        logits = np.stack([np.zeros(labels.size), 8.0 * labels.ravel() - 4], 1)
        return TargetSample(
            "logits", logits, 1 * labels.ravel(), np.arange(patients).repeat(5), np.full(labels.size, True)
        )

    tuning, calibration = three_healthy_images_and_two_more(50), three_healthy_images_and_two_more(ill_patients)
    healthy = fit_target(ILL, tuning, calibration, PROMISES, sweeps=False).rules[0]
    assert (healthy.threshold is not None) == certified  # 0.9 ** 22 < 0.1 < 0.9 ** 21


def test_a_stored_calibration_gives_the_same_answers(tmp_path):
    rng = np.random.default_rng(0)
    nig = special.softplus(rng.normal(1, 1, (600, 4))) + np.array([0, 0, 1, 0])
    sample = TargetSample("nig", nig, nig[:, 0].round().clip(0, 4).astype(int), np.arange(600), np.full(600, True))
    targets = [fit_target(KL, sample[:300], sample[300:], PROMISES), fitted_on(screening, ILL, 50)]
    original = Calibration(
        PROMISES,
        targets,
        ClearRule(["kl"]),
        detector=OodDetector.fit(nig[:300], nig[300:]),
        weights="abc",
        settings={"a": [1]},
        seen={"trained": ["f"]},
    )
    save_calibration(original, tmp_path / "c.json")
    loaded = load_calibration(tmp_path / "c.json")
    assert (loaded.targets, loaded.settings, loaded.seen) == (original.targets, original.settings, original.seen)
    np.testing.assert_array_equal(loaded.detector.model.distance(nig), original.detector.model.distance(nig))


@pytest.mark.parametrize(
    ("content", "cause"), [({"format_version": 99}, "upgrade"), ({"format_version": 1}, "not a whole")]
)
def test_a_newer_or_damaged_calibration_is_refused(tmp_path, content, cause):
    (tmp_path / "c.json").write_text(json.dumps(content))
    with pytest.raises(DemurError, match=cause):
        load_calibration(tmp_path / "c.json")


def test_a_calibration_of_format_1_opens_as_it_was():
    path = STORED / "knee_1/models/calibration.json"
    stored, loaded = json.loads(path.read_text()), load_calibration(path)
    assert stored["format_version"] == 1 and (loaded.promises.score, loaded.targets[0].target) == ("auto", KL)
    assert loaded.targets[0].rules[0].threshold == stored["targets"][0]["gates"][0]["threshold"]


@pytest.mark.parametrize("score", ["variance", "set_size"])
@pytest.mark.slow
def test_a_score_of_samples_or_of_sets_keeps_the_bounds_too(score):
    def sampled(patients):
        sample = screening(rng, patients, separation=2.6)
        return replace(sample, raw=sample.raw[:, None] + rng.normal(0, 0.3, (patients, 5, 2)))

    # One-class sets miss about alpha of the ill, so they can be certified only if that is well below max_missed.
    rng, promises, rates, accepted = np.random.default_rng(0), Promises(alpha=0.03, score=score), [], []
    population = sampled(5000)
    for _ in range(40):
        answers = answer(fit_target(ILL, sampled(200), sampled(800), promises, sweeps=False), population.raw, promises)
        healthy, ill = (accepted_of(answers) & (answers.prediction == k) for k in (0, 1))
        labels = population.labels
        rates.append([rate(labels[healthy] == 1), rate(labels[ill] == 0), rate(healthy[labels == 1])])
        accepted.append(accepted_of(answers).mean())
    assert ((np.array(rates) > 0.1).sum(0) <= stats.binom.ppf(0.99, 40, 0.1)).all() and np.mean(accepted) > 0.15
    np.testing.assert_array_equal(answers.uncertainty, answers.predictions.scores[score])


def test_a_score_that_the_method_lacks_is_named():
    rng = np.random.default_rng(0)
    with pytest.raises(DemurError, match='score is "variance", but this model and method have only error, msp'):
        fit_target(ILL, screening(rng, 50), screening(rng, 50), Promises(score="variance"))
