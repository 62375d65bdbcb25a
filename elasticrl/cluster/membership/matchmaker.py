"""Founding, joining and merging: the work of a group's head, or of a peer that is in no group.

The lesser party asks, in its notice. The greater one's head answers with a plan, in its own. Both
parties connect to the plan's members in the background, so a join that fails costs no training.
"""

import logging
import time

from elasticrl.cluster.address import format_address
from elasticrl.cluster.membership import rules
from elasticrl.cluster.membership.board import Board
from elasticrl.cluster.membership.notices import Ask, Card, Notice, Phase, View
from elasticrl.cluster.uid import create_uid
from elasticrl.errors import UserError

logger = logging.getLogger(__name__)

#: A new peer gives up after failing this often to join the same view.
_ATTEMPTS = 3
_LONGEST_BACK_OFF = 30.0
_REMEMBERED = 16
_REMINDER_INTERVAL = 15.0


class Matchmaker:
    def __init__(self, board: Board) -> None:
        self._board = board
        #: Former members that may be alive. They are found again even with no broker.
        self._absent: dict[str, Card] = {}
        self._others: list[Notice] = []
        self._dead: set[str] = set()
        self._target: Notice | None = None
        self._attempt = self._failures = 0
        self._failed_view: View | None = None
        self._taken_plan: str | None = None
        self._answered: set[tuple[str, Ask | None]] = set()
        self._retry_at = 0.0
        self._entered = self._reminded = time.monotonic()

    def enter(self, old: View | None, new: View | None) -> None:
        """Start afresh in the view `new`, or outside any."""
        known = self._absent | {card.id: card for card in (old.members if old else ())}
        present = {self._board.card.id, *(card.id for card in (new.members if new else ()))}
        absent = [card for card in known.values() if card.id not in present]
        self._absent = {card.id: card for card in absent[-_REMEMBERED:]}
        self._target, self._others = None, []
        self._entered = self._reminded = time.monotonic()
        if new is not None and len(new.members) > 1:
            self._failures, self._retry_at = 0, 0.0

    def survey(self) -> None:
        """Gather the notices of the group's other parties. Raises if they rule this peer out."""
        board, now = self._board, time.monotonic()
        listing = board.broker.listing()
        listed = {notice.card.id: notice for notice in (listing.others if listing else ())}
        quiet = listing.quiet if listing else frozenset()
        cards = dict(self._absent)
        if board.notice.is_outside:  # Those who died a moment ago are still listed.
            cards |= {n.card.id: n.card for n in listed.values() if n.card.id in quiet}
        cards |= {n.card.id: n.card for n in listed.values() if n.is_head}
        for card in list(cards.values()):
            if (notice := board.sighting(card).notice) and notice.view:
                cards.setdefault(notice.party[0].id, notice.party[0])
        for card in board.notice.party:
            cards.pop(card.id, None)
        board.watch(cards.values(), 0.02 if self._target else 0.25)

        self._dead = set()
        for card in cards.values():
            sighting = board.sighting(card)
            if sighting.dead:
                self._absent.pop(card.id, None)
                # A refusal may also mean a wrong address; then the notice is still renewed.
                if card.id in quiet:
                    self._dead.add(card.id)
            elif sighting.notice is not None and now - sighting.time < 2.0:
                listed[card.id] = sighting.notice
        self._others = [notice for notice in listed.values() if notice.card.id not in self._dead]
        heard = [n for n in self._others if board.sighting(n.card).notice is not None]
        if reason := rules.refusal(board.notice, heard):
            raise UserError(f"Cannot join the group '{board.notice.group}': {reason}")

    def may_found(self) -> bool:
        """Take a seeker's next step towards founding the group; true once it may."""
        board, now = self._board, time.monotonic()
        if board.notice.since:  # It holds the run, so a second group can merge with the first.
            waited = now - self._entered
            alone = waited > 0.5 and all(other.is_outside for other in self._others)
            return alone or self._failures > 0 or waited > 3 * board.timeout
        if now - self._reminded > _REMINDER_INTERVAL:
            self._reminded = now
            logger.warning("Still waiting to join the group '%s'", board.notice.group)
        listing = board.broker.listing()
        if listing is None or listing.posted is None or not listing.settled:
            return False
        others = [other for other in listing.others if other.card.id not in self._dead]
        phase = rules.founding_step(listing.posted, others)
        if phase is Phase.MEMBER:
            return board.notice.phase is Phase.FOUNDING
        board.post(phase=phase)
        return False

    def next_plan(self) -> View | None:
        """Ask to join a greater group, or invite lesser ones. Returns a plan to connect to."""
        me = self._board.notice
        target = rules.group_to_join(me, self._others)
        if target is not None and time.monotonic() >= self._retry_at:
            return self._ask(target)
        self._target = None
        self._board.post(ask=None)
        if me.is_outside:
            return None
        self._answered &= {(other.card.id, other.ask) for other in self._others}
        askers = [n for n in self._others if (n.card.id, n.ask) not in self._answered]
        guests = rules.guests_to_invite(me, askers)
        self._answered |= {(guest.card.id, guest.ask) for guest in guests}
        cards = tuple(card for guest in guests for card in guest.party)
        return View(create_uid(), me.party + cards) if guests else None

    def withdrawn(self, plan: View) -> str | None:
        """Why the host has given up the plan that this party is connecting to, if it has."""
        if self._target is None or plan.id != self._taken_plan:
            return None
        sighting = self._board.sighting(self._target.card)
        host = sighting.notice
        if host is None:
            return f"{self._target.card.name} is gone" if sighting.dead else None
        if plan in (host.plan, host.view):
            return None
        return host.failure[1] if host.failure and host.failure[0] == plan.id else "it changed"

    def failed(self, reason: str) -> None:
        """Back off after a failed attempt to join."""
        if self._target is None:
            return
        me, view, self._target = self._board.notice, self._target.view, None
        self._failures = self._failures + 1 if view == self._failed_view else 1
        self._failed_view = view
        self._attempt += 1
        self._board.post(ask=None)
        if not me.since and self._failures >= _ATTEMPTS:
            raise UserError(
                f"Cannot join the group '{me.group}': {reason}. Peers must reach each other "
                "directly, on any port: open the firewall between them, or set advertise_host "
                "to an address that the others can reach."
            )
        pause = min(0.1 * 4 ** min(self._failures - 1, 8), _LONGEST_BACK_OFF)
        self._retry_at = time.monotonic() + pause
        logger.warning("Could not join the group (%s); trying again in %g s", reason, pause)

    def _ask(self, target: Notice) -> View | None:
        board = self._board
        if self._target is None or self._target.card != target.card:
            self._attempt += 1
            board.notify()
        self._target = target
        sighting = board.sighting(target.card)
        silent_for = time.monotonic() - max(sighting.time, self._retry_at)
        if silent_for > board.timeout:
            address = format_address(*target.card.address)
            cause = sighting.error or f"{address} does not answer"
            self.failed(f"{board.card.name} cannot connect to {target.card.name}: {cause}")
        elif sighting.notice is not None:
            plan, asked = sighting.notice.plan, board.notice.ask
            board.post(ask=Ask(target.card.id, self._attempt, self._failures > 0))
            party = board.notice.party
            if asked and plan and plan.id != self._taken_plan and set(party) <= set(plan.members):
                self._taken_plan = plan.id
                return plan
        return None
