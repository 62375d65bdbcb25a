"""The calls to wandb and TensorBoard. A method may return a sentence for the peer's log."""

import os
from types import MappingProxyType
from typing import Any

from elasticrl.reporting.sink import STEPS


class WandbClient:
    def open(self, **options: Any) -> str:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # The machine, the console and the program here are not the trainer's.
        settings = wandb.Settings(
            console="off",
            disable_job_creation=True,
            save_code=False,
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
        )
        self._run = wandb.init(**options, resume="allow", allow_val_change=True, settings=settings)
        self._run.define_metric(STEPS)
        self._defined = {STEPS}
        place = os.path.dirname(self._run.dir) if self._run.offline else self._run.url
        return f"Logging to wandb: {place}"

    def log(self, values: dict[str, float], time: float) -> None:
        """Without `step=`, which makes wandb drop rows after a resume from an older checkpoint."""
        for key in sorted(values.keys() - self._defined):
            self._run.define_metric(key, step_metric=STEPS)
        self._defined.update(values)
        self._run.log(values)

    log_late = log

    def upload(self, path: str) -> None:
        self._run.log_artifact(path, name=f"checkpoint-{self._run.id}", type="model")

    def close(self) -> None:
        self._run.finish()


class TensorBoardClient:
    def open(self, folder: str) -> str:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(os.path.abspath(folder))
        self._has_begun = False
        return f"Logging to TensorBoard: {folder}"

    def log(self, values: dict[str, float], time: float) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        if not self._has_begun:
            # Hides what an earlier leader logged beyond the checkpoint that the run resumed from.
            start = SessionLog(status=SessionLog.START)
            self._writer.add_event(
                Event(wall_time=time, step=int(values[STEPS]), session_log=start)
            )
            self._has_begun = True
        self._add(values, int(values[STEPS]), time)

    def log_late(self, values: dict[str, float], time: float) -> None:
        """At steps that the other curves have passed, and which must hide nothing of them."""
        self._add({key: x for key, x in values.items() if key != STEPS}, int(values[STEPS]), time)

    def _add(self, values: dict[str, float], step: int, time: float) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        scalars = [Summary.Value(tag=key, simple_value=value) for key, value in values.items()]
        self._writer.add_event(Event(wall_time=time, step=step, summary=Summary(value=scalars)))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


Client = WandbClient | TensorBoardClient
CLIENTS: MappingProxyType[str, type[Client]] = MappingProxyType(
    {"wandb": WandbClient, "tensorboard": TensorBoardClient}
)
