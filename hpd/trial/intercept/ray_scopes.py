"""Ray Tune's scopes, which reduce a trial's values to one."""

import math

#: For each of Ray's scopes but "all", how many of a trial's last values are averaged. 0 is all.
SCOPES = {"last": 1, "avg": 0, "last-5-avg": 5, "last-10-avg": 10}


def summary(values: list[float], scope: str, mode: str) -> float:
    if scope != "all":
        last = values[-SCOPES[scope] :]
        return sum(last) / len(last)
    sound = [value for value in values if not math.isnan(value)]
    return (min if mode == "min" else max)(sound, default=math.nan)
