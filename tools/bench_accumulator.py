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

from elasticrl.cluster import Accumulator, Broker, ClusterConfig

#: Each model's label, its float32 numbers, and the updates in a block.
MODELS = [("4 kB", 1 << 10, 300), ("16 MiB", 4 << 20, 20)]
TENSORS = 8
#: As many as CDGPT5 has.
OVERLAPPED = 7_800_000


class Peer:
    def __init__(self, address, numbers, peers, name="", config=None):
        self.parameters = [torch.zeros(numbers // TENSORS).requires_grad_() for _ in range(TENSORS)]
        self.grads = [torch.ones_like(parameter) for parameter in self.parameters]
        self.accumulator = Accumulator(f"{numbers} {peers}{name}", self.parameters, [])
        if config:
            self.accumulator.configure(config)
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


def share_lost(peer, seconds, length=2.0):
    """Of `length` seconds of the trainer's loop, the share that went to no gradient."""
    accumulator, slept, began = peer.accumulator, 0.0, time.perf_counter()
    while (passed := time.perf_counter() - began) < length:
        peer.poll_until(lambda: True)
        if accumulator.has_gradients():
            accumulator.zero_gradients()
        elif accumulator.wants_gradients():
            slept += seconds_each(lambda: time.sleep(seconds), 1)
            for parameter, grad in zip(peer.parameters, peer.grads, strict=True):
                parameter.grad = grad
            accumulator.reduce_gradients(1)
        else:
            accumulator.wait(0.05)
    return 1 - slept / passed


def overlap(rank, address, rounds):
    """Each gradient sleeps for as long as a bare all-reduce of it takes."""
    losses, lengths, flat = {"in turn": [], "overlapped": []}, [], torch.zeros(OVERLAPPED)
    for turn in range(rounds):
        lengths.append(seconds_each(lambda: dist.all_reduce(flat), 10))
        for name, shares in losses.items():
            peer = Peer(address, OVERLAPPED, 2, f"{name} {turn}", ClusterConfig())
            if name == "overlapped":
                peer.accumulator.overlap_reducing()
            peer.poll_until(dist.barrier(async_op=True).is_completed)
            shares.append(share_lost(peer, lengths[-1]))
            peer.accumulator.close()
    if rank == 0:
        print(f"\n| Gradients of {1e3 * statistics.median(lengths):.0f} ms | Lost to reducing |")
        print("|---|---|")
        for name, shares in losses.items():
            print(f"| {name} | {statistics.median(shares):.0%} |", flush=True)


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
