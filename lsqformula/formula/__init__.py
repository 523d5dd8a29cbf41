"""A formula to columns of numbers. This is the only folder that calls formulaic.

`parse` expands the text into products of factors, and `bind` turns each factor into an
`expression` tree over the functions in `terms`, which gives a `Formula`. `learn` replaces whatever
depends on the rows (means, knots, levels) with constants, which gives a `Design`. `fill` writes
its columns for a block of rows, with values from `evaluate`.
"""

import importlib
import pkgutil

from lsqformula.formula import terms

# Each file in terms/ registers its functions when it is imported.
for _module in pkgutil.iter_modules(terms.__path__):
    importlib.import_module(f"{terms.__name__}.{_module.name}")
