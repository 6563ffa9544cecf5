"""Adds the plan's axes and groups to a layout, and puts the axes in order."""

from msgspec.structs import replace

from itercast_schemas.errors import ConfigError
from itercast_schemas.layout import DATA_PARALLEL, PIPELINE_PARALLEL, SHARD, Axis, Group, Layout
from itercast_tracegen.parallel.options import DEFAULT_PLACEMENT, ParallelOptions
from itercast_tracegen.parallel.zero import Sharding


def arranged(layout: Layout, plan: ParallelOptions) -> Layout:
    sizes = {axis.name: axis.size for axis in layout.axes}
    if plan.stages > 1:
        sizes[PIPELINE_PARALLEL] = plan.stages
        layout = replace(
            layout, class_axes=(PIPELINE_PARALLEL,), graph_of=tuple(range(plan.stages))
        )
    if sizes.get(DATA_PARALLEL, 1) is None:
        sizes[DATA_PARALLEL] = _data_size(sizes, plan)
    order = list(plan.placement or DEFAULT_PLACEMENT)
    if missing := [axis for axis in sizes if axis not in order]:
        raise ConfigError(f"--placement leaves out {', '.join(missing)}.")
    if plan.shard_size:
        data_size = sizes[DATA_PARALLEL]
        if data_size and data_size % plan.shard_size:
            raise ConfigError(f"--shard-size {plan.shard_size} does not divide dp={data_size}.")
        sizes |= {SHARD: plan.shard_size, DATA_PARALLEL: data_size and data_size // plan.shard_size}
        order.insert(order.index(DATA_PARALLEL), SHARD)
        layout = replace(layout, groups=_with_shard_axis(layout.groups))
    return replace(layout, axes=tuple(Axis(name, sizes[name]) for name in order if name in sizes))


def shardings(layout: Layout, plan: ParallelOptions) -> dict[str, Sharding]:
    """What ZeRO makes of each data-parallel group of the layout that `arranged` was given."""
    names = [group.name for group in layout.groups if DATA_PARALLEL in group.axes]
    if plan.shard_size:
        return {name: Sharding(SHARD, _replicas_of(name)) for name in names}
    return {name: Sharding(name, None) for name in names}


def _data_size(sizes: dict[str, int | None], plan: ParallelOptions) -> int | None:
    """None while it stays open."""
    asked = plan.sizes.get(DATA_PARALLEL)
    if plan.world_size is None:
        return asked
    others = Layout(axes=tuple(Axis(name, size) for name, size in sizes.items())).fixed_ranks
    if plan.world_size % others or (asked and asked * others != plan.world_size):
        wanted = f"{asked * others}" if asked else f"a multiple of {others}"
        raise ConfigError(f"--world-size {plan.world_size}: this layout needs {wanted}.")
    return plan.world_size // others


def _with_shard_axis(groups: tuple[Group, ...]) -> tuple[Group, ...]:
    changed = [Group(SHARD, (SHARD,))]
    for group in groups:
        if DATA_PARALLEL in group.axes:
            changed.append(replace(group, name=_replicas_of(group.name)))
            group = replace(group, axes=(*group.axes, SHARD))
        changed.append(group)
    return tuple(changed)


def _replicas_of(group: str) -> str:
    return f"{group}-replicas"
