"""Reads one parameter's keys, in any distribution of W&B's sweep format, into a domain."""

import math
from decimal import Decimal

from hpctl.studyfile.node import MAX_INTEGER, Node
from hpctl.studyfile.parameter_values import read_choice, read_constant
from hpctl.studyfile.spelling import one_of
from hpd.protocol.space import multiples, snap
from hpd.protocol.spec import Beta, Constant, Domain, FloatRange, IntRange, Normal

# The keys that each distribution needs, and those that it may have.
DISTRIBUTIONS = {
    "constant": ("value", ""),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values probabilities", ""),
    **dict.fromkeys(("int_uniform", "uniform", "q_uniform"), ("min max", "log q step")),
    **{
        prefix + name: ("min max", "q")
        for name in ("log_uniform", "log_uniform_values")
        for prefix in ("", "q_", "inv_")
    },
    **dict.fromkeys(("normal", "q_normal", "log_normal", "q_log_normal"), ("", "mu sigma q")),
    **dict.fromkeys(("beta", "q_beta"), ("", "a b q")),
}
# What the keys imply when no distribution is named.
_IMPLIED = {
    "value": "constant",
    "values": "categorical",
    "min": "uniform",
    "max": "uniform",
    "mu": "normal",
    "sigma": "normal",
}
_MAX_EXPONENT = 690  # e to this is just below the largest bound, 1e300
_BETA_SHAPES = (0.001, 1000)  # beyond these, the quantiles are slow to compute
_MAX_SIGMAS = 6.1  # no draw from a normal distribution lies further from its mean


def read_domain(node: Node, keys: dict[str, Node]) -> Domain:
    name = _distribution(node, keys)
    if name == "constant":
        return read_constant(keys["value"])
    if name.startswith("categorical"):
        return read_choice(keys["values"], keys.get("probabilities"))
    q = _q(name, keys)
    if name.endswith("normal"):
        return _normal(node, name, keys, q)
    if name.endswith("beta"):
        return _beta(node, keys, q)

    low, high = keys["min"].number(), keys["max"].number()
    if low > high:
        raise node.refusal(f"min ({low}) is above max ({high}). Swap them.")
    if name.endswith("log_uniform"):
        low, high = _from_exponents(node, name, low, high, q)
    log = "log" in name or ("log" in keys and keys["log"].boolean())
    if log and low <= 0:
        raise keys["min"].refusal(
            f"a log scale needs bounds above 0, and this is {low}. "
            "Write the smallest value itself, such as 1e-5, not its exponent."
        )
    implies_integers = "distribution" not in keys and isinstance(low, int) and isinstance(high, int)
    if name == "int_uniform" or (implies_integers and q is None):
        low, high = keys["min"].integer(), keys["max"].integer()
        if implies_integers and -1 <= low < high <= 1:
            raise node.refusal(
                "these bounds are ambiguous, as whole bounds give whole numbers only. "
                f"For any number between them, write `{{min: {low}.0, max: {high}.0}}`. "
                f"For whole numbers, write `{{values: {list(range(low, high + 1))}}}`, "
                "or add `distribution: int_uniform`."
            )
        if q is None:
            return Constant(low) if low == high else IntRange(low, high, log)
    return _float_range(node, keys, FloatRange(float(low), float(high), log, q))


def _distribution(node: Node, keys: dict[str, Node]) -> str:
    """The distribution's name. Keys that don't suit it are refused."""
    if given := keys.get("distribution"):
        name = one_of(given, DISTRIBUTIONS)
        chosen_by = f"distribution: {name}"
    elif chosen_by := next((key for key in _IMPLIED if key in keys), ""):
        name = _IMPLIED[chosen_by]
    else:
        raise node.refusal(
            "this gives no values. Write `values`, `value`, `formula`, or `min` and `max`; "
            "for a group of parameters, put them under an inner `parameters` key."
        )
    needed, optional = (names.split() for names in DISTRIBUTIONS[name])
    for key, child in keys.items():
        if key not in ("distribution", *needed, *optional):
            raise child.refusal(f"this does not go with `{chosen_by}`. Remove one of them.")
    for key in needed:
        if key not in keys:
            raise node.refusal(f"`{chosen_by}` needs `{key}`. Add it.")
    return name


def _q(name: str, keys: dict[str, Node]) -> int | float | None:
    if "q" in keys and "step" in keys:
        raise keys["step"].refusal("this does not go with `q`. Remove one of them.")
    node = keys.get("q") or keys.get("step")
    if node is None:
        return 1.0 if name.startswith("q_") else None
    q = node.positive()
    return node.integer(1) if isinstance(q, int) or name == "int_uniform" else q


