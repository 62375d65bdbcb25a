"""The process that plays snapshots for a peer, which sends it their paths down a pipe."""

import contextlib
import json
import os
import pickle
import select
import subprocess
import sys
from pathlib import Path

import cloudpickle

from elasticrl.errors import RunError
from elasticrl.signals import dying_with_this_process, ignore_leave_signals


class EvaluationWorker:
    """The peer's side. The process stays for further snapshots, to save its slow start."""

    def __init__(self, setup: bytes, output: Path) -> None:
        self._output = output
        with output.open("wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
                preexec_fn=dying_with_this_process(),
            )
        self._send(setup)

    def start(self, snapshot: Path, seed: int) -> None:
        self._send((str(snapshot), seed))

    def answer(self, timeout: float) -> dict | None:
        """The snapshot's `returns` and its `row`; None while it is being played."""
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            return None
        try:
            return dict(json.loads(self._process.stdout.readline()))
        except ValueError:
            raise RunError(self._output.read_text(errors="replace")[-500:].strip()) from None

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()
        self._output.unlink(missing_ok=True)

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `answer` will say why
            cloudpickle.dump(message, self._process.stdin)
            self._process.stdin.flush()


def main() -> None:
    ignore_leave_signals()  # SLURM signals every process of a job, and this is the peer's to end
    # Environments get neither pipe, since they may print, or read in a debugger.
    jobs, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    setup = pickle.load(jobs)  # before the slow imports, for which the peer must not wait

    import gymnasium
    import torch

    from elasticrl.hardware.gpus import choose_device
    from elasticrl.run.folder import read_checkpoint
    from elasticrl.saved import agent_of

    torch.set_num_threads(1)
    episodes, name, options, specs = pickle.loads(setup)
    gymnasium.registry.update(specs)
    device = choose_device(name)
    while True:
        path, seed = pickle.load(jobs)
        snapshot = read_checkpoint(path)
        returns = agent_of(snapshot, path, **options).evaluate(episodes, device=device, seed=seed)
        row = snapshot["learner_state"].get("row")
        print(json.dumps({"returns": returns, "row": row}), file=answers, flush=True)


if __name__ == "__main__":
    main()
