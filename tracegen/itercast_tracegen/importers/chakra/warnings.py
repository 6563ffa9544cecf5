"""What the reader decides about a file, in the words of its warnings."""

from enum import Enum


class Judgment(Enum):
    """`count` is the number of nodes on the lowest rank that it concerns."""

    WRAPPERS = (
        "{count} node(s) typed as communication have no kind and no size. They are the host's "
        "wrappers around the real ones, and count as host time."
    )
    CONTROLS_IGNORED = (
        "ctrl_deps were ignored: as in traces converted from PyTorch, they name each call's "
        "parent and are no ordering."
    )
    CONTROLS_ONLY = (
        "The files have no header, like those of November 2023, so the edges were read from "
        "field 4 (ctrl_deps)."
    )
    CONTROLS_USED = "The ctrl_deps of {count} node(s) were read as edges, beside data_deps."
    REORDERED = "Some nodes came before those that they wait for, and were moved behind them."
    NANOSECONDS = (
        "Chakra's text converter copies nanoseconds into duration_micros, so the durations were "
        "divided by 1000."
    )
    NO_COLLECTIVE = (
        "{count} collective(s) that the text converter wrote for NONE take no time here."
    )
    LOST_DIMENSIONS = (
        "The text converter lost which dimensions this hybrid workload's collectives span, so "
        "all of them span all ranks. Give itercast the text workload instead."
    )
    ELEMENTS = (
        "comm_size and tensor_size were read as elements of {element_bytes} byte(s), as "
        "--element-bytes says."
    )
    STAGE_PRODUCTS = (
        "STAGE counts a multiply-add once and only an operator's output. The num_ops of its matrix "
        "products were doubled, and run at the {dtype} peak. Memory traffic is too low."
    )
    ESTIMATED = (
        "{count} compute node(s) have no duration, and are timed from num_ops and tensor_size. "
        "Those not known to be matrix products run at the accelerator's vector peak. A "
        "duration_micros on each would replace the estimate."
    )
    INSTANT = (
        "{count} compute node(s) have num_ops but no duration, and take no time, since the others "
        "have one. Give them a duration_micros if they took a microsecond or more."
    )
    UNSIZED = "{count} collective(s) have no comm_size, so only --recorded can replay the trace."
    NOT_WAITED_FOR = (
        "Nothing waits for {count} collective(s), so a replay hides them behind compute, and "
        "only the iteration's end waits. The real run may have been slower. Name each in the "
        "data_deps of the node that uses its result."
    )
    UNMODELLED = (
        "{count} memory or storage node(s) are not simulated. They take their recorded "
        "duration, or no time."
    )
    METADATA = "{count} metadata node(s) are kept, and not simulated."
    INVALID = "{count} node(s) of the type 0 (invalid) are kept, and not simulated."
    NO_WORK = "Rank {rank} has no work, and got one empty node."
    ONE_MICRO_BATCH = (
        "The file is a part of an .etz, whose schedule it lacks, so one micro-batch is replayed. "
        "Read the .etz itself, or the whole unpacked folder."
    )
