"""What the Accumulator costs: alone, and with two peers against a bare Gloo all-reduce.

    python tools/bench_accumulator.py [--rounds N]

The two-peer figures come from alternating blocks in the same pair of processes, on loopback.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

from elasticrl.cluster import Accumulator, Broker

#: Each model's label, its float32 numbers, and the updates in a block.
MODELS = [("4 kB", 1 << 10, 300), ("16 MiB", 4 << 20, 20)]
TENSORS = 8
#: As many as CDGPT5 has.
OVERLAPPED = 7_800_000


class Peer:
    def __init__(self, address, numbers, peers, name=""):
        self.parameters = [torch.zeros(numbers // TENSORS).requires_grad_() for _ in range(TENSORS)]
        self.grads = [torch.ones_like(parameter) for parameter in self.parameters]
        self.accumulator = Accumulator(f"{numbers} {peers}{name}", self.parameters, [])
        self.accumulator.set_virtual_batch_size(peers)
        self.accumulator.connect(address)
        self.poll_until(self.accumulator.connected)

    def poll_until(self, condition):
        accumulator = self.accumulator
        while True:
            accumulator.update()
            if accumulator.wants_state():
                accumulator.set_state(None)
            if accumulator.has_new_state():
                accumulator.state()
            if condition():
                return
            accumulator.wait(0.05)

    def update(self):
        for parameter, grad in zip(self.parameters, self.grads, strict=True):
            parameter.grad = grad
        self.accumulator.reduce_gradients(1)
        self.poll_until(self.accumulator.has_gradients)
        self.accumulator.zero_gradients()


def seconds_each(action, count, clock=time.perf_counter):
    began = clock()
    for _ in range(count):
        action()
    return (clock() - began) / count


def sleeping_updates(peer, seconds, count):
    """Seconds an update, as the trainer's loop goes, and what the sleeps alone took."""
    accumulator, slept, applied, began = peer.accumulator, [], 0, time.perf_counter()
    while applied < count:
        peer.poll_until(lambda: accumulator.has_gradients() or accumulator.wants_gradients())
        if accumulator.has_gradients():
            accumulator.zero_gradients()
            applied += 1
            continue
        slept.append(seconds_each(lambda: time.sleep(seconds), 1))
        for parameter, grad in zip(peer.parameters, peer.grads, strict=True):
            parameter.grad = grad
        accumulator.reduce_gradients(1)
    return (time.perf_counter() - began) / count, statistics.fmean(slept)


def overlap(rank, address, rounds):
    """Each gradient sleeps for as long as an update took when gradients took no time."""
    peers = {name: Peer(address, OVERLAPPED, 2, name) for name in ("in turn", "overlapped")}
    peers["overlapped"].accumulator.overlap_reducing()
    losses, lengths = {name: [] for name in peers}, []
    for _ in range(rounds):
        seconds = torch.tensor(sleeping_updates(peers["in turn"], 0, 20)[0])
        dist.broadcast(seconds, 0)
        lengths.append(seconds.item())
        for name, peer in peers.items():
            dist.barrier()
            each, slept = sleeping_updates(peer, seconds.item(), 50)
            losses[name].append(1 - slept / each)
    if rank == 0:
        print(f"\n| Gradients of {1e3 * statistics.median(lengths):.0f} ms | Lost to reducing |")
        print("|---|---|")
        for name, shares in losses.items():
            print(f"| {name} | {statistics.median(shares):.0%} |", flush=True)
    dist.barrier()
    for peer in peers.values():
        peer.accumulator.close()


def pair(rank, address, rendezvous, rounds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    for label, numbers, count in MODELS:
        peer, flat = Peer(address, numbers, peers=2), torch.zeros(numbers)
        peer.update()
        bare, ours = [], []
        for _ in range(rounds):
            dist.barrier()
            bare.append(seconds_each(lambda flat=flat: dist.all_reduce(flat), count))
            ours.append(seconds_each(peer.update, count))
        ratio = statistics.median(a / b for a, b in zip(ours, bare, strict=True))
        if rank == 0:
            times = (f"{1e3 * statistics.median(column):.2f} ms" for column in (bare, ours))
            print(f"| {label} | {' | '.join(times)} | {ratio:.2f} |", flush=True)
        dist.barrier()
        peer.accumulator.close()
    overlap(rank, address, rounds)
    dist.destroy_process_group()


def alone(address):
    print("| One peer, CPU time | Poll | Update |\n|---|---|---|")
    for label, numbers, count in MODELS:
        peer = Peer(address, numbers, peers=1)
        acc = peer.accumulator

        def poll(acc=acc):
            acc.update()
            return acc.wants_state(), acc.has_new_state(), acc.has_gradients()

        polling = seconds_each(poll, 10_000, time.thread_time)
        updating = seconds_each(peer.update, 5 * count, time.thread_time)
        print(f"| {label} | {1e6 * polling:.1f} µs | {1e6 * updating:.0f} µs |")
        acc.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9, help="blocks of each kind")
    args = parser.parse_args()
    os.environ |= {"ELASTICRL_TOKEN": "", "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    broker = Broker()
    broker.listen("127.0.0.1:0")
    alone(broker.address)

    print("\n| Two peers | Bare all-reduce | Update | Ratio |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        shared = (broker.address, f"{folder}/rendezvous", args.rounds)
        context = multiprocessing.get_context("spawn")
        peers = [context.Process(target=pair, args=(rank, *shared)) for rank in range(2)]
        for peer in peers:
            peer.start()
        for peer in peers:
            peer.join()
    broker.close()
    raise SystemExit(any(peer.exitcode for peer in peers))


if __name__ == "__main__":
    main()
