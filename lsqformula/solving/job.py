"""A call's arguments, resolved: the formula bound, the options checked, the rows chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lsqformula.data.sources import Source, open_source
from lsqformula.data.sources.frames import Frame
from lsqformula.data.time.order import Timing
from lsqformula.errors import OptionError
from lsqformula.formula import learn as learning
from lsqformula.formula.expression import Column, calls
from lsqformula.formula.formula import Formula, reach
from lsqformula.formula.functions import LOOKBACK
from lsqformula.formula.plans import plan
from lsqformula.rows.data import Data, attach, schema_of
from lsqformula.rows.sample import Criteria, Sample, missing_refused
from lsqformula.rows.schemes import Forward, Scheme, scheme_of
from lsqformula.solving.options import Options

_COUNTING = LOOKBACK | {"trend", "phase"}


@dataclass(frozen=True, eq=False)
class Job:
    spec: Formula
    options: Options
    sample: Sample
    scheme: Scheme | None = None


class Request(NamedTuple):
    """The data and options, before any formula."""

    source: Source
    options: Options
    cv: Any
    keys: tuple[str, ...]  # of groups
    extra: tuple[str, ...]  # those, and the columns that folds need
    vetted: bool = False  # whether this is one group of data that passed the checks

    @classmethod
    def of(
        cls,
        data: Any,
        *,
        cv: Any = None,
        cluster: Any = None,
        keys: Sequence[Any] = (),
        **given: Any,
    ) -> "Request":
        source = data if isinstance(data, Source) else open_source(data)
        for role in ("weights", "time", "panel"):
            if given.get(role) is not None:
                if role != "weights":
                    _require_memory(source, "time= and panel=")
                source, given[role] = attach(source, given[role], role)
        source, clusters = _attach_all(source, as_list(cluster), "cluster")
        source, groups = _attach_all(source, keys, "key")
        extra = groups
        if (scheme := scheme_of(cv, temporal=False)) is not None:
            source, scheme, columns = scheme.bound(source)
            extra += tuple(columns)
            cv = cv if isinstance(cv, int | float) or getattr(cv, "ndim", 1) == 0 else scheme
        return cls(source, Options.checked(cluster=clusters, **given), cv, groups, extra)

    def spec(self, formula: str, scope: Mapping[str, Any]) -> Formula:
        return plan(formula, schema_of(self.source), scope, {*self.options.columns, *self.extra})

    def columns(self, specs: Sequence[Formula]) -> list[str]:
        used = (name for spec in specs for name in spec.columns)
        return list(dict.fromkeys((*used, *self.options.columns, *self.extra)))

    def job(self, *specs: Formula, windows: bool = False) -> Job:
        """The job for the first formula, on the rows that all of them can use."""
        options = self.options
        scheme = scheme_of(self.cv, temporal=any(spec.temporal for spec in specs))
        timing = self._timing(specs, scheme, windows)
        data = Data.open(self.source, self.columns(specs), timing)
        named = [n for n in (options.weights, *options.cluster, *self.extra) if n is not None]
        inputs = tuple(dict.fromkeys((*learning.known_inputs(specs), *map(Column, named))))
        weights = None if options.weights is None else Column(options.weights)
        refuse = options.missing == "raise"
        if refuse and data.untimed:
            raise missing_refused(max(data.untimed, key=data.untimed.__getitem__))
        code = learning.known_code(specs) if data.lazy else ()
        criteria = Criteria(inputs, weights, refuse, vetted=self.vetted, code=code)
        return Job(specs[0], options, Sample(data, criteria), scheme)

    def _timing(
        self, specs: Sequence[Formula], scheme: Scheme | None, windows: bool
    ) -> Timing | None:
        """How to put the rows in time order, if anything depends on that."""
        options = self.options
        nodes = [node for spec in specs if spec.temporal for node in spec.nodes]
        if nodes or windows:
            who = "Windows" if windows else "Terms such as lag() and trend()"
            _require_memory(self.source, who)
        asked = options.time or options.panel or options.cov_type == "HAC"
        if not (nodes or windows or asked or isinstance(scheme, Forward)):
            return None
        distinct = windows or any(calls(node, _COUNTING) for node in nodes)
        return Timing(options.time, options.panel, max(map(reach, nodes), default=0), distinct)


def _require_memory(source: Source, who: str) -> None:
    if not isinstance(source, Frame):
        raise OptionError(
            f"{who} need the rows in memory, to put them in order. Load the columns, or compute "
            "the lags first."
        )


def as_list(value: Any) -> list[Any]:
    """One or a few columns, each a name or values for every row."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) and len(value) <= 8 else [value]


def _attach_all(source: Source, values: Sequence[Any], role: str) -> tuple[Source, tuple[str, ...]]:
    names = []
    for i, value in enumerate(values):
        source, name = attach(source, value, role if i == 0 else f"{role} {i + 1}")
        names.append(name)
    return source, tuple(dict.fromkeys(names))
