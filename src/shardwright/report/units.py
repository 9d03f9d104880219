"""Numbers as people read them.

>>> format_bytes(470_000_000), format_seconds(0.00123)
('470 MB', '1.23 ms')
"""

import re

_BYTE_UNITS = {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1}
_TIME_UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SIZE = re.compile(r"\s*(?P<number>inf|\d+\.?\d*(?:e\d{1,2})?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*")
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def _with_unit(number: float, units: dict[str, float]) -> str:
    """To three digits, in the largest unit of which it rounds to one or more."""
    fitting = [unit for unit, scale in units.items() if abs(number) >= scale * 0.9995]
    unit = fitting[0] if fitting else list(units)[-1]
    scaled = number / units[unit]
    if abs(scaled) < 1:
        return f"{round(scaled, 3):g} {unit}"
    if abs(scaled) < 999.5:  # From there on, three digits would need an exponent.
        return f"{scaled:.3g} {unit}"
    return f"{scaled:,.0f} {unit}"


def format_bytes(count: float) -> str:
    return _with_unit(count, _BYTE_UNITS)


def format_seconds(seconds: float) -> str:
    return _with_unit(seconds, _TIME_UNITS) if seconds else "0 s"


def format_count(count: int, noun: str) -> str:
    """
    >>> format_count(1, "collective"), format_count(1200, "collective")
    ('1 collective', '1,200 collectives')
    """
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def parse_size(text: str) -> float | None:
    """Bytes, or None if `text` is no size.

    >>> parse_size("1.5 GB"), parse_size("2KiB"), parse_size("much")
    (1500000000.0, 2048.0, None)
    """
    match = _SIZE.fullmatch(text.lower())
    if not match:
        return None
    base = 1024 if match["binary"] else 1000
    return float(match["number"]) * base ** _POWERS[match["prefix"]]
