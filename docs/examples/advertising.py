"""Spending on three channels to reach a target in each audience, with one factorisation.

The textbook has ten audiences with its own rates. These twelve are synthetic.
"""

import lsqformula as lsq

ads = lsq.datasets.load("advertising").set_index("group")
factor = lsq.factor(ads[["search", "social", "video"]])

favoured = ads["target"].where(ads.index > 4, 1500)
for name, target in {"even": ads["target"], "first four favoured": favoured}.items():
    solution = factor.solve(target)
    print(f"{name}: spend {solution.x.round(1).to_dict()}, RMS {solution.rms:.1f}")
