"""Follows the streams, events and resized storages through which FSDP overlaps and frees.

On the CPU, torch's streams and events do nothing. Here they note what a GPU's would enforce.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.cpu import Event, Stream

from itercast_tracegen.pytorch.process_state import patched
from itercast_tracegen.pytorch.recording.events import Mark, Wait
from itercast_tracegen.pytorch.recording.recorder import Recorder


class Streams:
    def __init__(self, recorder: Recorder) -> None:
        self._events = recorder.recording.events
        self._recorder = recorder
        self._numbers: dict[Stream, int] = {torch.cpu.current_stream(): 0}
        self._marks: dict[Event, Mark] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def resize_and_note(storage: torch.UntypedStorage, size_bytes: int) -> Any:
            if size_bytes == 0:
                self._recorder.note_emptied(storage)
            return resize(storage, size_bytes)

        changes: list[tuple[Any, str, Any]] = [
            (self._recorder, "current_stream", self._number),
            (torch.UntypedStorage, "resize_", resize_and_note),
            (Stream, "record_event", lambda stream: self._record(Event(), stream)),
            (Stream, "wait_event", lambda stream, event: self._wait(event, stream)),
            (Stream, "wait_stream", lambda us, them: self._wait(self._record(Event(), them), us)),
            (Event, "record", lambda event, stream=None: self._record(event, stream) and None),
            (Event, "wait", lambda event, stream=None: self._wait(event, stream)),
        ]
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(patched(*change))
            yield

    def _number(self, stream: Stream | None = None) -> int:
        return self._numbers.setdefault(stream or torch.cpu.current_stream(), len(self._numbers))

    def _record(self, event: Event, stream: Stream | None) -> Event:
        self._marks[event] = Mark(self._number(stream))
        self._events.append(self._marks[event])
        return event

    def _wait(self, event: Event, stream: Stream | None) -> None:
        if event in self._marks:
            self._events.append(Wait(self._number(stream), self._marks[event]))
