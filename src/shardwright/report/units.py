"""Numbers as people read them.

>>> size(470_000_000), duration(0.00123)
('470 MB', '1.23 ms')
"""

import re


def _scaled(number: float, units: list[tuple[float, str]]) -> str:
    scale, unit = next((pair for pair in units if abs(number) >= pair[0] * 0.9995), units[-1])
    return f"{number / scale:.3g} {unit}" if abs(number / scale) < 999.5 else f"{number / scale:,.0f} {unit}"


def size(count: float) -> str:
    return _scaled(count, [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")])


def duration(seconds: float) -> str:
    return _scaled(seconds, [(1, "s"), (1e-3, "ms"), (1e-6, "us")])


def parse_size(text: str) -> float | None:
    """Bytes, or None if `text` is no size.

    >>> parse_size("1.5 GB"), parse_size("2KiB"), parse_size("much")
    (1500000000.0, 2048.0, None)
    """
    found = re.fullmatch(r"\s*(inf|\d+\.?\d*(?:e\d{1,2})?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    return float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ") if found else None
