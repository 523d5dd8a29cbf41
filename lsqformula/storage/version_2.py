"""Format version 2, which release 0.2.0 wrote, rewritten as version 3.

Version 2 kept what an estimator found in a dictionary of `details`, and told plain least squares
only by the lack of a title. Version 3 has a typed field for each.
"""

from typing import Any

from lsqformula.storage.records import Saved


def migrate(saved: Any) -> Any:
    """Return some version 2 content as version 3 would hold it. Records are changed in place."""
    if isinstance(saved, list):
        # A list of a million numbers or labels has no record in it.
        if {dict, list} & set(map(type, saved)):
            for item in saved:
                migrate(item)
    elif isinstance(saved, dict) and "expression" not in saved and "values" not in saved:
        for part in saved.values():
            migrate(part)
        if saved.get("record") == "Model":
            saved["ordinary"] = saved["method"] is None
        elif saved.get("record") == "Estimate":
            _estimate(saved)
    return saved


def _estimate(saved: Saved) -> None:
    """Turn version 2's dictionary of details into the estimate's typed fields, in place."""
    details = dict(pair["tuple"] for pair in saved.pop("details", {"dict": []})["dict"])
    renamed = {
        "parameters": "effective_parameters",
        "restricted": "constrained",
        "linearised": "linearised",
        "instruments": "instrument_tests",
        "process": "process",
        "typical": "typical_response",
        "aliased by rounding": "aliasing_cause",
    }
    saved |= {new: details[old] for old, new in renamed.items() if old in details}
    if "lasso" in details:
        fields = ("lasso", "ridge", "standardize", "path")
        saved["elastic_net"] = _record("ElasticNetResult", details, fields)
    if "edf" in details:
        priors = [
            {"tuple": [int(name.removeprefix("prior ")), prior]}
            for name, prior in details.items()
            if name.startswith("prior ")
        ]
        saved["reml"] = _record("RemlResult", details, ("edf", "components", "unbounded"))
        saved["reml"] |= {"log_weights": details["penalties"], "priors": {"dict": priors}}


def _record(name: str, details: Saved, fields: tuple[str, ...]) -> Saved:
    """Spell a record of the named class, from those of its fields that the details hold."""
    return {"record": name, **{field: details[field] for field in fields if field in details}}
