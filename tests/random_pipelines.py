"""Seeded random jobs with many micro-batches, in the shape that exports have."""

import math
import random

from itercast_schemas.layout import Group
from itercast_schemas.nodes import Phase
from itercast_schemas.pipeline_schedules import with_schedules
from random_cases import random_policy, random_system
from small_traces import dimension, gradient, layout, receive, send, system, talk, trace, work


def pipeline_case(seed, most_batches=160, replicas=None, stragglers=None):
    """The arguments of `simulate`."""
    rng = random.Random(seed)
    sizes = {"tp": rng.choice([1, 2, 2]), "dp": replicas or rng.choice([1, 2, 3])}
    sizes["pp"] = stages = rng.choice([1, 2, 2, 3])
    pipeline = rng.choice(["1f1b", "1f1b", "gpipe"] + ["interleaved"] * (stages > 1))
    parts = 2 if pipeline == "interleaved" else 1
    batches = stages * rng.randint(1, most_batches // stages)
    style = {
        "reduces_often": rng.random() < 0.2,
        "message_mb": rng.choice([0, 0.01, 0.5, 3]),
        "times_ms": rng.choice([[2], [1, 2, 3], [2, 2.004], [rng.uniform(1, 3) for _ in range(9)]]),
    }
    graphs = [_stage(rng, stage, stages, parts, **style) for stage in range(stages)]
    ranks = layout(Group("tp-dp", ("tp", "dp")), by="pp", **sizes | {"dp": None})
    count = math.prod(sizes.values())
    # Nodes that hold one tensor-parallel group each keep its collectives apart from the rest.
    nodes = system(dimension(sizes["tp"], 20, 0.01), dimension(count // sizes["tp"], 2, 0.02))
    slow = rng.sample(range(count), min(count, stragglers or rng.choice([0, 0, 1, 2])))
    return {
        "trace": with_schedules(trace(*graphs, layout=ranks), pipeline, parts, batches),
        "system": nodes if rng.random() < 0.7 else random_system(rng, count),
        "slow_ranks": {rank: rng.choice([1.002, 1.5, rng.uniform(1, 2)]) for rank in slow},
        **random_policy(rng),
    }


def _stage(rng, stage, stages, parts, reduces_often, message_mb, times_ms):
    nodes, first_uses, gradients = [], {}, []

    def add(make, *arguments, deps=(), **more):
        nodes.append(make(len(nodes), *arguments, *deps, **more))
        return nodes[-1].id

    def add_pass(own_part, phase):
        is_forward, part = phase is Phase.FORWARD, own_part * stages + stage
        step, more = 1 if is_forward else -1, {"segment": 2 * own_part + (not is_forward)}
        more["phase"], last, waits = phase, [], []
        if 0 <= part - step < stages * parts:
            waits = [add(receive, message_mb, -step, tag=2 * part + is_forward, **more)]
        for layer in range(2):
            last = [add(work, rng.choice(times_ms), deps=last + waits, **more)]
            waits = [add(talk, rng.choice([1, 4]), deps=last, group="tp", **more)]
            if rng.random() < 0.4:
                last = [add(work, rng.choice([0.05, 1]), deps=last, accumulates=True, **more)]
            first_use = first_uses.setdefault(
                (own_part, layer if is_forward else 1 - layer), last[0]
            )
            if not is_forward:
                group, once = rng.choice(["dp", "dp", "tp-dp"]), not reduces_often
                mark = {"group": group, "once_per_step": once, "first_use": first_use}
                gradients.append(add(gradient, rng.choice([0.6, 6]), deps=last, **mark, **more))
        last = [add(work, 0.01, deps=last + waits, **more)]
        if 0 <= part + step < stages * parts:
            add(send, message_mb, step, deps=last, tag=2 * (part + step) + is_forward, **more)

    for own_part in range(parts):
        add_pass(own_part, Phase.FORWARD)
    for own_part in reversed(range(parts)):
        add_pass(own_part, Phase.BACKWARD)
    add(work, 1, deps=gradients, phase=Phase.OPTIMIZER, segment=2 * parts)
    return nodes
