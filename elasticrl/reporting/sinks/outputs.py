"""Opens the destinations of metrics that a config asks for."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from elasticrl.errors import import_extra
from elasticrl.reporting.config import ReportingConfig
from elasticrl.reporting.sink import Sink
from elasticrl.reporting.sinks.console import PlainLines
from elasticrl.reporting.sinks.dashboard.live import Dashboard
from elasticrl.reporting.sinks.dashboard.terminal import is_interactive
from elasticrl.reporting.sinks.files import MetricsFile, TsvFile
from elasticrl.reporting.sinks.run_directory import RunDirectory
from elasticrl.reporting.sinks.trackers.sink import Trackers


def require_trackers(config: ReportingConfig) -> None:
    if config.tensorboard:
        import_extra("tensorboard", "tensorboard")


@contextmanager
def open_sinks(
    config: ReportingConfig, flags: dict[str, Any], directory: RunDirectory
) -> Iterator[list[Sink]]:
    """`flags` are all of the run's settings."""
    require_trackers(config)
    sinks = [
        MetricsFile(directory.localdir),
        TsvFile(directory.localdir),
        PlainLines(flags["total_steps"]),
    ]
    if config.dashboard and is_interactive(sys.stderr):
        sinks.append(Dashboard(flags))
    if config.wandb or config.tensorboard:
        sinks.append(Trackers(config, flags, directory))
    with ExitStack() as stack:
        yield [stack.enter_context(closing(sink)) for sink in sinks]
