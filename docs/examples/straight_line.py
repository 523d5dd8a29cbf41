"""A straight line, by the fit and by the textbook's formula from the correlation.

The textbook draws random points. These are the shipped house sales.
"""

import lsqformula as lsq

houses = lsq.datasets.load("house_sales")
print(houses.lsq.fit("price ~ area").summary())

price, area = houses["price"], houses["area"]
slope = price.corr(area) * price.std() / area.std()
print(f"\nBy hand: intercept {price.mean() - slope * area.mean():.6g}, slope {slope:.6g}")
