"""Paired comparisons, unit by unit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from lens_binding.evidence.splits import unit_indices


def paired_tests(differences: Mapping[str, Any], units: Any) -> pd.DataFrame:
    """For each named difference: its spread over the units' means, and Wilcoxon's two-sided p.

    `p_holm` is corrected across them all.
    """
    table = pd.DataFrame({name: np.asarray(values, float) for name, values in differences.items()})
    means = table.groupby(unit_indices(units)).mean()
    p = means.apply(lambda d: scipy.stats.wilcoxon(d).pvalue if d.any() else 1.0).sort_values()
    holm = (p * np.arange(len(p), 0, -1)).cummax().clip(upper=1)
    return means.agg(["mean", "std", "min", "max"]).T.assign(p=p, p_holm=holm)
