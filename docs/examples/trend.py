"""A trend, the de-trended series and a forecast.

The textbook uses world petroleum consumption. This is yearly CO2 at Mauna Loa, which lacks a year.
"""

import lsqformula as lsq

co2 = lsq.datasets.load("co2")
line, curve = (co2.lsq.trend("co2", degree, time="year", cv=4) for degree in (1, 2))
print(lsq.side_by_side({"line": line, "curve": curve}))
print(co2.assign(detrended=curve.resid).tail())
print(curve.forecast(5))
