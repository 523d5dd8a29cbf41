"""Fitting, validation and inference, as frozen records with no presentation.

Each folder builds on those before it:

- `rows` says which rows are used, and numbers them by fold or group.
- `solving` joins a `Design` to a `Sample` of rows as a `Problem`, which is the solver's matrix,
  and reads the solution back as an `Estimate`.
- `fitted` adds covariance and validation to make a `Model`, and computes what follows from one.
- `choice`, `many` and `series` compare models, fit many at once, and forecast.
"""
