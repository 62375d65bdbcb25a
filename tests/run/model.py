"""Does random things to small real runs, and checks after each what must always hold.

    python -m tests.run.model FIRST_SEED COUNT

A seed fixes the choices that a sequence makes, but not its peers' timing. The folder of one that
fails is kept.
"""

import contextlib
import errno
import itertools
import logging
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from elasticrl.cluster import Broker
from tests.run.oracle import Oracle, rows_of, saved_in
from tools.faults import storage
from tools.faults.processes import ENVIRONMENT, Nursery, Process

LENGTH, PATIENCE, ENDLESS, MOST_PEERS = 8, 90, 10**9, 3
TOY = """
-cn debug env.name=tests.run.toys:Restless addons=[tests.run.toys:Tripwire] audit=true
log_interval_steps=1 peer_timeout=30 checkpoint_history_interval=1e-9 checkpoint_history_keep=3
env.kwargs.seconds=0.003
"""


@dataclass
class Team:
    """Peers that are given one group, and its present settings."""

    group: str
    seed: int | None
    rate: float = 1e-3


@dataclass(eq=False)
class Folder:
    path: Path
    team: Team
    is_full: bool = False
    #: The furthest that it has been, and whether it has saved since it was last tampered with.
    floor: tuple[str, int] = ("", 0)
    is_sorted: bool = True
    #: The lineage that a peer had to leave elsewhere, and where.
    rescued: list[tuple[str, Path]] = field(default_factory=list)

    @property
    def saved(self):
        return saved_in(self.path / "checkpoint.tar")

    @property
    def orders(self):
        return self.path.with_name(f"{self.path.name}.orders")


@dataclass(eq=False)
class Peer:
    process: Process
    folder: Folder
    label: tuple[int | None, float]
    _rows: list = field(default_factory=list)

    @property
    def rows(self):
        file = self.folder.path / "peers" / self.process.name / "metrics.jsonl"
        self._rows += rows_of(file, len(self._rows))
        return self._rows

    @property
    def updates(self):
        return [row for row in self.rows if "lineage" in row]

    @property
    def said(self):
        lines = self.process.output.read_text().splitlines() if self.process.output.exists() else []
        return "\n".join(line for line in lines if " steps/s" not in line)


