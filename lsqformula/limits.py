"""The sizes past which a job is refused. docs/how-it-works.md lists them for users."""

from lsqformula.errors import LimitError

FORMULA_CHARACTERS = 1_000_000
TERMS = 10_000
NESTING = 100
INTERACTION_CATEGORIES = 8
DEGREE = 100
BASIS_COLUMNS = 2_000
COLUMNS = 10_000
GRAM_CELLS = 400_000_000
MATRIX_CELLS = 1_000_000_000
LINEAR_PROGRAM_CELLS = 10_000_000
HUBER_CELLS = 200_000_000
SVR_ROWS = 20_000
REFIT_FOLDS = 5_000
CANDIDATES = 10_000
STREAMED_DISTINCT = 20_000_000
LOOKBACK = 1_000_000
RANGE = 1_000_000
FORECAST_STEPS = 100_000
FILE_BYTES = 2_000_000_000


def check(size: float, limit: int, what: str, remedy: str) -> None:
    """Refuse a size past its limit. `what` holds `{}` where the size goes."""
    if size > limit:
        shown = f"{int(size):,}" if size < 1e18 else "over 1e18"
        head, _, tail = what.rpartition("{}")
        raise LimitError(f"{head}{shown}{tail}; the limit is {limit:,}. {remedy}")
