"""Mixed models beside lme4. Each job returns σ, so that both are seen to reach the same optimum."""

import subprocess
from io import StringIO

import numpy as np
import pandas as pd
from harness import job, reported
from in_r import in_r


def growth(people, visits=10, seed=8):
    """People aged 60 to 69, half of them treated. One visit in five is missed."""
    random = np.random.default_rng(seed)
    person, visit = np.indices((people, visits)).reshape(2, -1)
    start, slope = random.multivariate_normal([0, 0], [[4, 0.5], [0.5, 0.25]], people)[person].T
    y = start + (1 + slope) * visit + random.normal(size=len(person))
    data = pd.DataFrame({"id": person, "age": 60 + visit, "treated": person % 2, "y": y})
    return data[random.random(len(data)) < 0.8].reset_index(drop=True)


def beside_lme4(formula, data):
    def ours():
        fit = data.lsq.fit(formula)
        reported(fit, "Intercept")
        return fit.sigma

    names = ", ".join(f'"{name}"' for name in data)
    call = f"sigma(suppressWarnings(lmer({formula}, setNames(frame, c({names})))))"
    return {"ours": ours} | in_r("lme4", "lme4", call, data)


@job("mixed", 100_000)
def random_slopes(people):
    """Age is centred, since on raw ages lme4 stops at a worse, singular fit."""
    data = growth(people).eval("age = age - 64.5")
    return beside_lme4("y ~ age * treated + (age | id)", data)


@job("mixed", 73_421)
def three_crossed_intercepts(rows):
    """lme4's InstEval, which R must supply: ratings by 2,972 students of 1,128 lecturers."""
    script = 'write.csv(lme4::InstEval[c("s", "d", "dept", "service", "y")], row.names = FALSE)'
    try:
        text = subprocess.run(["Rscript", "-e", script], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return {"ours": lambda: None}
    data = pd.read_csv(StringIO(text.decode()))[:rows]
    return beside_lme4("y ~ service + (1 | s) + (1 | d) + (1 | dept)", data)
