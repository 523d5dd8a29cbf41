"""Iterated forecasts, from many origins at once: each prediction is the next step's lag.

If the model is linear in its lags, the levels obey the recursion yₕ = cₕ + Σₖ aₕₖ·yₕ₋ₖ. The
constants c and the coefficients a are then read off the fitted model once, and the recursion runs
on arrays. Any other model is evaluated afresh at each step.

An *origin* is the last step that a forecast may read. A *level* is the response with any
differences summed: log(y), for the response diff(log(y)). An *input* is a made-up column that holds
a weighted sum of earlier levels, such as a lag; `Feedback` is the model rewritten to read those.
"""

from dataclasses import replace

import numpy as np

from lsqformula import parallel
from lsqformula.formula.evaluate import Table
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.forecast.feedback import Feedback
from lsqformula.results.forecast.tables import TableView, known_values
from lsqformula.solving import rowwise

CELLS = 4_000_000  # the most numbers to hold in one working array


class Paths:
    """The forecasts from some origins, and their derivatives by the feedback's inputs.

    `window` has a row for each origin: the table's rows at the `feedback.depth` steps up to it and
    at the steps to forecast, with -1 where there is none. The first `lead_in` of those steps are in
    the past. There a level that is `observed` stays, and only the holes are predicted.
    """

    def __init__(self, feedback: Feedback, table: Table, window: Array, lead_in: int = 0) -> None:
        self.feedback = feedback
        self.table = table
        self.lead_in = lead_in
        self.rows = np.ascontiguousarray(window.T[feedback.depth :])  # (step, origin)
        # The known levels up to each origin, then the forecast ones: (step, response, origin).
        self._state = np.full((window.shape[1], len(feedback.levels), len(window)), np.nan)
        past = feedback.depth + lead_in
        for j in np.unique(feedback.lag_pairs[:, 0]):
            self._state[:past, j] = known_values(table, feedback.levels[j].node)[window.T[:past]]
        self.observed = ~np.isnan(self._state[feedback.depth :])
        # Derivatives are finite differences. A linear model loses least to rounding over a long
        # increment, and any other needs one that is short beside its errors.
        sums = feedback.estimates[0].sums
        size = np.abs(self._state[np.isfinite(self._state)]).max(initial=0.0)
        short = 0.1 * np.sqrt(sums.ssr / sums.weight) + 1e-7 * size
        self.increment = (size if feedback.linear else short) or 1.0

    @cached_property
    @np.errstate(all="ignore")
    def levels(self) -> Array:
        """The forecast levels, with the axes (step, response, origin)."""
        feedback = self.feedback
        state = self._state
        responses, lags = feedback.lag_pairs.T
        stepwise = self.lead_in if feedback.linear else len(self.rows)
        for step in np.flatnonzero(~self.observed[:stepwise].all(axis=(1, 2))):
            now = feedback.depth + step
            past = state[now - lags, responses]
            predicted = self._predict(self.rows[step], _weighted_sums(feedback.weights, past))
            predicted += _weighted_sums(feedback.earlier, past)
            np.copyto(state[now], predicted, where=~self.observed[step])
        if feedback.linear:
            constants, jacobians = self._linear_form
            state[feedback.depth + stepwise :] = constants[stepwise:]
            later = jacobians if feedback.time_invariant else jacobians[stepwise:]
            run_recursion(
                feedback.lag_coefficients(later), feedback.lag_pairs, state[stepwise:, :, None]
            )
        return state[feedback.depth :]

    @cached_property
    @np.errstate(all="ignore")
    def inputs(self) -> Array:
        """The feedback's inputs along the paths, with the axes (input, step × origin)."""
        _ = self.levels  # which completes the state
        feedback = self.feedback
        steps = len(self.rows)
        # An input is a sum of a few shifted copies of the state, so only those are read.
        inputs = np.zeros((len(feedback.inputs), *self.rows.shape))
        responses, lags = feedback.lag_pairs.T.tolist()
        for i, pair in np.argwhere(feedback.weights).tolist():
            start = feedback.depth - lags[pair]
            past = self._state[start : start + steps, responses[pair]]
            inputs[i] += feedback.weights[i, pair] * past
        return inputs.reshape(len(inputs), self.rows.size)

    @cached_property
    def jacobians(self) -> Array:
        """The derivatives of the predictions by the inputs: (step, origin, response, input).

        The first two axes have length one if the model is time-invariant.
        """
        if self.feedback.linear:
            return self._linear_form[1]
        derivatives = self._finite_differences(self.rows.ravel(), self.inputs)
        return derivatives.reshape(*self.rows.shape, *derivatives.shape[1:])

    def table_at(self, rows: Array, inputs: Array) -> tuple[Table, Array]:
        """Return a table of some rows with these inputs, and a mask of its complete rows."""
        table = TableView(self.table, rows, dict(zip(self.feedback.inputs, inputs)))
        absent = table.missing(*self.feedback.other_inputs)
        complete = (rows >= 0) & np.isfinite(inputs).all(axis=0)
        return table, complete if absent is None else complete & ~absent

    def _predict(self, rows: Array, inputs: Array) -> Array:
        """Return each response's prediction for some rows with these inputs.

        Aliased coefficients count as zero, since a trial input may break the relation among the
        columns that made them so.
        """
        table, complete = self.table_at(rows, inputs)
        predictions = []
        for estimate in self.feedback.estimates:
            free = replace(estimate, regression=estimate.regression.unrestricted())
            output = rowwise.means(free)
            predictions.append(rowwise.on_table(free, output, table, keep=complete))
        return np.vstack(predictions)

    def _finite_differences(self, rows: Array, inputs: Array) -> Array:
        """Return the derivative of each prediction by each input: (row, response, input)."""
        count = len(inputs)
        if not count:
            return np.zeros((len(rows), len(self.feedback.levels), 0))
        # Each row is predicted as it is, and then once more with each input moved.
        increments = self.increment * np.eye(count, count + 1, 1)
        by_chunk = []
        for chunk in parallel.slices(len(rows), CELLS // count**2 + 1):
            moved = (inputs[:, chunk, None] + increments[:, None]).reshape(count, -1)
            predicted = self._predict(rows[chunk].repeat(count + 1), moved)
            predicted = predicted.reshape(len(predicted), -1, count + 1).transpose(1, 0, 2)
            by_chunk.append((predicted[..., 1:] - predicted[..., :1]) / self.increment)
        return np.concatenate(by_chunk)

    @cached_property
    def _linear_form(self) -> tuple[Array, Array]:
        """A linear model's predictions from inputs of zero, and its `jacobians`."""
        rows, places = np.unique(self.rows, return_inverse=True)  # the origins share many rows
        places = places.reshape(self.rows.shape)
        zeros = np.zeros((len(self.feedback.inputs), len(rows)))
        constants = self._predict(rows, zeros)
        if self.feedback.time_invariant:
            jacobians = self.feedback.slopes[None, None]
        else:
            jacobians = self._finite_differences(rows, zeros)[places]
        return constants[:, places].transpose(1, 0, 2), jacobians


def _weighted_sums(weights: Array, values: Array) -> Array:
    """Return `weights @ values`, where a missing value spoils only the sums that weight it."""
    finite = np.isfinite(values)
    if finite.all():
        return weights @ values
    missing = ~finite
    return np.where(np.abs(weights) @ missing > 0, np.nan, weights @ np.where(missing, 0, values))


def run_recursion(coefficients: Array, lag_pairs: Array, state: Array) -> Array:
    """Run yₕ += Σₖ aₕₖ·yₕ₋ₖ forward in place, and return the steps that were updated.

    `state` has the axes (step, response, column, origin), and begins with as many given steps as
    the longest lag in `lag_pairs`. The coefficients a have the axes (step, origin, response, lag
    pair), of which the first two have length one if a never changes.
    """
    responses, lags = lag_pairs.T
    depth = int(lags.max(initial=0))
    if not depth:
        return state
    count = state.shape[1]
    flat = state.reshape(len(state) * count, -1)  # a row for each step and response
    # Each step reads a window of the rows before it. If it reads them all, they need no copy.
    places = (depth - lags) * count + responses
    order = places.argsort()
    places = places[order]
    coefficients = coefficients.take(order, axis=3)
    reads_all = len(places) == depth * count
    windows = (flat[start : start + depth * count] for start in range(0, len(flat), count))
    pasts = windows if reads_all else (window.take(places, 0) for window in windows)
    ahead = flat.reshape(len(state), count, -1)[depth:]
    if coefficients.shape[:2] == (1, 1):
        constant = coefficients[0, 0]
        for now, past in zip(ahead, pasts):
            now += constant.dot(past)
    else:
        for now, past, current in zip(ahead, pasts, coefficients):
            by_origin = past.reshape(len(lag_pairs), *state.shape[2:])
            now += np.einsum("ojp,pco->jco", current, by_origin).reshape(count, -1)
    return state[depth:]