def _from_exponents(
    node: Node, name: str, low: float, high: float, q: float | None
) -> tuple[float, float]:
    # As exponents, these bounds would give a range that nobody wants.
    ends_beyond_1e13 = high > 30
    stays_close_to_1 = 0 < low <= 0.1 or (low >= 0 and 0 < high < 1)
    if ends_beyond_1e13 or stays_close_to_1:
        raise node.refusal(
            f"{name} takes natural-log exponents, but {low} and {high} look like the values "
            f"themselves. Write `distribution: {name}_values`."
        )
    if low < -_MAX_EXPONENT:
        raise node.refusal(
            f"e to the power {low} is out of range. "
            f"Write `distribution: {name}_values` with the values themselves."
        )
    sign = -1 if name.startswith("inv_") else 1
    first, last = sorted((math.exp(sign * low), math.exp(sign * high)))
    if low >= 0:
        node.note(
            f"{name} takes exponents, so values run from {first:.4g} to {last:.4g}. "
            f"If the bounds are the values, write `distribution: {name}_values`."
        )
    if q is not None:
        # Exponents are typed rounded: 5.545 stands for 256, though it gives 255.95.
        step = Decimal(repr(q))
        down, up = (float(round(Decimal(bound) / step) * step) for bound in (first, last))
        first, last = min(first, down or first), max(last, up)
    return first, last


def _float_range(node: Node, keys: dict[str, Node], domain: FloatRange) -> Domain:
    if domain.q is not None:
        _check_rounding(node, max(-domain.low, domain.high), domain.q)
        steps = multiples(domain)
        if "step" in keys and Decimal(repr(domain.low)) != steps.start * Decimal(repr(domain.q)):
            raise keys["step"].refusal(
                f"values are multiples of the step, and min ({keys['min'].shown()}) is not one. "
                "Change min, or list the `values`."
            )
        if not steps:
            raise node.refusal(
                f"no multiple of q ({domain.q}) lies between {domain.low:g} and {domain.high:g}. "
                "Give a smaller `q`, or widen the range."
            )
        if len(steps) == 1 and domain.low != domain.high:
            node.note(
                f"only one multiple of q ({domain.q}) lies in the range, so every trial gets "
                f"{snap(domain, domain.low)}. Give a smaller `q` for more."
            )
    is_single = domain.low == domain.high or (domain.q is not None and len(multiples(domain)) == 1)
    return Constant(snap(domain, domain.low)) if is_single else domain


def _normal(node: Node, name: str, keys: dict[str, Node], q: int | float | None) -> Normal:
    mu = float(keys["mu"].number()) if "mu" in keys else 0.0
    sigma = float(keys["sigma"].positive()) if "sigma" in keys else 1.0
    log = "log" in name
    largest = abs(mu) + _MAX_SIGMAS * sigma
    if log:
        if largest > _MAX_EXPONENT:
            raise node.refusal(
                "mu and sigma describe the value's natural logarithm, so these values are out of "
                "range. Write smaller ones."
            )
        largest = math.exp(mu + _MAX_SIGMAS * sigma)
    if q is not None:
        _check_rounding(node, largest, q)
    return Normal(mu, sigma, log, q)


def _beta(node: Node, keys: dict[str, Node], q: int | float | None) -> Beta:
    least, most = _BETA_SHAPES
    shapes = {key: float(keys[key].positive()) for key in ("a", "b") if key in keys}
    for key, shape in shapes.items():
        if not least <= shape <= most:
            raise keys[key].expected(f"a number from {least} to {most}")
    if q is not None:
        _check_rounding(node, 1.0, q)
        if q > 1:
            raise keys["q"].refusal("a beta distribution lies between 0 and 1. Give a smaller `q`.")
        if "q" not in keys:
            node.note("`q` is 1.0 unless it is given, so trials get only 0.0 or 1.0. Set `q`.")
    return Beta(shapes.get("a", 1.0), shapes.get("b", 1.0), q)


def _check_rounding(node: Node, largest: float, q: int | float) -> None:
    if largest / (1 if isinstance(q, int) else q) > MAX_INTEGER:
        raise node.refusal(
            f"values up to {largest:g} cannot be rounded exactly to multiples of {q}. "
            "Narrow the range, or leave `q` out."
        )
