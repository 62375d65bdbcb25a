"""The round's decisions, simulated with up to 256 peers and no I/O."""

from hypothesis import given, settings
from hypothesis import strategies as st

from elasticrl.cluster.averaging.commit import record
from elasticrl.cluster.averaging.inbox import Delivery, Inbox, Snapshot
from elasticrl.cluster.averaging.rounds import Audit, Offer, Report, Rules, choose_batch, decide
from elasticrl.cluster.averaging.sync_state import SyncState
from elasticrl.cluster.membership.notices import Card
from elasticrl.cluster.net.codec import pack, unpack

simulation = settings(derandomize=True, deadline=None, max_examples=40, database=None)
sizes = st.sampled_from([1, 2, 3, 4, 7, 16, 256])
randoms = st.randoms(use_true_random=True)


class SimulatedPeer:
    """The real Inbox and Standing, around weights that are the list of contributions applied."""

    def __init__(self, number):
        self.card = Card(str(number), str(number))
        self.inbox = Inbox(update_bytes=1 << 30)
        self.sync = SyncState(self.inbox)
        self.weights = (f"initial {number}",)
        self.offers, self.serial, self.led = [], 0, 0

    def poll(self):
        inbox = self.inbox
        if inbox.snapshot:
            (inbox.applied, self.weights), inbox.snapshot = inbox.snapshot, None
            self.sync.installed()
        while inbox.queue:
            delivery = inbox.queue.popleft()
            self.weights += delivery.update.contribution_ids
            inbox.applied = delivery.progress
        if self.sync.holds:
            self.offers = [*self.offers[-1:], Offer(inbox.applied.version, 2, 1, self.serial)]
            self.serial += 1

    def report(self, rules):
        head, base = self.inbox.head, self.inbox.base
        fields = {"rules": rules, "led": self.led, "offers": tuple(self.offers)}
        state = (head.version, head.steps, head.run_id, head.lineage)
        return Report(*state, needs=base and base.version, **fields)


def play_round(peers, rules, succeeds):
    table = [peer.report(rules) for peer in peers]
    decision = decide(table)
    assert not decision.strangers
    assert (decision.best.steps, decision.best.version) == max((r.steps, r.version) for r in table)
    leaders = [rank for rank, row in enumerate(table) if row.led]
    assert decision.leader in (leaders or decision.holders)
    for rank, peer in enumerate(peers):
        peer.led = len(peers) * (rank == decision.leader)
        peer.sync.review(decision, rank, away=False)
    if decision.server is not None:
        server = peers[decision.server]
        for peer in peers:
            peer.sync.receive(Snapshot(server.inbox.applied, server.weights))
    if taken := decision.batch.taken:
        offers = [table[rank].offers[index] for rank, index in taken]
        assert all(decision.best.version - offer.version <= rules.max_lag for offer in offers)
        assert {rank for rank, _ in taken} <= decision.holders
        update, after = record(decision.best, [peer.card for peer in peers], table, taken, b"")
        assert update.samples >= rules.virtual_batch_size
        assert update.samples == rules.virtual_batch_size or not rules.exact
        for rank, index in reversed(taken):
            del peers[rank].offers[index]
        for peer in filter(succeeds, peers):
            delivery = Delivery(update, after, (), None)
            peer.inbox.put(delivery) if peer.sync.holds else peer.inbox.keep(delivery)


