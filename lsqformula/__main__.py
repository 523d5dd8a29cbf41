"""`python -m lsqformula` fits and validates the house-price model."""

import lsqformula as lsq

if __name__ == "__main__":
    houses = lsq.datasets.load("house_sales")
    fit = houses.lsq.fit("price ~ area + hinge(area,1.5) + beds + condo + C(zipgroup)", cv=5)
    print(fit.summary())
