"""How often 5% tests of smooths reject a true hypothesis. An argument sets the number of draws."""

import sys

import numpy as np
import pandas as pd

import lsqformula as lsq

ROWS, GROUPS = 300, 20
# Each case has a formula, the term whose effect is zero, and options.
CASES = {
    "A smooth": ("y ~ s(x) + s(z)", "s(x)", {}),
    "A treatment beside a smooth of its confounder": ("y ~ d + s(z)", "d", {}),
    "A difference between curves": ("y ~ g + s(z) + s(z, by=g, k=5)", "s(z, by=g, k=5)", {}),
    "Beside random intercepts": ("shared ~ s(v) + shrink(group)", "s(v)", {}),
    "On 20 clusters": ("shared ~ s(v)", "s(v)", {"cluster": "group"}),
    "Logistic": ("yes ~ s(x)", "s(x)", {"family": "binomial"}),
    "Overdispersed counts, as Poisson": ("count ~ s(x)", "s(x)", {"family": "poisson"}),
    "A cycle in such counts": ("count ~ s(x, period=1)", "s(x, period=1)", {"family": "poisson"}),
}


def draw(seed):
    random = np.random.default_rng(seed)
    x, z, u, noise = random.normal(size=(4, ROWS))
    group = np.arange(ROWS) % GROUPS
    level, effect = random.normal(size=(2, GROUPS))[:, group]
    columns = {"x": x, "z": z, "d": 0.9 * z + 0.436 * u, "v": level + x / 2, "group": group}
    columns["g"] = random.choice(list("abc"), ROWS)
    columns["y"] = np.sin(z) + noise
    columns["shared"] = effect + noise
    columns["yes"] = random.binomial(1, 0.3, ROWS)
    columns["count"] = random.poisson(random.gamma(2, 1.5, ROWS))
    return pd.DataFrame(columns)


if __name__ == "__main__":
    draws = int(sys.argv[1]) if len(sys.argv) > 1 else 400
    for name, (formula, term, options) in CASES.items():
        fits = (lsq.fit(formula, draw(seed), **options) for seed in range(draws))
        size = np.mean([fit.test(term).pvalue < 0.05 for fit in fits])
        print(f"| {name} | {size:.1%} |", flush=True)
