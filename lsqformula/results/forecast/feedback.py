"""A model as a recursion: which of its inputs are earlier values of what it forecasts.

An iterated forecast feeds each prediction back as the next step's lag. To allow that, the design's
expressions are rewritten so that every lag of a response is read from an *input*, a made-up column
that the forecast fills. An input is a weighted sum of earlier levels (see `responses.Level`):
`lag(y, 2)` has one weight, `lag(diff(y))` two, and `moving_average(y, 7)` seven.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lsqformula.data.dtypes import Kind
from lsqformula.data.time.calendar import Calendar
from lsqformula.errors import UnavailableError
from lsqformula.formula import expression
from lsqformula.formula.coding import Piece
from lsqformula.formula.design import Design
from lsqformula.formula.expression import Call, Column, Node, column_names, with_children
from lsqformula.formula.terms.lags import in_steps
from lsqformula.linalg.arima import Process
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.forecast import responses
from lsqformula.results.forecast.responses import Level, Sum, as_sum, lags_of
from lsqformula.solving import filters
from lsqformula.solving.estimate import Estimate

Weights = dict[tuple[int, int], float]  # by the number of a response and a lag


class Feedback:
    """One or more estimates, rewritten to read their responses' past from inputs.

    Attributes
    ----------
    names, levels
        Each response as it was written, and the level that it is a difference of.
    estimates, inputs
        The rewritten estimates, and the made-up columns that they read.
    lag_pairs
        A row (response, lag) for each earlier level that is read.
    weights, earlier
        Matrices with a column for each lag pair. `weights` gives the inputs, and `earlier` what
        must be added to each response to give its level.
    depth
        How many steps up to its origin a forecast reads.
    process
        The ARIMA errors, if any. The estimates are then the regression alone.
    linear
        Whether, in any one row, a prediction is a constant plus a multiple of each input.
    time_invariant
        Whether those multiples are also the same in every row.
    """

    def __init__(self, estimates: Sequence[Estimate], calendar: Calendar) -> None:
        self.names = [estimate.design.responses[0].name for estimate in estimates]
        self.levels = [_level(estimate, calendar) for estimate in estimates]
        self.process: Process | None = estimates[0].process

        rewriter = _InputRewriter(self.names, self.levels, calendar)
        designs = [estimate.design for estimate in estimates]
        if self.process is not None:
            designs = [design.rewritten(filters.without_filters) for design in designs]
        designs = [design.rewritten(rewriter.rewrite) for design in designs]
        self.inputs: list[Node] = list(rewriter.inputs)
        self._is_input = rewriter.inputs.__contains__
        # An input is no column of the data, so nothing may look for it there.
        kinds: dict[str, Kind] = {node.name: "empty" for node in rewriter.inputs}
        self.estimates = [
            replace(estimate, design=replace(design, kinds={**kinds, **design.kinds}))
            for estimate, design in zip(estimates, designs)
        ]

        earlier = [
            {(j, lag): weight for lag, weight in level.earlier.items()}
            for j, level in enumerate(self.levels)
        ]
        rows = [*rewriter.inputs.values(), *earlier]
        pairs = sorted({pair for row in rows for pair in row})
        places = {pair: column for column, pair in enumerate(pairs)}
        matrix = np.zeros((len(rows), len(pairs)))
        for i, row in enumerate(rows):
            for pair, weight in row.items():
                matrix[i, places[pair]] = weight
        self.lag_pairs = np.array(pairs, int).reshape(-1, 2)
        self.weights = matrix[: len(self.inputs)]
        self.earlier = matrix[len(self.inputs) :]
        # The path of ARIMA errors starts at the origin's own row.
        self.depth = int(self.lag_pairs[:, 1].max(initial=self.process is not None))
        has_link = any(estimate.family for estimate in estimates)
        self.linear = all(map(self._is_linear_design, designs)) and not (has_link and self.inputs)
        self.time_invariant = self.linear and not any(map(self._has_interaction, designs))

    def check_steps(self, steps: int) -> None:
        """Refuse steps at which a prediction that is no likely value would be read as a lag.

        A quantile of each step, compounded, is far from the quantile of their outcome. So is a
        probability, put in the place of a yes or no.
        """
        shortest = int(self.lag_pairs[:, 1].min(initial=steps))
        for name, estimate in zip(self.names, self.estimates) if shortest < steps else ():
            if estimate.quantile not in (None, 0.5):
                what = f"The quantile {estimate.quantile}"
            elif estimate.family is not None and estimate.family.is_probability:
                what = f"Under {estimate.family.title}, a probability"
            else:
                continue
            raise UnavailableError(
                f"{what} cannot stand for {name} in its own lags, so this model forecasts only "
                f"{shortest} step{'s' * (shortest > 1)} ahead. For {steps} steps, fit on lags of "
                f"{steps} or more."
            )

    @cached_property
    def other_inputs(self) -> list[Node]:
        """What a row must hold for a prediction, besides the `inputs` that a forecast fills."""
        needed = (node for estimate in self.estimates for node in estimate.design.predictor_inputs)
        return [node for node in dict.fromkeys(needed) if not self._is_input(node)]

    @cached_property
    def slopes(self) -> Array:
        """A time-invariant model's multiple of each input, with the axes (response, input)."""
        places = {node: i for i, node in enumerate(self.inputs)}
        slopes = np.zeros((len(self.estimates), len(places)))
        for j, estimate in enumerate(self.estimates if places else ()):
            for node, coefficient in self._columns_with_inputs(estimate):
                for part, multiple in as_sum(node).items():
                    if part in places:
                        slopes[j, places[part]] += coefficient * multiple
        return slopes

    def _columns_with_inputs(self, estimate: Estimate) -> list[tuple[Node, float]]:
        """Return the offset and the columns that read inputs, each with its coefficient.

        An aliased coefficient counts as zero.
        """
        design = estimate.design
        theta = np.zeros(design.layout.size)
        theta[design.positions] = np.nan_to_num(estimate.theta.listed)
        parts = [] if design.offset is None else [(design.offset, 1.0)]
        for piece, start, _ in design.layout.placed:
            node = piece.codings[0].node
            if self.reads_inputs(node):
                picked = piece.codings[0].picked if expression.is_stacked(node) else ()
                side_by_side = expression.children(node)
                columns = [side_by_side[k] for k in picked] or [node]
                parts += zip(columns, piece.scale * theta[start:])
        return parts

    def lag_coefficients(self, jacobians: Array) -> Array:
        """Turn derivatives of predictions by inputs into those of levels by earlier levels."""
        return jacobians @ self.weights + self.earlier

    def reads_inputs(self, node: Node) -> bool:
        """Return whether an expression depends on an earlier level of a response."""
        return any(map(self._is_input, expression.walk(node)))

    def _factors_with_inputs(self, piece: Piece) -> int:
        return sum(self.reads_inputs(coding.node) for coding in piece.codings)

    def _has_interaction(self, design: Design) -> bool:
        """Return whether an input is multiplied by another factor, as in `lag(y):x`."""
        return any(len(p.codings) > 1 and self._factors_with_inputs(p) for p in design.pieces)

    def _is_linear_design(self, design: Design) -> bool:
        """Return whether no input is transformed, multiplied by an input, or made a category."""
        return (
            all(map(self._is_linear, design.predictors))
            and all(self._factors_with_inputs(piece) <= 1 for piece in design.pieces)
            and not any(self.reads_inputs(coding.node) for coding in design.categories)
        )

    def _is_linear(self, node: Node) -> bool:
        """Return whether an expression sums multiples of inputs, and parts that read none."""
        if expression.is_stacked(node):
            return all(map(self._is_linear, node.args))
        if self._is_input(node) or not self.reads_inputs(node):
            return True
        return all(self._is_input(part) or not self.reads_inputs(part) for part in as_sum(node))

    def unlagged_columns(self, nodes: Sequence[Node]) -> list[str]:
        """Return the columns of data that are read at a row's own step, or at a later one."""
        # A made-up column has a tag, which sets it apart from the data's column of that name.
        names = [n.name for n in nodes if isinstance(n, Column) and n == Column(n.name)]
        for node in nodes:
            if isinstance(node, Call) and not expression.looks_back(node):
                names += self.unlagged_columns(expression.children(node))
        return list(dict.fromkeys(names))


