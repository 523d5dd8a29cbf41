"""Fitting, validation and inference, as frozen records with no presentation.

`fitting` is the path from a formula to a `Model`. It joins a `Design` to a `Sample` of rows as a
`Problem`, which is the solver's matrix, and reads the solution back as an `Estimate`.
"""
