"""The alpha and beta of assets against the market.

The textbook's alpha is the column excess_return. The returns here are synthetic.
"""

import lsqformula as lsq

returns = lsq.datasets.load("returns")
table = returns.lsq.capm(["steady", "tracker", "volatile"], market="market", risk_free="rf")
print(table.round(3).to_string())
