"""Reads one rank's file. Its groups and peers are placed later, with all ranks in view."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, compress, count
from operator import attrgetter, truediv

from msgspec.structs import replace

from itercast_schemas.chakra_batches import BatchDecoder
from itercast_schemas.errors import ConfigError, TraceError
from itercast_schemas.nodes import Collective, Compute, Cost, Node, OperatorKind, Phase
from itercast_schemas.trace import Lane
from itercast_tracegen.importers.chakra.dialects import Dialect, read_dialect
from itercast_tracegen.importers.chakra.edges import (
    in_running_order,
    renumbered,
    with_edges,
    without,
)
from itercast_tracegen.importers.chakra.groups import Definitions
from itercast_tracegen.importers.chakra.node_kinds import GroupKey, Interpreter, Role, new_decoder
from itercast_tracegen.importers.chakra.warnings import Judgment

_NOTHING = Compute(id=0, name="(no work)", cost=Cost(kind=OperatorKind.OPAQUE), measured_s=0.0)
_JUDGMENT_OF_ROLE = {
    Role.WRAPPER: Judgment.WRAPPERS,
    Role.UNMODELLED: Judgment.UNMODELLED,
    Role.METADATA: Judgment.METADATA,
    Role.INVALID: Judgment.INVALID,
}
# Equal durations share their memory.
_seconds = lru_cache(maxsize=4096)(truediv)


@dataclass(eq=False)
class Body:
    """Work that several ranks may share. Its groups and peers are places in a file's lists."""

    nodes: tuple[Node, ...]
    lanes: tuple[Lane, ...]
    bound: list[int]
    """The places of the nodes that name a group or a peer."""


@dataclass(eq=False)
class RankFile:
    body: Body
    groups: tuple[GroupKey, ...]
    peers: tuple[int, ...]
    own_ranks: set[int]
    definitions: Definitions
    dialect: Dialect
    metadata: tuple[bytes, ...]
    judgments: Counter[Judgment]
    """How many nodes each one concerns."""
    ids: Sequence[int] | None = None
    """Its node ids, where the body is that of a file with others."""

    def nodes(self) -> Sequence[Node]:
        if self.ids is None:
            return self.body.nodes
        ids = {node.id: own for node, own in zip(self.body.nodes, self.ids, strict=True)}
        return [renumbered(node, ids) for node in self.body.nodes]


class RankReader:
    """Reads the files of one set, whose ranks have much in common even where none are alike."""

    def __init__(self, element_bytes: int | None) -> None:
        self._element_bytes = element_bytes
        self._decoder = new_decoder()

    def read(self, records: Iterator[bytes], has_more: bool) -> RankFile:
        dialect, records = read_dialect(records)
        reader = _Reader(dialect, self._element_bytes)
        reader.read(records, self._decoder, has_more)
        return reader.finish()


