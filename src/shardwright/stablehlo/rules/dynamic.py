"""Slices and updates at offsets that are known only at run time. A start is clamped once, against the global size."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shardwright.core.ir import Op, Value, traits
from shardwright.core.rules import Index, Loop, Rule, Window, rule
from shardwright.core.sharding import Axes
from shardwright.core.sharding.view import Line
from shardwright.stablehlo.builder import Operand
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.reshard.exchange import Need, exchange
from shardwright.stablehlo.rules.indexing import signed
from shardwright.stablehlo.rules.views import through, view_of

# Who sends to whom is fixed in a permute, so a shift at run time is a `case` with a branch for each distance.
MAX_BRANCHES = 130


@rule("stablehlo.dynamic_slice", traits=[traits.COPIES_ELEMENTS, traits.FUSES_INTO_USERS])
def dynamic_slice(op: Op) -> list[Rule]:
    """Whole dimensions, for nothing. A cut one leaves a partial sum, or shifts about two tiles to each device."""
    x, seen, sizes = op.operands[0], view_of(op, 0), op.result.shape
    cut = [d for d in range(x.rank) if sizes[d] < seen.shape[d]]
    loops = [Loop(size, moves=d in cut or not seen.lines[d].is_identity(x.shape[d])) for d, size in enumerate(sizes)]
    kept, starts = [through(seen, d, loops[d], x.shape[d]) for d in range(x.rank)], [[] for _ in range(x.rank)]  # type: ignore[var-annotated]
    owners = {d: Loop(x.shape[d], "sum", whole=not seen.lines[d].is_identity(x.shape[d])) for d in cut}

    def take(local: Local, along: dict[int, Loop]) -> Sequence[Value]:
        b, tile, at = local.b, local.tiles[0], {}
        # Whole dimensions go first: what fills their gaps must not land in the zeros around a split one.
        for d in sorted(cut, key=lambda d: bool(local.axes(along[d]))):
            axes, line, start = local.axes(along[d]), seen.lines[d], local.tiles[1 + d]
            if not axes:
                tile = (
                    tile
                    if line.is_identity(x.shape[d])
                    else exchange(b, tile, d, (), line, Need(0, line.size), seen.fill)
                )
                # XLA would clamp it too, but forgets to where it merges this slice with the next.
                at[d] = b.clamp(signed(b, start, max(line.size, x.shape[d])), 0, line.size - sizes[d])
                continue
            start = b.clamp(signed(b, start, max(line.size, x.shape[d])), 0, line.size - sizes[d])
            if along is owners:
                # A start outside the tile is clamped into the zeros on either side.
                at[d] = b.add(b.subtract(start, b.offset(axes, tile.shape[d])), sizes[d])
                tile = b.pad(tile, d, sizes[d], sizes[d])
            else:
                tile = _window_at(b, tile, d, axes, line, start, line.size - sizes[d], local.size(loops[d]), seen.fill)
        return [b.dynamic_slice(tile, at, local.types[0].shape)]

    def few_branches(counts: dict[Loop, int]) -> bool:
        spans = [seen.shape[d] * counts[loops[d]] / sizes[d] for d in cut if loops[d] in counts]
        return bool(spans) and max(spans) <= 2 * MAX_BRANCHES

    linear = () if seen.fill else (0,)
    operand, result = (
        [owners.get(d, i) for d, i in enumerate(kept)],
        [None if d in cut else i for d, i in enumerate(loops)],
    )
    shifted = [loops[d] if d in cut else index for d, index in enumerate(kept)]
    return [
        Rule([operand, *starts], [result], partial(take, along=owners), linear=linear),
        Rule(
            [shifted, *starts],
            [loops],
            partial(take, along=dict(enumerate(loops))),
            "shift",
            linear,
            allows=few_branches,
        ),
    ]


def _window_at(
    b: DeviceBuilder,
    x: Value,
    dim: int,
    axes: Axes,
    line: Line,
    start: Value,
    most: int,
    tile: int,
    fill: Operand | None,
) -> Value:
    """Tiles of `tile` positions of `line`, from `start` on. All devices agree on `start`, which is at most `most`."""

    def branch(b: DeviceBuilder, first: int) -> list[Value]:
        need = Need(tile, tile + min(tile - 1, most - first))
        fetched = exchange(b, x, dim, axes, Line.of(range(first, line.size)).after(line), need, fill)
        return [b.window(fetched, dim, b.subtract(start, first), tile)]

    index = b.convert(b.binary("divide", start, tile), "i32")
    return b.case(index, [partial(branch, first=first) for first in range(0, most + 1, tile)])[0]


@rule("stablehlo.dynamic_update_slice", traits=[traits.COPIES_ELEMENTS, traits.FUSES_OPERANDS, traits.UPDATES_IN_PLACE])
def dynamic_update_slice(op: Op) -> list[Rule]:
    """Every dimension: owners write their part of a whole update, for nothing; or a split update is shifted to them."""
    x, update, seen = op.operands[0], op.operands[1], view_of(op, 1)
    cut = [d for d in range(x.rank) if seen.shape[d] < x.shape[d]]
    fixed = {
        d: min(max(int(v.known), 0), x.shape[d] - seen.shape[d])
        for d, v in enumerate(op.operands[2:])
        if v.known is not None
    }
    plain = [seen.lines[d].is_identity(update.shape[d]) for d in range(x.rank)]
    starts: list[list[Index]] = [[] for _ in range(x.rank)]

    def make(shift: bool) -> Rule:
        loops = [Loop(size, moves=shift if d in cut else not plain[d]) for d, size in enumerate(x.shape)]
        indices = [through(seen, d, loops[d], update.shape[d]) for d in range(x.rank)]
        for d in cut:
            if shift and d in fixed:
                high = x.shape[d] - seen.shape[d] - fixed[d]
                indices[d] = Window(((loops[d], 1),), seen.lines[d], fixed[d], high, fill=seen.fill)
            else:
                indices[d] = loops[d] if shift else None

        def write(local: Local) -> Sequence[Value]:
            b, (tile, new), at, masks = local.b, local.tiles[:2], {}, {}
            for d in cut:
                axes, line, size, held = local.axes(loops[d]), seen.lines[d], seen.shape[d], tile.shape[d]
                if not (plain[d] or (shift and (axes or d in fixed))):
                    new = exchange(b, new, d, (), line, Need(0, size), seen.fill)
                start = local.tiles[2 + d]
                if not axes:
                    at[d] = start if start.dtype in ("i32", "i64") else signed(b, start, x.shape[d])
                    continue
                start = b.clamp(signed(b, start, x.shape[d]), 0, x.shape[d] - size)
                inside = b.subtract(start, b.offset(axes, held))
                if not shift:
                    # Rewrite the part of the tile that the update could touch, so that it stays in place.
                    width = min(size, held)
                    at[d] = b.clamp(inside, 0, held - width)
                    inside = b.subtract(inside, at[d])
                    if size > 1:
                        new = b.window(
                            b.pad(new, d, width, width), d, b.add(b.op("negate", (inside,), inside.type), width), width
                        )
                elif d not in fixed:
                    most = x.shape[d] - size
                    back = b.subtract(b.full(most, start.type), start)
                    new = _window_at(
                        b, new, d, axes, Line.padded(size, most, most).after(line), back, most, held, seen.fill
                    )
                masks[d] = b.within(b.iota(new.shape[d : d + 1], 0, inside.dtype), inside, b.add(inside, size))
            for d, mask in masks.items():
                new = b.select_along(d, mask, new, b.dynamic_slice(tile, at, new.shape))
            return [b.dynamic_update(tile, new, at)]

        def allowed(counts: dict[Loop, int]) -> bool:
            split = [d for d in cut if loops[d] in counts]
            return bool(split) and all(
                seen.shape[d] > 1 and (d in fixed or counts[loops[d]] <= MAX_BRANCHES) for d in split
            )

        strategy, allows = ("shift", allowed) if shift else ("", None)
        return Rule([loops, indices, *starts], [loops], write, strategy, reads=(0, 2), writes=0.05, allows=allows)

    return [make(shift=False), make(shift=True)]
