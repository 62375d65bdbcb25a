"""The membership rules, simulated with up to 256 peers and no I/O."""

from hypothesis import given, settings
from hypothesis import strategies as st

from elasticrl.cluster.membership import rules
from elasticrl.cluster.membership.notices import Ask, Card, Notice, Phase, View
from elasticrl.cluster.membership.rules import Move, Presence, Status

simulation = settings(derandomize=True, deadline=None, max_examples=25, database=None)
sizes = st.sampled_from([1, 2, 3, 4, 7, 16, 256])
randoms = st.randoms(use_true_random=True)


def cards(count):
    return tuple(Card(f"{number:03}", f"peer{number}") for number in range(count))


def head_of(members, since=1.0, **fields):
    view = View("-".join(card.id for card in members), tuple(members))
    return Notice(members[0], "group", Phase.MEMBER, view, since, **fields)


@settings(simulation, max_examples=300)
@given(st.integers(2, 5), randoms)
def test_one_seeker_founds_however_posts_and_reads_interleave(count, random):
    """A visit posts a notice and then reads the others one by one; any peer may act in between."""
    posted, founders = {}, []

    def seeker(card):
        notice = Notice(card, "group", steps=random.randrange(2))
        while notice.phase is not Phase.MEMBER:
            for _ in range(random.choice([1, 1, 12])):
                yield
            posted[card] = notice
            others = []
            for other in sorted(set(posted) - {card}):
                yield
                others.append(posted[other])
            notice = notice._replace(phase=rules.founding_step(notice, others))
        founders.append(card)
        yield
        posted[card] = head_of([card])

    running = list(map(seeker, cards(count)))
    for _ in range(400 * count):
        next(random.choice(running), None)
    assert len(founders) == 1


@simulation
@given(sizes, randoms)
def test_parties_merge_into_one_with_no_one_lost_or_doubled(count, random):
    everyone, parties = cards(count), {}
    for card in everyone:
        parties.setdefault(random.randrange(min(count, 40)), []).append(card)
    heads = [head_of(party, since=random.randint(1, 3)) for party in parties.values()]
    heads = [
        Notice(head.card, "group") if index and len(head.party) == 1 else head
        for index, head in enumerate(heads)
    ]
    for _ in range(41):
        asking = []
        for head in heads:
            target = rules.group_to_join(head, heads)
            asking.append(
                head._replace(ask=target and Ask(target.card.id, "ask", random.random() < 0.2))
            )
        (host,) = (head for head in asking if head.ask is None)
        guests = rules.guests_to_invite(host, asking)
        assert len(guests) == 1 or not any(guest.ask.failures for guest in guests)
        merged = head_of(host.party + tuple(card for guest in guests for card in guest.party))
        heads = [merged, *(head for head in asking if head is not host and head not in guests)]
    (head,) = heads
    assert sorted(head.party) == list(everyone)


def test_of_two_parties_that_conflict_only_the_newcomer_is_refused():
    a, b, c = cards(3)
    old, new = head_of([a], 1.0, run_id="x"), head_of([b, c], 2.0, run_id="y")
    assert rules.refusal(old, [new]) is None and "another run" in rules.refusal(new, [old])
    assert rules.group_to_join(old, [new]) is None
    assert rules.refusal(new._replace(run_id=""), [old]) is None
    seeker = Notice(b, "group", terms={"rate": 1}, ask=Ask(a.id, "ask"))
    assert "rate is 1 here and 'unset' there" in rules.refusal(seeker, [old])
    assert rules.guests_to_invite(old, [seeker]) == []


@simulation
@given(sizes, randoms)
def test_leavers_go_together_and_only_once_all_stayers_are_connected(count, random):
    view, share = View("old", cards(count)), random.choice([0.1, 0.5, 1.0])
    leaving, ready, plan = set(), set(), None
    table = [Status()] * count
    for turn in range(200):
        if turn < 3:
            leaving |= {c for c in view.members if random.random() < share} | {view.members[-1]}
        staying = rules.without_leavers(view, plan, table)
        table = [Status(card in leaving, ready=card in ready) for card in view.members]
        table[0] = table[0]._replace(proposal=staying and View(str(turn), staying))
        move = rules.next_move(view, plan, table)
        if move is Move.PREPARE:
            plan, ready = table[0].proposal, set()
        elif move is not Move.STAY:
            break
        ready |= {card for card in (plan.members if plan else ()) if random.random() < 0.5}
    if move is Move.DISBAND:
        assert leaving == set(view.members)
    else:
        assert move is Move.SWITCH and ready == set(plan.members)
        assert set(view.members) - leaving <= ready != set(view.members)


@simulation
@given(sizes, randoms, st.sampled_from(["none", "split", "one way"]))
def test_survivors_part_into_disjoint_groups_that_all_hear_each_other(count, random, damage):
    view = View("old", cards(count))
    alive = [card for card in view.members if random.random() < 0.8]
    side = {card: random.randrange(2) if damage == "split" else 0 for card in alive}
    cut = {(random.choice(alive), random.choice(alive)) for _ in alive[:6] if damage == "one way"}

    def hears(a, b):
        return side[a] == side[b] and (a == b or (a, b) not in cut)

    groups, waiting = [], list(alive)
    while waiting:
        reach = {a.id: [b.id for b in waiting if hears(a, b)] for a in waiting}
        me = waiting[0]
        for other in waiting[1:4]:
            if hears(other, me):
                assert rules.survivors(other, view, {p: reach[p] for p in reach[other.id]}) is None
        group = rules.survivors(me, view, {peer: reach[peer] for peer in reach[me.id]})
        assert group[0] == me and all(hears(a, b) for a in group for b in group)
        groups.append(group)
        waiting = [card for card in waiting if card not in set(group)]
    assert sorted(card for group in groups for card in group) == alive
    if damage == "one way":
        assert max(map(len, groups), default=0) >= len(alive) - len(cut)
    else:
        assert len(groups) == len(set(side.values()))


def test_what_a_former_members_notice_means():
    me, other = cards(2)
    both = head_of([other, me])
    expected = {
        Presence.EXPECTED: both,
        Presence.PRESENT: both._replace(phase=Phase.RECOVERING),
        Presence.INVITING: both._replace(phase=Phase.REBUILDING),
        Presence.ELSEWHERE: head_of([other]),
    }
    for presence, notice in expected.items():
        assert rules.presence(me.id, notice, (), overdue=False) is presence
    stale = expected[Presence.INVITING]
    assert rules.presence(me.id, stale, [stale.view.id], overdue=False) is Presence.EXPECTED
    assert rules.presence(me.id, None, (), overdue=True) is Presence.LOST
    assert rules.survivors(other, both.view, {other.id: [me.id], me.id: None}) is None
