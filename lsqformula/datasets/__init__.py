"""Small data sets for the examples. README.md, beside them, gives their origin and licence."""

from pathlib import Path

import pandas as pd

from lsqformula.errors import OptionError, nearest

NAMES = ("advertising", "co2", "house_sales", "polynomial", "returns", "temperature")
_DATES = {"returns": ["month"], "temperature": ["time"]}


def load(name: str) -> pd.DataFrame:
    """Read a shipped data set into a new frame.

    Parameters
    ----------
    name : str
        "house_sales", "temperature" and "co2" are real; "advertising", "polynomial" and
        "returns" are synthetic.

    Examples
    --------
    >>> list(lsq.datasets.load("house_sales"))
    ['price', 'area', 'beds', 'baths', 'condo', 'zip', 'zipgroup']
    """
    if name not in NAMES:
        raise OptionError(f"No data set {name!r}. {nearest(str(name), NAMES)}")
    return pd.read_csv(Path(__file__).with_name(f"{name}.csv"), parse_dates=_DATES.get(name))
