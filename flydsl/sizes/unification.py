"""Turns the equalities that a trace relied on into fewer symbols, so that the next trace finds them true by form."""

from __future__ import annotations

import math
from collections.abc import Sequence

from flydsl.sizes.domain import Domain
from flydsl.sizes.queries import at, gcd, same
from flydsl.sizes.size import Extent, Size


def unify(domain: Domain, rather_keep: Sequence[str]) -> dict[str, Extent]:
    """What each symbol becomes. A symbol that stays is `multiple * new + offset`, for a new one of the domain.

    `rather_keep` lists the symbols, those that should stay first.
    """
    values: dict[str, Extent] = dict(domain.symbols)
    order = list(rather_keep)
    for guard in [guard for guard in domain.guards.values() if guard.relation == "=="]:
        if isinstance(zero := guard.size.at(values), Size):
            names = sorted(zero.names, key=order.index, reverse=True)
            found = _solved(zero, names) or _stepped(zero, names, order)
            found = domain.symbols | (found or {name: domain.symbols[name].example for name in names})
            values = dict(zip(values, at(values.values(), found), strict=True))
    return values


def _solved(zero: Size, names: Sequence[str]) -> dict[str, Extent] | None:
    """One symbol in terms of the others."""
    zero //= gcd(zero)
    for name in names:
        for sign in (1, -1):
            rest = zero.domain.symbols[name] - zero * sign
            if name not in getattr(rest, "names", ()):
                return {name: rest}
    return None


def _stepped(zero: Size, names: Sequence[str], order: list[str]) -> dict[str, Extent] | None:
    """For `n % 8 == 3`, n is `8 * t + 3`."""
    domain = zero.domain
    step = math.lcm(*zero.divisors)
    for name in names if step > 1 else ():
        count, offset = divmod(domain.symbols[name].example, step)
        new = domain.symbol(count, 0, domain.symbols[name].bounds[1])
        if same(zero.at(domain.symbols | {name: new * step + offset}), 0):
            order.insert(order.index(name), str(new))
            return {name: new * step + offset}
    return None
