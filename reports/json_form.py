"""What the JSON of every report has in common."""

import math
from typing import Any, cast


def heading(command: str) -> dict[str, Any]:
    return {"format": f"qopt-{command}", "version": 1}


def json_report(command: str, fields: dict[str, Any]) -> dict[str, Any]:
    """It names its format first. JSON has no NaN and no infinity, so those become null."""
    return heading(command) | _finite(fields)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in cast(dict[str, Any], value).items()}
    if isinstance(value, list):
        return [_finite(item) for item in cast(list[Any], value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