class _Reader:
    def __init__(self, dialect: Dialect, element_bytes: int | None) -> None:
        self._dialect = dialect
        self._element_bytes = element_bytes
        self._found = Interpreter(dialect, element_bytes)
        self._nodes: list[Node] = []
        self._controls: dict[int, Sequence[int]] = {}
        self._metadata: dict[int, bytes] = {}
        self._bound: set[int] = set()
        self._judgments: Counter[Judgment] = Counter()

    def read(self, records: Iterator[bytes], decoder: BatchDecoder, has_more: bool) -> None:
        """Every node passes through this loop, so it does as little as it can."""
        found, add, intern = self._found, self._nodes.append, sys.intern
        decoded = chain.from_iterable(decoder.decode(records, found.interpret, has_more))
        with_controls = 0
        for record, node_id, name, deps, controls, ticks, foreign, (blank, per_s, role) in decoded:
            if role and (blank := self._noted(role, node_id, name, blank, record)) is _NOTHING:
                foreign = b""
            assert blank is not None
            if controls:
                with_controls += 1
                if not found.from_pytorch:
                    self._controls[node_id] = controls[:]
            add(
                replace(
                    blank,
                    id=node_id,
                    name=intern(name) if found.from_pytorch else name,
                    deps=deps,
                    measured_s=_seconds(ticks, per_s) if ticks and per_s else blank.measured_s,
                    foreign=foreign,
                )
            )
        self._judgments[Judgment.CONTROLS_IGNORED] = with_controls

    def _noted(
        self, role: Role, node_id: int, name: str, blank: Node | None, record: bytes
    ) -> Node:
        if role is not Role.BOUND:
            if not record:
                raise TraceError(f"damaged: an empty record follows {len(self._nodes):,} nodes.")
            self._judgments[_JUDGMENT_OF_ROLE[role]] += 1
        elif self._dialect.from_text and name.endswith("_NONE") and isinstance(blank, Collective):
            self._judgments[Judgment.NO_COLLECTIVE] += 1
            return _NOTHING
        else:
            self._bound.add(node_id)
        if blank is None:
            self._metadata[node_id] = record
        return blank or _NOTHING

    def finish(self) -> RankFile:
        found = self._found
        self._judge_units()
        nodes = self._ordered()
        if self._metadata:
            nodes = without(nodes, set(self._metadata))
        if found.is_ours:
            ids = {node.id: node.id for node in nodes}
            for place, node in enumerate(nodes):
                nodes[place] = renumbered(node, ids)
        if not nodes:
            self._judgments[Judgment.NO_WORK] = 1
            nodes = [
                replace(_NOTHING, id=min({*range(len(self._metadata) + 1)} - {*self._metadata}))
            ]
        lanes = tuple(found.lanes) or (Lane("device"),)
        if not found.is_ours:
            self._settle_times(nodes, lanes)
        bound = list(compress(count(), map(self._bound.__contains__, map(attrgetter("id"), nodes))))
        self._judge_collectives(nodes, bound)
        return RankFile(
            body=Body(tuple(nodes), lanes, bound),
            groups=tuple(found.groups),
            peers=tuple(found.peers),
            own_ranks=found.own_ranks,
            definitions=found.definitions,
            dialect=self._dialect,
            metadata=tuple(self._metadata.values()),
            judgments=+self._judgments,
        )

    def _judge_units(self) -> None:
        dialect, judgments = self._dialect, self._judgments
        judgments[Judgment.ONE_MICRO_BATCH] = self._found.has_segments
        if self._found.is_ours:
            if self._element_bytes:
                raise ConfigError("itercast wrote it, in bytes. Leave out --element-bytes.")
            return
        if dialect.is_stage and not self._element_bytes:
            raise ConfigError(
                "STAGE wrote it, so its sizes count elements and not bytes. Give the size of one "
                "with --element-bytes: 2 for bf16 or fp16, 4 for fp32."
            )
        judgments[Judgment.ELEMENTS] = bool(self._element_bytes)
        judgments[Judgment.STAGE_PRODUCTS] = dialect.is_stage
        judgments[Judgment.NANOSECONDS] = bool(dialect.from_text)
        judgments[Judgment.LOST_DIMENSIONS] = (
            dialect.from_text.startswith("HYBRID")
            and "DLRM" not in dialect.from_text
            and list(self._found.groups) == [None]
        )

    def _ordered(self) -> list[Node]:
        nodes, judgments = self._nodes, self._judgments
        if self._controls and not self._found.from_pytorch:
            joined = with_edges(nodes, self._controls)
            only_edges = self._dialect.header is None and not any(node.deps for node in nodes)
            if only_edges or _is_sound(joined):
                nodes = joined
                used = Judgment.CONTROLS_ONLY if only_edges else Judgment.CONTROLS_USED
                judgments[used] = judgments.pop(Judgment.CONTROLS_IGNORED)
        ordered = in_running_order(nodes)
        judgments[Judgment.REORDERED] = ordered is not nodes
        return ordered

    def _settle_times(self, nodes: list[Node], lanes: tuple[Lane, ...]) -> None:
        """No duration means "estimate it", unless others of its kind have one."""
        if not any(node.measured_s is None and type(node) is Compute for node in nodes):
            return
        untimed, any_timed = [], False
        for place, node in enumerate(nodes):
            if isinstance(node, Compute) and node.cost.kind is not OperatorKind.OPAQUE:
                if node.measured_s is None:
                    untimed.append(place)
                elif not lanes[node.lane].is_host:
                    any_timed = True
        self._judgments[Judgment.INSTANT if any_timed else Judgment.ESTIMATED] = len(untimed)
        for place in untimed if any_timed else ():
            nodes[place] = replace(nodes[place], measured_s=0.0)

    def _judge_collectives(self, nodes: list[Node], bound: list[int]) -> None:
        calls = {at: node for at in bound if isinstance(node := nodes[at], Collective)}
        self._judgments[Judgment.UNSIZED] = sum(node.unsized for node in calls.values())
        loose = {
            node.id
            for node in calls.values()
            if node.phase is not Phase.OPTIMIZER and not node.gradient
        }
        if loose:
            loose.difference_update(chain.from_iterable(map(attrgetter("deps"), nodes)))
        places = reversed(range(len(nodes)))
        last_compute = next((at for at in places if isinstance(nodes[at], Compute)), -1)
        # The iteration's end waits for those that only follow the last compute.
        if any(
            node.id in loose and (at < last_compute or nodes[last_compute].id not in node.deps)
            for at, node in calls.items()
        ):
            self._judgments[Judgment.NOT_WAITED_FOR] = len(loose) if last_compute >= 0 else 0


def _is_sound(nodes: list[Node]) -> bool:
    try:
        in_running_order(nodes)
    except TraceError:
        return False
    return True
