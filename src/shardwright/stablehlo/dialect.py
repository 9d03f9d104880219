"""StableHLO as the driver sees it. JAX functions and HLO text arrive as StableHLO too."""

from __future__ import annotations

from collections.abc import Sequence

import shardwright.stablehlo.rules  # noqa: F401
from shardwright.core.job import Dialect
from shardwright.core.passes import Pass
from shardwright.core.target import Target
from shardwright.stablehlo.fit_builder import StableHloFitBuilder
from shardwright.stablehlo.lowering.fuse_halos import fuse_halos
from shardwright.stablehlo.lowering.hoist_callees import hoist_callees
from shardwright.stablehlo.lowering.keep_nan_bits import keep_nan_bits
from shardwright.stablehlo.lowering.outline_marked_calls import outline_marked_calls
from shardwright.stablehlo.lowering.pin_outer_gathers import pin_outer_gathers
from shardwright.stablehlo.lowering.scans import lower_scans
from shardwright.stablehlo.lowering.separate_channels import separate_channels
from shardwright.stablehlo.lowering.separate_scatter_targets import separate_scatter_targets
from shardwright.stablehlo.rewrites.accumulation import mark_accumulation
from shardwright.stablehlo.rewrites.compose_views import compose_views
from shardwright.stablehlo.rewrites.expand import expand
from shardwright.stablehlo.rewrites.hoist_casts import hoist_casts
from shardwright.stablehlo.rewrites.idle_checkpoints import remove_idle_checkpoints
from shardwright.stablehlo.rewrites.independent_loops import find_independent_loops
from shardwright.stablehlo.rewrites.inline import inline
from shardwright.stablehlo.rewrites.long_matrices import join_factorisations
from shardwright.stablehlo.rewrites.manual_regions import plan_manual_regions
from shardwright.stablehlo.rewrites.order_callbacks import order_callbacks
from shardwright.stablehlo.rewrites.prune import prune
from shardwright.stablehlo.rewrites.scans import raise_scans
from shardwright.stablehlo.rewrites.share_halos import share_halos
from shardwright.stablehlo.rewrites.simplify import simplify
from shardwright.stablehlo.rewrites.sorts import simplify_sorts
from shardwright.stablehlo.rewrites.split_weights import split_weights
from shardwright.stablehlo.rewrites.unflatten import unflatten
from shardwright.stablehlo.rewrites.vacuous_constraints import remove_vacuous_constraints
from shardwright.stablehlo.rings.builder import StableHloRingBuilder
from shardwright.stablehlo.stage_builder import StableHloStageBuilder
from shardwright.stablehlo.targets import Workaround
from shardwright.stablehlo.tile_builder import StableHloTileBuilder

# The passes before the search, from `stablehlo.rewrites`. `lowerings` has those after it.
REWRITES = (
    Pass("inline", inline),
    Pass.on_main("expand", expand),
    Pass.on_main("remove-vacuous-constraints", remove_vacuous_constraints),
    Pass.on_main("manual-regions", plan_manual_regions),
    Pass.on_main("independent-loops", find_independent_loops),
    Pass.on_main("simplify-sorts", simplify_sorts),
    Pass.on_main("join-factorisations", join_factorisations),
    Pass.on_main("simplify", simplify),
    Pass.on_main("unflatten", unflatten),
    Pass.on_main("split-weights", split_weights),
    Pass.on_main("share-halos", share_halos),
    Pass.on_main("compose-views", compose_views),
    Pass.on_main("raise-scans", raise_scans),
    Pass.on_main("remove-idle-checkpoints", remove_idle_checkpoints),
    Pass.on_main("hoist-casts", hoist_casts),
    Pass.on_main("prune", prune),
    Pass.on_main("mark-accumulation", mark_accumulation),
    Pass.on_main("order-callbacks", order_callbacks),
)


def lowerings(target: Target) -> Sequence[Pass]:
    passes = []
    if target.needs(Workaround.PIN_OUTER_GATHERS):
        passes.append(Pass.on_main("pin-outer-gathers", pin_outer_gathers))
    passes.append(Pass.on_main("lower-scans", lower_scans))
    if target.needs(Workaround.FUSE_HALOS):
        passes.append(Pass.on_main("fuse-halos", fuse_halos))
    if target.needs(Workaround.SEPARATE_SCATTER_TARGETS):
        passes.append(Pass.on_main("separate-scatter-targets", separate_scatter_targets))
    if target.needs(Workaround.MOVE_NARROW_FLOATS_AS_BITS):
        passes.append(Pass.on_main("keep-nan-bits", keep_nan_bits))
    if target.needs(Workaround.SEPARATE_CHANNELS):
        passes.append(Pass.on_main("separate-channels", separate_channels))
    passes.append(Pass("hoist-callees", hoist_callees))
    passes.append(Pass("outline-marked-calls", outline_marked_calls))
    return passes


STABLEHLO = Dialect(
    StableHloTileBuilder, REWRITES, lowerings, StableHloFitBuilder, StableHloStageBuilder, StableHloRingBuilder
)