@simulation
@given(sizes, randoms, st.booleans(), st.integers(0, 3))
def test_replicas_agree_through_deaths_joins_splits_and_half_done_updates(size, random, exact, lag):
    rules = Rules(2 * random.randint(1, min(size, 4)), exact, lag)
    peers, weights_of = [SimulatedPeer(number) for number in range(size)], {}

    def play(group, faulty):
        success = random.choice([1, 1, 0.5]) if faulty else 1
        play_round(group, rules, lambda _: random.random() < success)
        for peer in group:
            if not faulty or random.random() < 0.6:
                peer.poll()
                applied = peer.inbox.applied
                assert weights_of.setdefault(applied.lineage, peer.weights) == peer.weights
                assert len(peer.weights) == 1 + applied.steps

    for _ in range(4):
        play(peers, faulty=False)
    for turn in range(20):
        if len(peers) > 2 and random.random() < 0.2:
            peers.pop(random.randrange(len(peers)))
            peers.append(SimulatedPeer(size + turn))
        cut = random.choice([0, 0, len(peers) // 2])
        for group in (peers[:cut], peers[cut:]):
            if any(peer.inbox.head.run_id for peer in group):
                play(group, faulty=True)
    version = max(peer.inbox.head.version for peer in peers)
    for _ in range(6):
        play(peers, faulty=False)
    (weights,) = {peer.weights for peer in peers}
    assert len(set(weights)) == len(weights)
    assert peers[0].inbox.applied.version > version
    assert sum(bool(peer.led) for peer in peers) == 1


@simulation
@given(sizes, randoms)
def test_an_exact_batch_takes_the_oldest_with_ties_by_rank(size, random):
    offers = [Offer(random.randint(3, 5), 4, waited=random.randrange(2)) for _ in range(size)]
    wanted = random.randint(1, size)
    table = [Report(offers=(offer,), computing=0.0) for offer in offers]
    batch = choose_batch(table, Rules(4 * wanted, True, 2), version=5)
    by_age = sorted(range(size), key=lambda rank: (offers[rank].version, -offers[rank].waited))
    assert [rank for rank, _ in batch.taken] == sorted(by_age[:wanted])
    assert sum(batch.waiting) == 4 * (size - wanted)


@simulation
@given(sizes, randoms)
def test_an_update_waits_at_most_twice_the_median(size, random):
    table = [Report(offers=(Offer(0, 1),), pace=1.0)] * (size + 1)
    table += [Report(pace=random.choice([0, 1, 20]), computing=3 * random.random()) for _ in table]
    table = table[: 2 * size + 1]
    batch = choose_batch(table, Rules(), version=0)
    waited_for = [r for r, row in enumerate(table) if r > size and row.pace < 2 > row.computing]
    assert list(batch.awaited) == waited_for
    assert batch.patience <= 2 if waited_for else len(batch.taken) == size + 1


def test_of_two_peers_the_slow_one_is_not_waited_for():
    table = [Report(offers=(Offer(0, 1),), pace=1.0), Report(pace=20.0, computing=0.1)]
    assert choose_batch(table, Rules(), version=0).taken == ((0, 0),)
    assert not choose_batch(table, Rules(min_peers=3), version=0).taken


@simulation
@given(sizes, randoms)
def test_an_audit_is_won_by_finite_state_then_the_majority_then_the_leader(size, random):
    sums = [random.choice(["x", "y", "nan"]) for _ in range(size)]
    leader = random.randrange(size)
    table = [
        Report(audit=Audit(1, value, value != "nan"), led=rank == leader)
        for rank, value in enumerate(sums)
    ]
    decision = decide(table)
    (winner,) = {sums[rank] for rank in decision.holders}
    assert set(decision.diverged) == {rank for rank in range(size) if sums[rank] != winner}
    if set(sums) != {"nan"}:
        loser = {"x": "y", "y": "x"}[winner]
        assert (sums.count(winner), sums[leader] == winner) >= (
            sums.count(loser),
            sums[leader] == loser,
        )
    table[-1] = table[-1]._replace(owes_audit=True)
    assert not decide(table).diverged


def test_another_run_is_a_stranger_even_if_it_is_ahead():
    table = [Report(), Report(1, 1, "ours", "a"), Report(9, 9, "theirs", "b")]
    assert decide(table).strangers == (2,) and not decide(table).holders


def test_a_report_survives_the_wire():
    report = Report(offers=(Offer(1, 2),), audit=Audit(1, "x", True), rules=Rules(8, True))
    received = Report.from_plain(unpack(pack(report)))
    assert received == report and received.offers[0].samples == 2 and received.rules.exact


def test_a_peer_that_keeps_falling_behind_asks_ever_later():
    sync, delays = SyncState(Inbox(update_bytes=4)), []
    for _ in range(9):
        sync.fall_behind()
        delays.append(sync._back_off)
    assert delays == [0, 1, 2, 4, 8, 16, 32, 60, 60]
    sync.review(decide([Report(1, 1, "run", "a"), Report()]), rank=1, away=False)
    assert sync._inbox.base is None
