"""`auto`: a formula built from the data.

`inputs` decides how each column can enter. `search` keeps the main effects that matter and adds
interactions, on a sample of the rows; `series` chooses lags, a trend and a season. `build` fits
the formula like any other, and repeats all of that in each fold.
"""
