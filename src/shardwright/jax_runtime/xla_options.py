"""XLA's options as the installed version spells them. A plan keeps the older spelling, so its file opens in both."""

from __future__ import annotations

from collections.abc import Mapping

import jax

# From JAX 0.11.1 on, a mode replaces each of these switches.
_PIPELINING_MODES = {
    f"xla_gpu_enable_pipelined_{kind}": f"xla_gpu_pipeline_{kind}"
    for kind in ("all_gather", "all_reduce", "reduce_scatter")
}


def in_this_xla(options: Mapping[str, object]) -> dict[str, object]:
    """Where an option is given in both spellings, the newer counts."""
    spelled = dict(options)
    if jax.__version_info__ >= (0, 11, 1):
        for switch, mode in _PIPELINING_MODES.items():
            if switch in spelled:
                spelled.setdefault(mode, f"COLLECTIVE_PIPELINING_MODE_{'ON' if spelled[switch] else 'OFF'}")
                del spelled[switch]
    return spelled
