"""Write what a few nodes compute from a tensor `x` as a polynomial, to recognize a normalization.

Its variables are `x`, the means of `x` and of `x * x`, and a deviation. Its coefficients are
constant arrays. Every spelling of one normalization gives the same polynomial.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from quantkit.utils.arrays import Array

X = "x"


@dataclass(frozen=True)
class Moment:
    """The mean of `x ** order` over these axes."""

    axes: tuple[int, ...]
    order: int


@dataclass(frozen=True)
class Deviation:
    """`max(sqrt(variance + epsilon), floor) + margin`: the divisor of a normalization."""

    axes: tuple[int, ...]
    is_centred: bool  # if not, the mean of the squares stands for the variance
    epsilon: float
    floor: float = 0
    margin: float = 0


Variable = str | Moment | Deviation
Term = frozenset[tuple[Variable, float]]  # each variable with its exponent
Polynomial = dict[Term, Array]
ONE: Term = frozenset()


def term(*powers: tuple[Variable, float]) -> Term:
    exponents: dict[Variable, float] = defaultdict(float)
    for variable, exponent in powers:
        exponents[variable] += exponent
    return frozenset(pair for pair in exponents.items() if pair[1])


def constant(value: ArrayLike) -> Polynomial:
    return {ONE: np.asarray(value, float)}


def variable(name: Variable, exponent: float = 1, factor: float = 1) -> Polynomial:
    return {term((name, exponent)): np.asarray(factor, float)}


def total(terms: Iterable[tuple[Term, Array]]) -> Polynomial:
    result: Polynomial = {}
    for key, coefficient in terms:
        result[key] = result.get(key, 0) + coefficient
    return {key: np.asarray(coefficient) for key, coefficient in result.items()}


def product(first: Polynomial, second: Polynomial) -> Polynomial:
    return total((term(*s, *t), a * b) for s, a in first.items() for t, b in second.items())


def number(polynomial: Polynomial | None) -> float | None:
    """Return the polynomial's value, if it is one number."""
    if polynomial and polynomial.keys() == {ONE} and polynomial[ONE].size == 1:
        return float(polynomial[ONE].item())
    return None


def depends_on_x(polynomial: Polynomial) -> bool:
    """Return whether the value has the shape of `x`, and is not only a statistic of it."""
    return any(X in dict(key) for key in polynomial)


def mean(polynomial: Polynomial, axes: tuple[int, ...]) -> Polynomial | None:
    terms = []
    for key, coefficient in polynomial.items():
        order, others = dict(key).get(X, 0), [pair for pair in key if pair[0] != X]
        if coefficient.size != 1 or any(getattr(name, "axes", ()) != axes for name, _ in others):
            return None
        terms.append((term(*others, (Moment(axes, int(order)), bool(order))), coefficient))
    return total(terms)


def power(base: Polynomial, exponent: float) -> Polynomial | None:
    if exponent == 2:
        return product(base, base)
    if base.keys() == {ONE}:
        return constant(base[ONE] ** exponent)
    if not (found := _as_deviation(base)):
        return None
    deviation, old_exponent, factor = found
    return variable(deviation, old_exponent * exponent, factor**exponent)


def at_least(polynomial: Polynomial, floor: float) -> Polynomial | None:
    if not (found := _as_deviation(polynomial)):
        return None
    deviation, exponent, factor = found
    if floor <= 0:  # This only guards against rounding errors.
        return polynomial
    if exponent < 0 or deviation.margin:
        return None
    floor = max((floor / factor) ** (1 / exponent), deviation.floor)
    return variable(replace(deviation, floor=floor), exponent, factor)


def _as_deviation(polynomial: Polynomial) -> tuple[Deviation, float, float] | None:
    """Write the polynomial as `factor * deviation ** exponent`. Return the factor last."""
    if any(coefficient.size != 1 for coefficient in polynomial.values()):
        return None
    terms = {key: float(coefficient.item()) for key, coefficient in polynomial.items()}
    added = terms.pop(ONE, 0.0)
    positive = [(*key, factor) for key, factor in terms.items() if factor > 0 and len(key) == 1]
    match positive:
        case [((Deviation() as deviation, float(exponent)), float(factor))] if len(terms) == 1:
            if added and (exponent != 1 or added < 0):
                return None
            return replace(deviation, margin=deviation.margin + added / factor), exponent, factor
        case [((Moment(axes, 2), 1), float(factor))] if added >= 0:
            squared_mean = terms.get(term((Moment(axes, 1), 2)), 0)
            is_centred = bool(np.isclose(squared_mean, -factor, rtol=1e-6, atol=0))
            if len(terms) == 1 + is_centred:
                return Deviation(axes, is_centred, added / factor), 2, factor
    return None


def as_normalization(polynomial: Polynomial) -> tuple[Deviation, Array, Array | None] | None:
    """Match `(x - mean) / deviation * gain + offset`. Return the deviation, gain and offset."""
    for deviation in {name for key in polynomial for name, _ in key if isinstance(name, Deviation)}:
        scaled, shifted = (term((n, 1), (deviation, -1)) for n in (X, Moment(deviation.axes, 1)))
        if polynomial.keys() - {ONE} != {scaled, shifted if deviation.is_centred else scaled}:
            continue
        gain = polynomial[scaled]
        if np.allclose(polynomial.get(shifted, -gain), -gain, rtol=1e-6, atol=0):
            return deviation, gain, polynomial.get(ONE)
    return None
