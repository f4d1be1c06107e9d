"""Messages and progress bars. All of them go to stderr."""

import io
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from prunelab.support.errors import worded

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 15

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_quiet = ContextVar("quiet", default=False)
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


@contextmanager
def quietly(quiet: bool = True) -> Iterator[None]:
    """Suppress notes and progress bars within the block. An outer block that is quiet stays in force."""
    token = _quiet.set(quiet or _quiet.get())
    try:
        yield
    finally:
        _quiet.reset(token)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Collect the block's warnings in a list instead of showing them."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def note(message: str) -> None:
    if not _quiet.get():
        _console.print(worded(message))


def warn(message: str) -> None:
    """Show a warning, even when quiet, since it bears on whether the figures can be trusted."""
    message = worded(message)
    messages = _collected.get()
    if messages is None:
        _console.print(f"Warning: {message}", style="yellow")
    elif message not in messages:
        messages.append(message)


def progress(items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    """Yield the items, with a progress bar. Without a terminal, a long phase prints an occasional line instead."""
    if _quiet.get():
        yield from items
        return
    if not (_console.is_terminal or _console.is_jupyter):
        started = shown = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            if done < total and (now := time.monotonic()) - shown >= SECONDS_BETWEEN_LINES:
                left, shown = timedelta(seconds=round((now - started) * (total - done) / done)), now
                note(f"{label}: {done:,} of {total:,}, about {left} left")
        return
    columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=_console, transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total=total)


@contextmanager
def silenced() -> Iterator[None]:
    """Suppress logging, warnings and stderr. A failed export, for one, prints its graph and pages of advice."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


@contextmanager
def native_output() -> Iterator[list[str]]:
    """Capture stdout and stderr, those of compiled code included. On exit the list holds all of it as one string."""
    printed: list[str] = []
    with tempfile.TemporaryFile() as file, silenced(), redirect_stdout(io.StringIO()):
        saved = {stream: os.dup(stream) for stream in (1, 2)}
        try:
            for stream in saved:
                os.dup2(file.fileno(), stream)
            yield printed
        finally:
            for stream, copy in saved.items():
                os.dup2(copy, stream)
                os.close(copy)
            file.seek(0)
            printed.append(file.read().decode(errors="replace"))
