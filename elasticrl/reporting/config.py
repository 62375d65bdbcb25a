"""Settings of a run's name, folder and logs."""

import logging
from dataclasses import dataclass

from elasticrl.errors import UserError, require_positive
from elasticrl.settings import LOCAL, setting


@dataclass
class ReportingConfig:
    default_role = LOCAL

    #: With `entity` and `group`, names the run. Peers that share the three train together.
    project: str = "elasticrl"
    #: The run's own name. It defaults to the config's name, or with none to the environment's.
    group: str = "nethack"
    #: The wandb user or team.
    entity: str | None = None
    #: Where checkpoints and logs go, and where a run resumes from: a folder, or a URL such as
    #: `s3://bucket/run`.
    savedir: str = setting("runs/${project}/${group}", path=True)
    #: This peer's name. `${uid:}` is the host, the process id and two random words.
    local_name: str = "${uid:}"
    #: This peer's own folder.
    localdir: str = setting("${savedir}/peers/${local_name}", path=True)
    #: The format of the text log's lines, for Python's `logging`.
    log_fmt: str = "[%(asctime)s %(levelname)s] %(message)s"
    #: Seconds between rows of metrics.
    log_interval: float = 20.0
    #: Also log a row whenever the trained steps pass a multiple of this, so that runs line up.
    log_interval_steps: int | None = None
    #: Add a line to `metrics.jsonl` for every update, with its lineage and contributors.
    audit: bool = False
    #: Show a live dashboard when standard error is a terminal.
    dashboard: bool = True
    #: Log the group's curves to one wandb run, named by `entity`, `project` and `group`.
    wandb: bool = False
    #: With `wandb`, also log each peer's own statistics to a run of its own.
    wandb_per_peer: bool = False
    #: With `wandb`, upload the finished run's `checkpoint.tar` as an artifact.
    wandb_artifact: bool = False
    #: Log the group's curves to `savedir/tensorboard`. Needs the `tensorboard` extra.
    tensorboard: bool = False
    #: With `tensorboard`, also log each peer's own statistics in its own folder.
    tensorboard_per_peer: bool = False
    #: Seconds that a peer, having saved and left, waits for wandb and TensorBoard to finish.
    tracker_timeout: float = 30.0

    def check(self) -> None:
        require_positive(self, "log_interval", "log_interval_steps")
        require_positive(self, "tracker_timeout", or_zero=True)
        for key in ("project", "group", "savedir", "local_name", "localdir"):
            if not getattr(self, key):
                raise UserError(f"{key} must not be empty.")
        try:
            logging.Formatter(self.log_fmt).format(logging.makeLogRecord({}))
        except (ValueError, TypeError) as error:
            raise UserError(f"log_fmt is not a format for Python's logging: {error}.") from error


def group_name(run: ReportingConfig) -> str:
    return "/".join(filter(None, (run.entity, run.project, run.group)))
