"""Say in one line what went wrong inside the compiler, and at which op."""

from __future__ import annotations

import traceback

from shardwright.core.ir import Op

_MAX_LENGTH = 200  # of an exception's own text


def describe_internal_error(error: Exception) -> str:
    """The op is that which the innermost frame was working on. Every pass calls it `op`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ops = [op for frame in frames if isinstance(op := frame.f_locals.get("op"), Op)]
    place = f" at the op {ops[-1].name} from {ops[-1].location()}" if ops else ""
    text = " ".join(str(error).split())[:_MAX_LENGTH]
    return f"Internal error{place}: {type(error).__name__}: {text}."
