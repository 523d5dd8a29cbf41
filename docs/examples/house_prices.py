"""House prices: do engineered features predict better on sales that were held out?

The textbook uses 774 of these 932 sales and other groups of ZIP codes, so its numbers differ.
"""

import lsqformula as lsq

houses = lsq.datasets.load("house_sales")
simple = houses.lsq.fit("price ~ area + beds", cv=5)
full = houses.lsq.fit("price ~ area + hinge(area,1.5) + beds + condo + C(zipgroup)", cv=5)
print(lsq.side_by_side({"simple": simple, "full": full}), end="\n\n")
print(full.cv.summary())
