"""Puts an export's files together."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from itercast.chakra_export import caveats
from itercast.chakra_export import folder as names
from itercast.chakra_export.folder import write_folder
from itercast.chakra_export.rank_nodes import Unrolled
from itercast.chakra_export.replay import Exported, check_node_count, policy_for, replay
from itercast.chakra_export.start_order import Ordering
from itercast.formats import Conversion
from itercast_schemas.errors import ConfigError
from itercast_schemas.limits import MAX_UNPACKED_BYTES
from itercast_schemas.rank_files import RankFiles
from itercast_schemas.trace import Trace
from itercast_schemas.units import format_bytes, format_seconds
from itercast_simulator.policies.policy import PolicyOptions
from itercast_simulator.program.placement import Communicator
from itercast_simulator.simulate import ReplayOptions
from itercast_simulator.system_files.astra_writer import astra_files

_ASTRA_COMMAND = (
    "AstraSim_Analytical_Congestion_Unaware",
    f"--workload-configuration={names.PREFIX}",
    f"--comm-group-configuration={names.GROUPS}",
    f"--network-configuration={names.NETWORK}",
    f"--system-configuration={names.SYSTEM}",
    f"--remote-memory-configuration={names.REMOTE_MEMORY}",
)


def astra_command(folder: Path) -> str:
    """From inside the folder, since ASTRA-sim skips a groups file with `empty` in its path."""
    return f"cd {shlex.quote(str(folder))} && {' '.join(_ASTRA_COMMAND)}"


def write_chakra(trace: Trace, folder: Path, conversion: Conversion) -> list[str]:
    """Write a file for every rank, the groups and the configuration, and return the warnings."""
    _, system, keywords = conversion
    assert system is not None
    keep_metadata = bool(keywords.get("keep_metadata"))
    policy = policy_for(trace, system, PolicyOptions.of(keywords))
    replayed = replay(trace, system, policy, ReplayOptions.of(keywords))
    policy = replayed.policy
    # ASTRA-sim takes one number of chunks: that under which most bytes travelled.
    counts = caveats.chunk_counts(replayed)
    splits = policy.chunks or max(counts, key=counts.__getitem__, default=1)
    groups = _groups(replayed)
    configuration = astra_files(
        replace(system, scheduler=policy.scheduler, chunks=policy.chunks),
        splits,
        {len(each.members) for each in groups},
    )
    ordering = Ordering(replayed)
    classes = [
        Unrolled(replayed, ordering, number, splits)
        for number in range(len(replayed.program.classes))
    ]
    check_node_count(system, (len(classes[number].nodes) for _, number in replayed.ranks))
    warnings = [
        *replayed.figures.warnings,
        *configuration.warnings,
        *caveats.policy_caveats(replayed, splits),
        *caveats.network_caveats(replayed, system),
        *caveats.node_caveats(classes, keep_metadata),
    ]
    # Numbered from 1, since ASTRA-sim takes 0 for all ranks.
    members = (f'  "{n}": {list(each.members)}' for n, each in enumerate(groups, start=1))
    texts = {
        names.GROUPS: "{\n" + ",\n".join(members) + "\n}\n",
        names.NETWORK: configuration.network,
        names.SYSTEM: configuration.system,
        names.REMOTE_MEMORY: json.dumps({"memory-type": "NO_MEMORY_EXPANSION"}) + "\n",
        names.README: _readme(replayed, warnings),
    }
    encoded = ((name, text.encode(errors="replace")) for name, text in texts.items())
    write_folder(folder, chain(encoded, _rank_files(replayed, classes, groups, keep_metadata)))
    return warnings


def _groups(replayed: Exported) -> list[Communicator]:
    """The instances, with ranks as members, of the groups that exchange something."""
    talking = {each.group for each in replayed.program.exchanges if each.kind}
    instances = {
        each.number: each
        for rank, _ in replayed.ranks
        for each in rank.communicators.values()
        if each.group in talking and len(each.members) > 1
    }
    return [instances[number] for number in sorted(instances)]


def _rank_files(
    replayed: Exported,
    classes: Sequence[Unrolled],
    groups: Sequence[Communicator],
    keep_metadata: bool,
) -> Iterator[tuple[str, bytes]]:
    files = [
        RankFiles(each.nodes, each.graph, rank_class.group_sizes, keep_metadata)
        for each, rank_class in zip(classes, replayed.program.classes, strict=True)
    ]
    sizes_bytes = [each.least_size_bytes for each in files]
    if (size_bytes := sum(sizes_bytes[n] for _, n in replayed.ranks)) > MAX_UNPACKED_BYTES:
        raise ConfigError(
            f"the ranks' files would take {format_bytes(size_bytes)}, over the limit of "
            f"{MAX_UNPACKED_BYTES >> 30} GiB. Use fewer --ranks."
        )
    numbers = {each.number: number for number, each in enumerate(groups, start=1)}
    for rank, number in replayed.ranks:
        own = {g: numbers[c.number] for g, c in rank.communicators.items() if c.number in numbers}
        peers = {peer: link.rank for peer, link in rank.neighbours.items()}
        yield f"{names.PREFIX}.{rank.rank}.et", files[number].encode(rank.rank, own, peers)


def _readme(replayed: Exported, warnings: Sequence[str]) -> str:
    figures = replayed.figures
    streams = f" --streams {figures.streams}" if figures.streams > 1 else ""
    ours = f"itercast simulate . --system {names.NETWORK} --astra-system {names.SYSTEM}{streams}"
    astra = " \\\n      ".join(_ASTRA_COMMAND)
    return (
        f"One training iteration on {figures.ranks} ranks as Chakra traces, written by itercast "
        f"with the fusion {figures.fusion}.\n"
        f"itercast predicts {format_seconds(figures.iteration_s)}. From this folder:\n\n"
        f"    {astra}\n\n"
        f"    {ours}\n\n"
        "ASTRA-sim exits with 0 after a deadlock too. Check that it logs a `finished` for each "
        "rank.\n" + "".join(f"\n- {warning}" for warning in warnings) + "\n"
    )
