"""A polynomial's degree, chosen by the error on a test set.

As in the textbook the data is synthetic, but from another function, so the best degree differs.
"""

import lsqformula as lsq

points = lsq.datasets.load("polynomial")
degrees = points.lsq.tune("y ~ poly(x, d)", {"d": range(1, 21)}, cv=lsq.holdout("test"))
print(degrees.summary())
