"""Makes one rank's error, or a difference between ranks, an error on all of them."""

import uuid
from itertools import zip_longest
from typing import Any

import torch.distributed as dist

from itercast_schemas.errors import ConfigError
from itercast_schemas.name_lists import some_of


def raise_together(problem: str | None, group: dist.ProcessGroup) -> None:
    """Every member calls it, and every member raises if any has a problem."""
    problems: list[Any] = [None] * group.size()
    dist.all_gather_object(problems, problem, group)
    first = next((each for each in problems if each is not None), None)
    if first is None:
        return
    members = dist.get_process_group_ranks(group)
    ranks = [str(rank) for rank, each in zip(members, problems, strict=True) if each == first]
    where = f"on rank{'s' * (len(ranks) > 1)} {some_of(ranks)}: "
    raise ConfigError(first if len(ranks) == len(members) else where + first)


def check_same(what: str, facts: list[str], group: dist.ProcessGroup) -> None:
    pairs = zip_longest(facts, _of_first_member(facts, group), fillvalue="nothing more")
    first_rank = dist.get_process_group_ranks(group)[0]
    differences = (
        f"the {what} has {own}, where rank {first_rank}'s has {theirs}. "
        "Every rank needs the same model, plan and options."
        for own, theirs in pairs
        if own != theirs
    )
    raise_together(next(differences, None), group)


def fresh_name(group: dist.ProcessGroup) -> str:
    """The store keeps the addresses of closed groups, so a name serves once."""
    return str(_of_first_member(f"itercast-{uuid.uuid4().hex}", group))


def _of_first_member(value: object, group: dist.ProcessGroup) -> Any:
    box = [value]
    dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]
