"""A recommender's loss and gradients. Each feature has a table, whose rows are split over the devices of the batch.

By hand, all features share one exchange: ids go to their owners and rows come back, and gradients go the way of the
ids. It is exact too, and repeats if some device is asked for more than its capacity.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from by_hand.contest import Contest, mesh_of
from by_hand.exchange import Slots

PARAMS = {"tables": P(None, "x"), "hidden": P(), "out": P()}
BOUNDARY = {"in_shardings": (PARAMS, P("x"), P("x")), "out_shardings": (P(), PARAMS)}


def look_up(tables, ids):
    return tables[jnp.arange(len(tables)), ids]


def summed_loss(params, ids, clicks, look_up=look_up):
    rows = look_up(params["tables"], ids)
    pairs = jnp.einsum("bfd,bgd->bfg", rows, rows).reshape(len(ids), -1)
    logits = jax.nn.relu(pairs @ params["hidden"]) @ params["out"]
    return jnp.sum(jax.nn.softplus(logits) - clicks * logits)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def exchanged(shape, tables, ids):
    return fetch(shape, tables, ids)[0]


def fetch(shape, tables, ids):
    features, rows, width = shape
    routes = Slots.of(ids.ravel() // rows)
    addresses = (jnp.arange(features) * rows + ids % rows).ravel()
    flat = tables.reshape(-1, width)

    def one_round(round, found):
        slots = routes.in_round(round)
        asked = routes.exchange(routes.filled(slots, addresses, 0))
        return routes.collect(slots, routes.exchange(flat.at[asked].get(mode="clip")), found)

    found = lax.fori_loop(0, routes.rounds, one_round, jnp.zeros((ids.size, width), tables.dtype))
    return found.reshape(*ids.shape, -1), (routes, addresses)


def send_gradients(shape, saved, gradients):
    routes, addresses = saved
    rows = gradients.reshape(len(addresses), -1)

    def one_round(round, total):
        slots = routes.in_round(round)
        targets = routes.exchange(routes.filled(slots, addresses, len(total)))
        message = rows.at[routes.filled(slots, jnp.arange(len(rows)), 0)].get(mode="clip")
        return total.at[targets].add(routes.exchange(message), mode="drop")

    total = lax.fori_loop(0, routes.rounds, one_round, jnp.zeros((shape[0] * shape[1], shape[2]), rows.dtype))
    return total.reshape(shape), None


exchanged.defvjp(fetch, send_gradients)


def step_on_one_device(params, ids, clicks):
    loss = partial(summed_loss, look_up=partial(exchanged, params["tables"].shape))
    value, gradients = jax.value_and_grad(loss)(params, ids, clicks)
    tables = gradients.pop("tables")
    value, gradients = lax.psum((value, gradients), "x")
    return value, {"tables": tables, **gradients}


def contest(large):
    features, rows, width, hidden, batch = (26, 1 << 20, 128, 1024, 1 << 16) if large else (8, 1 << 15, 32, 64, 1 << 13)
    mesh = mesh_of(x=8)

    def inputs():
        keys = jax.random.split(jax.random.key(0), 5)
        params = {
            "tables": jax.random.normal(keys[0], (features, rows, width)) / width**0.5,
            "hidden": jax.random.normal(keys[1], (features**2, hidden)) / features,
            "out": jax.random.normal(keys[2], (hidden,)) / hidden**0.5,
        }
        ids = jax.random.randint(keys[3], (batch, features), 0, rows)
        return params, ids, jax.random.uniform(keys[4], (batch,)).round()

    specs = {"in_specs": BOUNDARY["in_shardings"], "out_specs": BOUNDARY["out_shardings"]}
    by_hand = jax.shard_map(step_on_one_device, mesh=mesh, **specs, check_vma=False)
    return Contest(
        jax.value_and_grad(summed_loss), by_hand, inputs, mesh, **BOUNDARY, hardware="h100" if large else "cpu"
    )
