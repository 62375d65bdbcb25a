"""Opens the destinations of metrics that a config asks for."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from elasticrl.reporting.config import ReportingConfig
from elasticrl.reporting.console import PlainLines
from elasticrl.reporting.files import MetricsFile, TsvFile
from elasticrl.reporting.run_directory import RunDirectory
from elasticrl.reporting.sink import Sink


@contextmanager
def open_sinks(
    config: ReportingConfig, flags: dict[str, Any], directory: RunDirectory
) -> Iterator[list[Sink]]:
    """`flags` are all of the run's settings."""
    sinks = [
        MetricsFile(directory.localdir),
        TsvFile(directory.localdir),
        PlainLines(flags["total_steps"]),
    ]
    with ExitStack() as stack:
        yield [stack.enter_context(closing(sink)) for sink in sinks]