def _level(estimate: Estimate, calendar: Calendar) -> Level:
    """Return the level of an estimate's response, which must belong to its own row's step."""
    name, response = estimate.design.responses[0]
    level = responses.level_of(in_steps(response, calendar))
    if min(lags_of(level.node, level.column), default=0):
        raise UnavailableError(
            f"The response {name} belongs to another step than its row, so it cannot be "
            "forecast step by step. Use predict on the latest rows."
        )
    return level


class _InputRewriter:
    """Replaces the lags of responses in expressions by inputs, and collects those `inputs`."""

    def __init__(self, names: list[str], levels: list[Level], calendar: Calendar) -> None:
        self.inputs: dict[Column, Weights] = {}
        self._by_weights: dict[frozenset[tuple[tuple[int, int], float]], Node] = {}
        self._names = names
        self._levels = levels
        self._level_nodes = [level.node for level in levels]
        self._level_texts = [expression.describe(level.node) for level in levels]
        self._level_sums = [as_sum(level.node) for level in levels]
        self._calendar = calendar

    def rewrite(self, node: Node) -> Node:
        """Return an expression of the design with inputs in place of the responses' lags."""
        if not any(level.column in column_names(node) for level in self._levels):
            return node
        return self._rewrite_sum(in_steps(node, self._calendar))

    def _rewrite_sum(self, node: Node) -> Node:
        """Write an expression as a sum, and gather its lags of levels into a single input."""
        if expression.is_stacked(node):  # columns side by side, not a sum
            return with_children(node, self._rewrite_sum)
        if isinstance(node, Call) and node.function == "lag" and node.args[0] in self._level_nodes:
            j = self._level_nodes.index(node.args[0])  # a lag of a level is an input as it stands
            return self._input({(j, expression.constant_value(node.args[1])): 1.0})
        lags = [lags_of(node, level.column) for level in self._levels]
        if not any(lag > 0 for of_level in lags for lag in of_level):
            return node
        parts = as_sum(node)
        weights: Weights = {}
        for j, level in enumerate(self._levels):
            deepest = expression.reach(node) - expression.reach(level.node)
            candidates = sorted(lag for lag in lags[j] if 0 < lag <= deepest)
            parts, of_response = self._split_off_lags(parts, j, candidates)
            weights |= of_response
        rest = responses.combined(*(({self._rewrite_part(p): 1.0}, m) for p, m in parts.items()))
        return responses.as_node({self._input(weights): 1.0, **rest} if weights else rest)

    def _split_off_lags(self, parts: Sum, j: int, lags: list[int]) -> tuple[Sum, Weights]:
        """Write a sum as rest + Σ wₖ·lag(level j, k), and return the rest and the weights.

        As in Gaussian elimination, one part of the level is the pivot whose multiple gives wₖ.
        """
        level = self._levels[j]
        level_sum = self._level_sums[j]
        pivot = next((part for part in level_sum if 0 in lags_of(part, level.column)), None)
        weights: Weights = {}
        if pivot is None:
            return parts, weights
        for lag in lags:
            if multiple := parts.get(responses.shifted(pivot, lag)):
                weights[j, lag] = multiple / level_sum[pivot]
                parts = responses.combined((parts, 1), (as_sum(level.node, lag), -weights[j, lag]))
        return parts, weights

    def _rewrite_part(self, part: Node) -> Node:
        """Rewrite a part of a sum that is no lag of a level, but may hold lags of its column.

        Such a lag is expressed by that of the level: under log(y), lag(y) is exp(input).
        """
        if not (isinstance(part, Call) and part.function == "lag"):
            return with_children(part, self._rewrite_sum)
        columns = [Column(level.column) for level in self._levels]
        if part.args[0] not in columns:
            return part
        j = columns.index(part.args[0])
        level = self._levels[j]
        (lag,) = lags_of(part, level.column)
        lagged_level = responses.shifted(level.node, lag)
        inverse = responses.solve_for(lagged_level, part, self._input({(j, lag): 1.0}))
        if inverse is None or lags_of(inverse, level.column):
            raise UnavailableError(
                f"A forecast cannot recover the lagged column from the response {self._names[j]}. "
                "Lag the whole response, or compute it as a column first."
            )
        return with_children(inverse, self._rewrite_sum)

    def _input(self, weights: Weights) -> Node:
        """Return the input with these weights. A new one is named, for messages, by its lag."""
        key = frozenset(weights.items())
        if key not in self._by_weights:
            j, lag = max(weights)
            node = Column(f"lag({self._level_texts[j]}, {lag})", f"input {len(self.inputs)}")
            self.inputs[node] = weights
            self._by_weights[key] = node
        return self._by_weights[key]
