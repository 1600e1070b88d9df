import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import lens_binding as lb


def evidence(values, units=None, **changes):
    fields = {
        "statement": "It matters.",
        "rung": "causal",
        "measure": "effect",
        "values": values,
        "controls": {"nothing": np.zeros(len(values))},
        "units": range(len(values)) if units is None else units,
        "min_margin": 0.5,
    }
    return lb.Evidence(**fields | changes)


def noise(size, seed=0):
    values = np.random.default_rng(seed).normal(size=size)
    return (values - values.mean()) / values.std()


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        (1 + noise(40), "supported"),
        (noise(400), "not supported"),
        (0.3 + noise(12), "underpowered"),
        (100 + noise(9), "underpowered"),
    ],
    ids=["clear", "null", "wide", "few units"],
)
def test_the_rule(values, verdict):
    assert lb.judge([evidence(values)])[0].verdict == verdict


def test_a_sure_but_tiny_margin_is_called_slight():
    tiny, large = lb.judge([evidence((1 + noise(40)) / 100), evidence(1 + noise(40))])
    assert str(tiny).startswith("[supported, but slight]")
    assert str(large).startswith("[supported]")


def test_the_interval_agrees_with_students():
    values = 1 + noise(30)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert lb.judge([evidence(values)])[0].interval == pytest.approx(expected, abs=0.02)


def test_copies_within_a_unit_add_no_certainty():
    values = 0.3 + noise(12)
    [once], [copied] = (
        lb.judge([evidence(values.repeat(n), np.arange(12).repeat(n))]) for n in (1, 50)
    )
    assert copied.margin_interval == pytest.approx(once.margin_interval)
    assert (copied.n, copied.n_units) == (600, 12)


def test_the_strongest_control_sets_the_margin():
    controls = {"weak": np.zeros(40), "strong": 1 + noise(40, 1) / 10}
    [claim] = lb.judge([evidence(1 + noise(40) / 10, controls=controls)])
    assert claim.margin == pytest.approx(0)
    assert claim.verdict == "not supported"


def test_more_claims_need_more_evidence():
    borderline = evidence(0.36 + noise(40))
    assert lb.judge([borderline])[0].verdict == "supported"
    assert lb.judge([borderline] * 8)[0].verdict == "underpowered"


def test_noise_is_rarely_supported():
    draws = np.random.default_rng(0).normal(size=(150, 12))
    verdicts = [lb.judge([evidence(values)])[0].verdict for values in draws]
    assert verdicts.count("supported") <= 8  # 3.75 are expected


def test_a_ratio_of_sums():
    [claim] = lb.judge([evidence(np.arange(12.0), denominator=np.arange(12.0) + 1)])
    assert claim.value == pytest.approx(66 / 78)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"controls": {}}, "no control"), ({"controls": {"c": [1, np.nan]}}, "2 finite numbers")],
)
def test_bad_evidence(changes, message):
    with pytest.raises(lb.LensError, match=message):
        lb.judge([evidence([1.0, 2.0], **changes)])


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.integers(0, 9)).filter(lambda units: len(set(units)) > 2), st.integers(0, 99))
def test_a_split_parts_the_examples_and_no_unit(units, seed):
    parts = lb.split(units, [3, 1, 1], seed)
    assert sorted(np.concatenate(parts)) == list(range(len(units)))
    held = [{units[i] for i in part} for part in parts]
    assert all(held)
    assert sum(map(len, held)) == len(set(units))
