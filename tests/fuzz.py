"""Compare random programs with one device, and shrink those that differ.

python tests/fuzz.py FIRST_SEED LAST_SEED
"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parent.parent / "conftest.py"))
    import jax
    from support.generate import describe, failure, recipe, shrink

    seeds, failed = range(int(sys.argv[1]), int(sys.argv[2]) + 1), 0
    for seed in seeds:
        print(f"\r{seed}", end="", file=sys.stderr, flush=True)
        if failure(recipe(seed)):
            failed += 1
            print(f"\n{describe(shrink(recipe(seed)))}", flush=True)
        if seed % 100 == 0:
            jax.clear_caches()
    print(f"\n{failed} of {len(seeds)} programs differ")
    sys.exit(bool(failed))
