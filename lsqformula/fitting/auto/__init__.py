"""`auto`: a formula built from the data.

`task` reads what was asked, and `inputs` decides how each column can enter. On a sample of the
rows, `main_effects` fits those together, `search` keeps the ones that matter, `interactions` adds
to them, and `series` chooses lags, a trend and a season. `choose` runs those steps to write the
formula. `build` fits it like any other, and repeats all of that in each fold.
"""
