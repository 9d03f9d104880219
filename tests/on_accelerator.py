"""Run the test programs on JAX's default devices, such as a GPU: through a plan for all of them, and on one.

python -m tests.on_accelerator
"""

import sys

if __name__ == "__main__":
    import jax

    import shardwright as sw
    from tests.support import SPLITTING, assert_same
    from tests.support.cases import CASES
    from tests.support.forced import on_one_device
    from tests.support.generate import Program, recipe

    jax.config.update("jax_default_matmul_precision", "highest")

    def drawn(seed):
        program = Program(recipe(seed))
        return program.lowered(one_device=True).as_text(), program.args

    programs = CASES | {f"random {seed}": lambda seed=seed: drawn(seed) for seed in range(150)}
    outcomes = {"agree": 0, "differ": 0, "do not run on one device": 0}
    for name, program in programs.items():
        try:
            text, args, *_ = program()
            want = on_one_device(text, args)
        except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
            outcomes["do not run on one device"] += 1
            continue
        try:
            plan = sw.partition(text, mesh={"x": jax.device_count()}, hardware=SPLITTING, strict=True)
            assert_same(plan.run(*args), want, 1e-4)
            outcomes["agree"] += 1
        except Exception as error:
            print(f"{name}: {error!r:.400}", flush=True)
            outcomes["differ"] += 1
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}: {outcomes}")
    sys.exit(outcomes["differ"] > 0)
