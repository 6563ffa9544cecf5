"""Follows the streams, events and resized storages through which FSDP overlaps and frees.

On the CPU, torch's streams and events do nothing. Here they note what a GPU's would enforce.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.cpu import Event, Stream

from itercast_tracegen.pytorch.process_state import watching
from itercast_tracegen.pytorch.recording.events import StreamMark, Wait
from itercast_tracegen.pytorch.recording.recorder import Recorder


class StreamRecorder:
    def __init__(self, recorder: Recorder) -> None:
        self._events = recorder.recording.events
        self._recorder = recorder
        self._numbers: dict[Stream, int] = {torch.cpu.current_stream(): 0}
        self._marks: dict[Event, StreamMark] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        def note_resize(storage: torch.UntypedStorage, size_bytes: int) -> None:
            if size_bytes == 0:
                self._recorder.note_emptied(storage)

        with (
            patch.object(self._recorder, "current_stream", self._number),
            watching(torch.UntypedStorage, "resize_", note_resize),
            patch.multiple(
                Stream,
                record_event=lambda stream: self._record(Event(), stream),
                wait_event=lambda stream, event: self._wait(event, stream),
                wait_stream=lambda us, them: self._wait(self._record(Event(), them), us),
            ),
            patch.multiple(
                Event,
                record=lambda event, stream=None: self._record(event, stream) and None,
                wait=lambda event, stream=None: self._wait(event, stream),
            ),
        ):
            yield

    def _number(self, stream: Stream | None = None) -> int:
        return self._numbers.setdefault(stream or torch.cpu.current_stream(), len(self._numbers))

    def _record(self, event: Event, stream: Stream | None) -> Event:
        self._marks[event] = StreamMark(self._number(stream))
        self._events.append(self._marks[event])
        return event

    def _wait(self, event: Event, stream: Stream | None) -> None:
        if event in self._marks:
            self._events.append(Wait(self._number(stream), self._marks[event]))
