import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cross_decomposition import CCA

import lens_binding as lb


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.booleans(), st.booleans())
def test_rsa_is_spearman_under_every_order(seed, labelled, grouped):
    random, n = np.random.default_rng(seed), 12
    distances = [lb.cosine_distances(random.normal(size=(n, 4))).round(1) for _ in range(2)]
    labels, groups = np.arange(n) % 4, np.arange(n) // 4
    matrix = labels[:, None] != labels if labelled else lb.cosine_distances(random.random((n, 3)))
    orders = [np.concatenate([4 * g + random.permutation(4) for g in range(3)]) for _ in range(3)]
    pairs = np.triu(groups[:, None] != groups if grouped else np.ones((n, n), bool), 1)
    expected = [
        [scipy.stats.spearmanr(d[np.ix_(o, o)][pairs], matrix[pairs]).statistic for d in distances]
        for o in [np.arange(n), *orders]
    ]
    given_ = distances, labels if labelled else matrix
    options = {"groups": groups if grouped else None}
    np.testing.assert_allclose(lb.rsa(*given_, **options), expected[0], atol=1e-9)
    np.testing.assert_allclose(lb.rsa(*given_, orders=orders, **options), expected[1:], atol=1e-9)


def test_the_ceiling_is_what_perfect_clusters_reach():
    labels, random = np.arange(324) % 18, np.random.default_rng(0)
    distances = lb.cosine_distances(np.eye(18)[labels] + 0.01 * random.normal(size=(324, 18)))
    test = lb.rsa_test(distances, labels, draws=99)
    assert test.observed == pytest.approx(lb.rsa_ceiling(labels))
    assert test.observed == pytest.approx(np.sqrt(3 * 17 / 323 * (1 - 17 / 323)), abs=1e-4)
    assert test.p == 0.01


def test_rsa_p_values_are_uniform_on_noise():
    labels, groups, random = np.arange(18) % 6, np.arange(18) // 6, np.random.default_rng(0)
    noise = [lb.cosine_distances(random.normal(size=(18, 5))) for _ in range(200)]
    assert (
        scipy.stats.kstest(lb.rsa_test(noise, labels, groups=groups, draws=500).p, "uniform").pvalue
        > 0.01
    )


def test_cka():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 40, 500))
    turned = 3 * a @ scipy.stats.ortho_group.rvs(500, random_state=0) + 1
    assert lb.cka(a, turned) == pytest.approx(1)
    assert abs(lb.cka(a, b)) < 0.1 and lb.cka(a, b, debiased=False) > 0.9
    x, y = a[:, :5] - a[:, :5].mean(0), a[:, 3:9] - a[:, 3:9].mean(0)
    norm = np.linalg.norm
    assert lb.cka(x, y, debiased=False) == pytest.approx(
        norm(x.T @ y) ** 2 / norm(x.T @ x) / norm(y.T @ y)
    )

    def hsic(k, m, n=40):  # Song et al. (2012)
        k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
        return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    k, m = x @ x.T, y @ y.T
    assert lb.cka(x, y) == pytest.approx(hsic(k, m) / np.sqrt(hsic(k, k) * hsic(m, m)))


def test_cca_matches_scikit_learn_and_overfits():
    random = np.random.default_rng(0)
    a, noise = random.normal(size=(2, 60, 4))
    b = a @ random.normal(size=(4, 4)) + 2 * noise
    u, v = CCA(4, max_iter=5000, tol=1e-12).fit_transform(a, b)
    np.testing.assert_allclose(
        lb.cca(a, b).correlations(a, b), scipy.stats.pearsonr(u, v).statistic, atol=1e-4
    )
    x, y = random.normal(size=(2, 500, 10))
    fit = lb.cca(x[:18], y[:18])
    assert (
        fit.correlations(x[:18], y[:18]).mean()
        > 0.6
        > 0.1
        > fit.correlations(x[18:], y[18:]).mean()
    )


def test_paired_tests_average_units_and_follow_holm():
    units, rising = np.arange(16) // 2, np.arange(1.0, 17)
    table = lb.paired_tests({"up": rising, "mixed": rising - 3.7, "flat": 0 * rising}, units)
    assert table.p["up"] == pytest.approx(2 / 2**8)
    assert table.p_holm.tolist() == pytest.approx([3 * table.p["up"], 2 * table.p["mixed"], 1])
    assert table["min"]["up"] == 1.5


def test_ordinary_text(lens, tmp_path):
    sampled = lb.ordinary_text(lens, 5, tokens=6)
    assert (
        sampled
        == lb.ordinary_text(lens, 5, tokens=6)
        != lb.ordinary_text(lens, 5, tokens=6, seed=1)
    )
    (tmp_path / "text").write_text("\ufeffThen Mary\r\n\r\n" + "長" * 5000, encoding="utf-8")
    own = lb.ordinary_text(lens, 5, corpus=tmp_path / "text", tokens=6)
    assert len(own) == 2 and list(lens.tokenise("Then Mary")[0].ids) in own
    with pytest.raises(lb.LensError, match="no text"):
        lb.read_corpus([" "])
