"""Tell the frames of a model from those of the libraries that it is written with.

A model may be installed like any other package, so it is the libraries that are known, by the names of their packages.

>>> is_library("/usr/lib/python3/site-packages/flax/linen/linear.py")
True
>>> is_library("/usr/lib/python3/site-packages/zoo/flax/llama.py"), is_library("/home/me/flax/examples/lm.py")
(False, False)
"""

from __future__ import annotations

import os
import re
import sys
from functools import lru_cache
from pathlib import Path

_ARRAYS = ("jax", "jaxlib", "numpy", "torchax", "einops", "einshape", "einx")
_LAYERS = ("flax", "equinox", "haiku", "keras", "penzai", "torch", "aqt", "qwix", "jmp")
_OPTIMIZERS = ("optax",)
_WRAPPERS = ("jaxtyping", "beartype", "typeguard", "chex", "wrapt", "decorator", "gin")
_LIBRARIES = frozenset(_ARRAYS + _LAYERS + _OPTIMIZERS + _WRAPPERS)

# These lie between the user's call and the user's function. `models.py` is a model like any other.
_OWN_FOLDERS = tuple(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("api", "jax_runtime", "torch"))
_GENERATED_CODE = ("<frozen ", "<@beartype")
_INSTALLED_PACKAGE = re.compile(r".*\b(?:site|dist)-packages[/\\](\w+)")
_CONSTRAINT_HELPER = re.compile(r"(?:^|[._])(?:with_(?:sharding|logical)_constraint|wsc|maybe_shard(?:_with_\w+)?)$")


def is_constraint_helper(function: str) -> bool:
    """Whether a function of this name only hands a constraint on to JAX.

    Its frame is passed over too, or all of a model's constraints would have one line.

    >>> is_constraint_helper("_compat_with_sharding_constraint"), is_constraint_helper("sharded_mlp")
    (True, False)
    """
    return bool(_CONSTRAINT_HELPER.search(function))


@lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    """The file need not exist here: a module may have been exported on another machine."""
    if file.startswith(_OWN_FOLDERS + _GENERATED_CODE):
        return True
    installed = _INSTALLED_PACKAGE.match(file)
    if installed and installed[1] in _LIBRARIES:
        return True
    return file.startswith(_imported_folders())


def _imported_folders() -> tuple[str, ...]:
    """Where the libraries lie in this process, which may be in checkouts of their own."""
    files = [getattr(sys.modules.get(name), "__file__", None) or "" for name in _LIBRARIES]
    return tuple(os.path.dirname(file) + os.sep for file in files if os.path.basename(file) == "__init__.py")