class World:
    def __init__(self, seed, root, nursery, broker):
        self.random, self.root, self.nursery, self.broker = (
            random.Random(seed),
            root,
            nursery,
            broker,
        )
        self.folders, self.peers, self.oracle = [], [], Oracle()
        self._names = (f"{root.name}-{number}" for number in itertools.count())

    # What can be done. Each returns False if it cannot be, just now.

    def start(self):
        idle = [each for each in self.folders if not self._peers_of(each.team)]
        if len(self.peers) >= MOST_PEERS:
            return False
        if not idle or self.random.random() < 0.15:
            idle = [self._new_folder(Team(next(self._names), self.random.choice([None, 1, 2])))]
        folder = self.random.choice(idle)
        if self.random.random() < 0.3:
            folder.team.rate *= 0.5
        return self._admit(folder)

    def join(self):
        if not 0 < len(self.peers) < MOST_PEERS:
            return False
        team = self.random.choice(self.peers).folder.team
        disks = [each for each in self.folders if each.team is team]
        return self._admit(self.random.choice([*disks, None]) or self._new_folder(team))

    def refuse(self):
        if not (trained := [each for each in self.folders if each.saved and not each.rescued]):
            return False
        folder = self.random.choice(trained)
        ways = [["seed=7"], ["algorithm=impala"], ["env.name=tests.toys:Drowsy-v0"]]
        if self._peers_in(folder):
            elsewhere = f"savedir={self.root / 'nowhere'}"
            ways += [["seed=7", elsewhere], ["adam_learning_rate=1"], ["group=other"]]
        peer = self._launch(folder, *self.random.choice(ways))
        self._wait_for_exit(peer, 2)
        assert re.search("group=|savedir=", peer.said), peer.said
        assert not (folder.path / "peers" / peer.process.name).exists()
        assert not (self.root / "nowhere").exists()
        return True

    def signal(self):
        return self._end(lambda peer: peer.process.send(signal.SIGTERM))

    def crash(self):
        def trip(peer):
            peer.process.expected.add(3)
            (self.root / f"{peer.process.name}.trip").touch()

        return self._end(trip)

    def kill(self):
        if not self.peers:
            return False
        peer = self.random.choice(self.peers)
        peer.process.send(signal.SIGKILL, "tree")
        self._wait_for_exit(peer)
        peer.folder.is_sorted = False  # it may have died between two files
        return True

    def finish(self):
        ready = [f for f in self.folders if f.saved and not self._peers_of(f.team)]
        if not (ready := [each for each in ready if not each.is_full]):
            return False
        first = self.random.choice(ready)
        disks = [first, *self.random.choice([[], [first], [None]])]
        disks = [each or self._new_folder(first.team) for each in disks]
        left = (saved_in(file) for f in self.folders for _, file in f.rescued)
        total = max(each.steps for each in (first.saved, *filter(None, left))) + 200
        settings = [f"total_steps={total}", f"min_peers={len(disks)}"]
        if self.random.random() < 0.2:
            settings += [f"eval_interval={ENDLESS}", "eval_episodes=2"]
        peers = [self._launch(each, *settings) for each in disks]
        for peer in peers:
            peer.process.expected.add(0)
        for peer in peers:
            self._wait_for_exit(peer)
            assert "Finished" in peer.said, peer.said
        assert len({each.saved for each in disks}) == 1 and first.saved.steps >= total
        for folder in disks:
            self._check_taken_up(folder, first.saved.lineage)
            folder.is_sorted = True
            if len(settings) > 2:
                assert any(folder.path.glob("peers/*/evaluations.jsonl"))
        return True

    def copy(self):
        if not (trained := [each for each in self.folders if each.saved]):
            return False
        source = self.random.choice(trained)
        team = self.random.choice([source.team, replace(source.team, group=next(self._names))])
        copy = self._new_folder(team)
        with self._frozen(self._peers_in(source)):
            shutil.copytree(source.path, copy.path, symlinks=True)
        copy.is_sorted = source.is_sorted and not self._peers_in(source)
        return True

    def move(self):
        if not (idle := [each for each in self._idle() if not each.is_full]):
            return False
        folder = self.random.choice(idle)
        folder.path = folder.path.rename(self.root / next(self._names))
        return True

    def roll_back(self):
        if not (
            idle := [each for each in self._idle() if any(each.path.glob("checkpoint_v*.tar"))]
        ):
            return False
        folder = self.random.choice(idle)
        earlier = self.random.choice(sorted(folder.path.glob("checkpoint_v*.tar")))
        shutil.copy(earlier, folder.path / "checkpoint.tar")
        folder.floor, folder.is_sorted = ("", 0), False
        for _, file in folder.rescued:
            file.unlink(missing_ok=True)
        folder.rescued.clear()
        return True

    def fork(self):
        if not (trained := [each for each in self.folders if each.saved]):
            return False
        parent, seed = self.random.choice(trained), self.random.choice([3, 4])
        child = self._new_folder(Team(next(self._names), seed, 2e-3))
        settings = [f"seed={seed}", "adam_learning_rate=2e-3", f"total_steps={ENDLESS}"]
        arguments = [str(parent.path), str(child.path), *settings, "--no-train"]
        process = self.nursery.start(next(self._names), "fork", arguments)
        process.expected.add(0)
        self._until(lambda: process.status is not None, "a fork")
        self.oracle.begin(child.saved.lineage, child.saved.version, (seed, 2e-3))
        return True

    def fill(self):
        if not (roomy := [peer.folder for peer in self.peers if not peer.folder.is_full]):
            return False
        folder = self.random.choice(roomy)
        folder.is_full, folder.is_sorted = True, False
        storage.announce(folder.orders, 1e6, code=errno.ENOSPC)
        self._train_on(self._peers_in(folder)[0])
        return True

    def free(self):
        for folder in (full := [each for each in self.folders if each.is_full]):
            self._make_room(folder)
        return bool(full)

    def run(self, done):
        weights = {"start": 4, "join": 3, "signal": 4, "kill": 2, "finish": 3, "roll_back": 2}
        names = "start join refuse signal crash kill finish copy move roll_back fork fill free"
        bag = [name for name in names.split() for _ in range(weights.get(name, 1))]
        for _ in range(LENGTH):
            while not getattr(self, name := self.random.choice(bag))():
                pass
            done.append(name)
            self.check()
        while self.signal():
            self.check()

    def check(self):
        self.nursery.poll()
        for peer in self.peers:
            self._learn_from(peer)
        for folder in (each for each in self.folders if each.saved):
            (run_id, steps), saved = folder.floor, folder.saved
            if saved.run_id == run_id:
                assert saved.steps >= steps, f"{folder.path} went back"
            elif run_id:
                assert saved_in(folder.path / f"checkpoint.tar.displaced-{run_id}").steps >= steps
            folder.floor = saved.run_id, saved.steps
        for folder in self._idle():
            self.oracle.check_table(folder.path)
            if folder.is_sorted:
                self.oracle.check_files(folder.path)

    # The steps that those share.

    def _admit(self, folder):
        self._make_room(folder)
        before, company = folder.saved, self._peers_of(folder.team)
        peer = self._launch(folder)
        peer.process.expected.add(2)
        self._until(lambda: peer.process.status or len(peer.updates) > 2, "training")
        if peer.process.status:
            assert "never merge" in peer.said and company, peer.said
            assert company[0].updates[-1]["run_id"] != folder.saved.run_id
            return True
        peer.process.expected.clear()
        self.peers.append(peer)
        self._learn_from(peer)
        if not company:
            first = peer.updates[0]["lineage"]
            assert (
                not before
                or before.lineage in self.oracle.ancestry(first)[1:]
                or folder.rescued
                or "Took up" in peer.said
            )
        for other in company:  # which may be giving way
            self._until(
                lambda o=other: o.updates[-1]["run_id"] == peer.updates[-1]["run_id"], "one run"
            )
            self._train_on(other)
        self._check_taken_up(folder, self._latest_of(peer))
        return True

    def _check_taken_up(self, folder, lineage):
        for each, file in folder.rescued:
            kept = folder.path.glob("checkpoint.tar*")
            assert each in self.oracle.ancestry(lineage) or self._is_kept(each, [*kept, file])
        folder.rescued.clear()

    def _is_kept(self, lineage, files):
        held = list(filter(None, map(saved_in, files)))
        for peer in self.peers:  # which may have saved a moment ago
            self._learn_from(peer)
        return any(lineage in self.oracle.ancestry(each.lineage) for each in held)

    def _end(self, cause):
        """All that it has trained is in its folder; or where it says; or with those who stay."""
        if not self.peers:
            return False
        peer = self.random.choice(self.peers)
        folder = peer.folder
        peer.process.expected |= {2} if folder.is_full else set()
        cause(peer)
        self._wait_for_exit(peer)
        last = peer.updates[-1]["lineage"]
        if self._is_kept(last, folder.path.glob("checkpoint.tar*")):
            folder.is_sorted = not folder.is_full and not self._peers_in(folder)
        elif place := re.search(r"are in (\S+), where the same command", peer.said):
            assert folder.is_full and peer.process.status
            assert saved_in(place[1]).lineage == last
            folder.rescued.append((last, Path(place[1])))
        else:
            assert folder.is_full, peer.said
            other, version = self._peers_of(folder.team)[0], peer.updates[-1]["model_version"]
            self._until(lambda: other.updates[-1]["model_version"] > version, "more updates")
            assert last in self.oracle.ancestry(self._latest_of(other))
        return True

    def _launch(self, folder, *settings):
        name, team = next(self._names), folder.team
        own = [f"savedir={folder.path}", f"group={team.group}", f"local_name={name}"]
        own += [f"seed={team.seed or 'null'}", f"adam_learning_rate={team.rate}"]
        own += [f"connect={self.broker.address}", f"total_steps={ENDLESS}"]
        own += [f"tripwire={self.root / name}.trip"]
        own += [f"checkpoint_interval={self.random.choice([0.25, 300])}"]
        arguments = [*TOY.split(), *own, *settings]
        process = self.nursery.start(name, "peer", arguments, [folder.orders, f"{folder.path}/"])
        return Peer(process, folder, (team.seed, team.rate))

    def _wait_for_exit(self, peer, status=None):
        peer.process.expected |= set() if status is None else {status}
        self._until(lambda: peer.process.status is not None, f"{peer.process.name} to exit")
        self.peers = [each for each in self.peers if each is not peer]
        for each in (peer, *self.peers):
            self._learn_from(each)

    def _train_on(self, peer):
        count = len(peer.updates)
        self._until(lambda: len(peer.updates) > count + 2, "more updates")
        self._learn_from(peer)

    def _latest_of(self, peer):
        lineage = peer.updates[-1]["lineage"]
        for each in self.peers:
            self._learn_from(each)
        return lineage

    def _learn_from(self, peer):
        self.oracle.learn(peer.rows, peer.label)

    def _until(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            time.sleep(0.05)
            self.nursery.poll()

    @contextlib.contextmanager
    def _frozen(self, peers):
        for peer in peers:
            peer.process.send(signal.SIGSTOP)
        time.sleep(0.05 * bool(peers))
        yield
        for peer in peers:
            peer.process.send(signal.SIGCONT)

    def _make_room(self, folder):
        folder.orders.unlink(missing_ok=True)
        folder.is_full = False

    def _new_folder(self, team):
        self.folders.append(Folder(self.root / next(self._names), team))
        return self.folders[-1]

    def _peers_of(self, team):
        return [peer for peer in self.peers if peer.folder.team is team]

    def _peers_in(self, folder):
        return [peer for peer in self.peers if peer.folder is folder]

    def _idle(self):
        return [each for each in self.folders if each.saved and not self._peers_in(each)]


def main(first, count):
    top, done, failed = Path(tempfile.mkdtemp(prefix="runs-model-")), Counter(), []
    os.environ.update(ENVIRONMENT, XDG_STATE_HOME=str(top), XDG_CONFIG_HOME=str(top))
    logging.disable(logging.WARNING)
    nursery, broker = Nursery(top, PATIENCE), Broker()
    broker.listen("127.0.0.1:0")
    with contextlib.closing(nursery), contextlib.closing(broker):
        for seed in range(first, first + count):
            (root := top / f"s{seed}").mkdir()
            steps = []
            try:
                World(seed, root, nursery, broker).run(steps)
                shutil.rmtree(root)
            except Exception:
                logging.exception("Sequence %d failed after %s. See %s", seed, steps, root)
                failed.append(seed)
                for process in nursery.running.values():
                    process.expected |= {0, 1, 2, 3}
                    process.send(signal.SIGKILL, "tree")
                shutil.rmtree(top / "elasticrl/rescued", ignore_errors=True)
            done.update(steps)
    print(f"{count - len(failed)} of {count} sequences held: {dict(sorted(done.items()))}")
    if not failed:
        shutil.rmtree(top)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
