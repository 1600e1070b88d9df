import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lens_binding as lb

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 20)) * RNG.uniform(0.2, 9, 20) + 5
Y = X[:, :4] @ RNG.normal(size=(4, 2)) * [1, 7] + RNG.normal(size=(120, 2))
NEW = RNG.normal(size=(10, 20))
SITE = lb.Site("resid_post", 0)


@pytest.mark.parametrize("standardise", [False, True])
@pytest.mark.parametrize("targets", [Y, Y[:, :1]], ids=["two", "one"])
def test_one_pls_fit_equals_a_refit_at_every_rank(standardise, targets):
    fit = lb.pls(X, targets, 6, standardise=standardise)
    for rank, predicted in enumerate(fit.predict_by_rank(NEW, 6), 1):
        oracle = PLSRegression(rank, scale=standardise, tol=1e-20, max_iter=5000).fit(X, targets)
        assert_allclose(predicted, oracle.predict(NEW), atol=1e-3)
        assert_allclose(fit.probe(rank)(NEW), predicted, atol=1e-3)


def test_a_probe_sees_only_its_subspace():
    fit = lb.pls(X, Y, 6, standardise=True)
    subspace, new = fit.subspace(SITE, rank=3), torch.tensor(NEW).float()
    assert_allclose(
        fit.probe(3)(subspace.point(subspace.coordinates(new))), fit.probe(3)(new), atol=1e-3
    )


@pytest.mark.parametrize(
    "method", [lb.pls, lambda x, y, k: lb.pca(x, k, y), lambda x, y, k: lb.ica(x, k, y)]
)
def test_data_with_fewer_dimensions_than_asked_for(method):
    flat = X[:, :3] @ RNG.normal(size=(3, 20))
    fit = method(flat, Y, 8)
    assert fit.rank == 3
    assert_allclose(
        fit.predict_by_rank(flat, 8)[-1],
        LinearRegression().fit(X[:, :3], Y).predict(X[:, :3]),
        atol=0.01,
    )


def test_pca_and_ica_regression():
    expected = make_pipeline(PCA(5), LinearRegression()).fit(X, Y).predict(NEW)
    assert_allclose(lb.pca(X, 5, Y).probe()(NEW), expected, atol=1e-3)
    assert_allclose(lb.ica(X, 5, Y).probe()(NEW), expected, atol=1e-3)


def test_ica_unmixes_sources():
    sources = RNG.uniform(size=(2000, 3))
    mixed = sources @ RNG.normal(size=(3, 10))
    first = lb.ica(mixed, 3, sources[:, 1]).scores(mixed)[:, 0]
    assert abs(np.corrcoef(first, sources[:, 1])[0, 1]) > 0.99


def test_ridge_solves_its_normal_equations():
    x, y = X - X.mean(0), Y - Y.mean(0)
    weights = np.linalg.solve(x.T @ x + 30 * np.eye(20), x.T @ y)
    assert_allclose(lb.ridge(X, Y, 30)(NEW), (NEW - X.mean(0)) @ weights + Y.mean(0), atol=1e-3)


def test_ridge_shrinks_on_noise_and_not_on_signal():
    assert np.corrcoef(lb.ridge(X, Y[:, 1])(X)[:, 0], Y[:, 1])[0, 1] > 0.99
    assert lb.ridge(X, np.random.default_rng(1).normal(size=120))(X).std() < 0.2


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_logistic(names):
    labels = np.array(list(names))[Y[:, 0].argsort().argsort() * len(names) // len(Y)]
    oracle = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(X, labels)
    probe = lb.logistic(X, labels)
    assert_allclose(probe(X).softmax(-1), oracle.predict_proba(X), atol=1e-4)
    assert (probe.classify(X) == oracle.predict(X)).all()


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: lb.pls(X, Y[:5], 2), "a target for each"),
        (lambda: lb.pls(X, Y, 0), "rank is 0"),
        (lambda: lb.ridge(X * np.inf, Y), "not finite"),
        (lambda: lb.logistic(X, [1] * 120), "two classes"),
        (lambda: lb.pls(0 * X, Y, 2).subspace(SITE), "No direction"),
    ],
)
def test_bad_fits(fit, message):
    with pytest.raises(lb.LensError, match=message):
        fit()


def test_principal_angles():
    tilted = np.array([[2, 0], [0, np.sqrt(3)], [0, 1]])
    assert_allclose(
        lb.principal_angles(lb.Subspace(np.eye(3)[:, :2], SITE), tilted), [0, 30], atol=1e-4
    )


def test_a_random_rotation_keeps_lengths_and_angles_and_nothing_else():
    vectors = torch.cat([torch.eye(500)[:1], torch.randn(3, 500)])
    turned = lb.rotate_randomly(vectors, seed=3)
    assert_allclose(turned @ turned.T, vectors @ vectors.T, atol=1e-3)
    assert torch.cosine_similarity(turned, vectors).abs().max() < 0.2
    assert stats.normaltest(turned[0]).pvalue > 0.01


def test_permutation_p_values_agree_with_an_exact_test():
    values, labels = np.array([1, 2, 4, 3, 5, 7, 6, 2.5]), np.array([0, 0, 0, 0, 1, 1, 1, 1])
    exact = stats.permutation_test(
        (values[4:], values[:4]), lambda a, b: a.sum(), alternative="greater"
    )
    assert lb.permutation_test(values.__matmul__, labels, draws=9999).p == pytest.approx(
        exact.pvalue, abs=0.01
    )


def test_correction_holds_the_family_wise_error_rate():
    rng = np.random.default_rng(0)
    tests = [
        lb.permutation_test(rng.normal(size=(30, 40)).__matmul__, np.arange(40) % 2 - 0.5, draws=99)
        for _ in range(100)
    ]
    assert np.mean([test.p.min() <= 0.05 for test in tests]) > 0.6
    assert np.mean([test.p_corrected.min() <= 0.05 for test in tests]) <= 0.1


def test_shuffling_within_groups_ignores_what_groups_explain():
    groups = np.arange(40) % 4
    assert lb.permutation_test(groups.__matmul__, groups).p == 0.001
    assert lb.permutation_test(groups.__matmul__, groups, within=groups).p == 1
