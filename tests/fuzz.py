"""Compare random programs with one device, and shrink those that differ.

python -m tests.fuzz [compiled | simulated | sequences] FIRST_SEED LAST_SEED
"""

import gc
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parent.parent / "conftest.py"))
    import jax

    from tests.support import sequences, trials
    from tests.support.generate import recipe

    def report(seed, mode="compiled"):
        if mode == "sequences":
            return sequences.failure(seed)
        drawn = recipe(seed, {"compiled": True, "simulated": False}[mode])
        return trials.failure(drawn) and trials.describe(trials.shrink(drawn))

    *mode, first, last = sys.argv[1:]
    seeds, failed = range(int(first), int(last) + 1), 0
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.freeze()
    gc.set_threshold(100_000)
    for seed in seeds:
        print(f"\r{seed}", end="", file=sys.stderr, flush=True)
        if text := report(seed, *mode):
            failed += 1
            print(f"\n{text}", flush=True)
        if seed % (1000 if mode == ["simulated"] else 100) == 0:
            jax.clear_caches()
            gc.collect()
    print(f"\n{failed} of {len(seeds)} programs differ")
    sys.exit(bool(failed))
