"""What the caller's own function costs a small fit."""

from harness import HOUSE, bend, houses, job, reported


@job("formulas", 774)
def own_function(rows):
    data, own = houses(rows), HOUSE.replace("hinge", "bend")
    return {
        "ours": lambda: reported(data.lsq.fit(own, context={"bend": bend}), "area"),
        "the built-in hinge": lambda: reported(data.lsq.fit(HOUSE), "area"),
    }
