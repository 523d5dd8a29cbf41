"""A formula to columns of numbers. This is the only folder that calls formulaic.

`parser` expands the formula into terms, and `binding` turns each factor into a tree of `nodes`.
`learning` replaces whatever depends on the data (means, knots, levels) with constants, `coding`
lays terms out as columns, and the resulting `Design` fills blocks from a `Table`.
"""
