"""Starts one peer from its config, runs it, and leaves nothing behind."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import torch

from elasticrl import vtrace
from elasticrl.algorithms.optimizers.named import arithmetic_fingerprint
from elasticrl.catalog import find_task
from elasticrl.config import Config
from elasticrl.config.stored import check_resume, lease_folder
from elasticrl.defaults import announcement
from elasticrl.errors import UserError, cause_of, unwritable_savedir
from elasticrl.evaluation.periodic import Evaluator
from elasticrl.files import CHECKPOINT, as_path
from elasticrl.hardware.gpus import choose_device, multiplying_in_tf32
from elasticrl.models.auto import readings_in_words
from elasticrl.privacy import withholding, without_secrets
from elasticrl.reporting.sink import Sink
from elasticrl.reporting.sinks.outputs import open_sinks, require_trackers
from elasticrl.reporting.sinks.run_directory import RunDirectory
from elasticrl.reporting.sinks.text_log import Masking, ScreenHandler, logging_to
from elasticrl.run.admission import require_same_spaces
from elasticrl.run.backlog import Backlog
from elasticrl.run.best import BestFiles
from elasticrl.run.checkpointer import Checkpointer
from elasticrl.run.folder import load_newest
from elasticrl.run.format import Checkpoint, progress_of
from elasticrl.run.identity import identity_of
from elasticrl.run.rescue import bring_home
from elasticrl.run.saving import Copy, Latest
from elasticrl.run.tenancy import Tenancy
from elasticrl.signals import StopRequest
from elasticrl.slurm.code import warn_if_changed
from elasticrl.training import resources
from elasticrl.training.assembly import Assembly, assemble
from elasticrl.training.code_check import CodeCheck
from elasticrl.training.housekeeping import Housekeeper
from elasticrl.training.joining import announce_savedir, names_at_broker, open_group
from elasticrl.training.monitor import Monitor
from elasticrl.training.peer import Peer
from elasticrl.training.work import Plan, plan_work, work

log = logging.getLogger(__name__)


def run_peer(
    config: Config,
    stop: StopRequest,
    sinks: Sequence[Sink] = (),
    on_assembled: Callable[[Assembly], None] = lambda _: None,
) -> bool:
    """Train until the run is finished (True) or `stop` is set (False). `sinks` get its rows too."""
    resources.keep_freed_memory()
    screen, private = ScreenHandler(), config.private_texts()
    screen.addFilter(Masking(private))  # it comes first, and changes the record for all
    with logging_to(screen, config.log_fmt), _explaining_failures(private):
        while True:
            with ExitStack() as stack:
                every = list(sinks)  # the peer's own are added once it is admitted
                if (prepared := _prepare(stack, config, stop, every)) is None:
                    return finish_evaluations(config, stop, sinks)
                peer, assembly, plan = prepared
                on_assembled(assembly)
                if (is_finished := _take_part(stack, peer, assembly, plan, every)) is not None:
                    return is_finished


def finish_evaluations(config: Config, stop: StopRequest, sinks: Sequence[Sink] = ()) -> bool:
    """Play what the last peer of a finished run left waiting. False if told to stop first."""
    directory, flags = RunDirectory(config), config.to_flags()
    backlog = Backlog(directory.savedir, config, config.total_steps)
    if not backlog.add_last():
        return True
    directory.create()
    best = BestFiles(directory.savedir, config.best_metric)
    with closing(directory), open_sinks(config, flags, directory) as own:
        evaluator = Evaluator(
            backlog, best, directory, [*own, *sinks], config, find_task(config).specs
        )
        with closing(evaluator):
            return evaluator.finish(stop)


@contextmanager
def _explaining_failures(private: Collection[str]) -> Iterator[None]:
    try:
        with withholding(private):
            yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU is out of memory. Set micro_batch_size below batch_size, lower "
            f"actor_batch_size, or set autocast=true. ({str(error).partition(chr(10))[0][:200]})"
        ) from error


def _prepare(
    stack: ExitStack, config: Config, stop: StopRequest, sinks: list[Sink]
) -> tuple[Peer, Assembly, Plan] | None:
    """A peer with the run's saved state, if there is any; None if that is already finished."""
    torch.set_num_threads(1)  # so that the first weights do not depend on the machine's size
    device = choose_device(config.device)
    if device.type == "cuda":
        stack.enter_context(multiplying_in_tf32(config.tf32))
    savedir = as_path(config.savedir)
    resumed = _saved_run(config, savedir)
    if resumed and (steps := progress_of(resumed).steps) >= config.total_steps:
        if any(kind in ("environments", "wrappers") for kind, _ in config.outside):
            # Every script has a `__main__:make_env`.
            spaces = assemble(config, resumed, torch.device("cpu")).replica.identity.spaces
            require_same_spaces(savedir, identity_of(resumed), spaces)
        log.info(
            "The run in %s is already finished, with %s steps. To go on, raise total_steps; "
            "to start afresh, choose another group or savedir.",
            *(savedir, f"{steps:,}"),
        )
        return None

    tenancy = stack.enter_context(closing(lease_folder(config, is_resumed=bool(resumed))))
    directory = stack.enter_context(closing(RunDirectory(config)))
    stack.enter_context(logging_to(directory.text_log, config.log_fmt))
    warn_if_changed()
    require_trackers(config)
    assembly = assemble(config, resumed, device)
    identity = assembly.replica.identity
    if resumed:
        require_same_spaces(savedir, identity_of(resumed), identity.spaces)
    plan = plan_work(assembly)  # now, so that a refusal comes before the peer joins
    peer = _make_peer(stack, assembly, directory, tenancy, stop, sinks)
    peer.accumulator.set_provisional(tenancy.provisional_seconds)
    if resumed:
        peer.accumulator.set_progress(identity.progress)
        log.info("Resumed %s, at %s steps", resumed["path"], f"{identity.steps:,}")
    return peer, assembly, plan


def _saved_run(config: Config, savedir: Path) -> Checkpoint | None:
    """Raises UserError if the folder holds another experiment."""
    try:
        bring_home(savedir)
        if (resumed := load_newest(savedir, repair=True)) is None:
            return None
    except OSError as error:
        raise UserError(f"Cannot read {savedir}: {cause_of(error)}. Check savedir.") from error
    check_resume(config, resumed)
    if resumed["path"].name != CHECKPOINT:  # so that whoever names that file gets the same run
        try:
            Latest(savedir).advance(Copy(resumed))
        except OSError as error:
            raise unwritable_savedir(savedir, error) from error
    return resumed


def _take_part(
    stack: ExitStack, peer: Peer, assembly: Assembly, plan: Plan, sinks: list[Sink]
) -> bool | None:
    """Whether the run is finished. None to start again, from a checkpoint that it has not seen."""
    if not peer.join():
        _say_goodbye(peer, is_finished=False)
        return False
    peer.house.tenancy.require_one_group(partial(names_at_broker, peer.group))
    if not peer.house.displaced and _has_missed_a_checkpoint(peer):
        return None
    _move_in(stack, peer, assembly, sinks)
    try:
        if not (peer.finished or peer.house.displaced):
            work(stack, peer, assembly, plan)
    except BaseException as error:
        if not (isinstance(error, KeyboardInterrupt) and peer.stop.signal):  # a second Ctrl-C
            _leave_after(error, peer)
        raise
    has_saved, is_finished = peer.leave(), peer.finished
    if peer.house.displaced and not (peer.stop or is_finished):
        return None
    if has_saved and is_finished and peer.house.backlog.add_last():
        is_finished = peer.house.evaluator.finish(peer.stop)
    _say_goodbye(peer, is_finished)
    return is_finished


def _leave_after(error: BaseException, peer: Peer) -> None:
    """What was learned before the failure is still good."""
    try:
        peer.leave()
    except Exception as further:
        if str(further) != str(error):
            log.error("%s", further)


def _has_missed_a_checkpoint(peer: Peer) -> bool:
    """Others may have trained, saved and left, all while this peer was starting or waiting."""
    held, saved = peer.replica.identity, peer.house.checkpointer.latest.look()
    if saved is None or not held.run_id:
        return saved is not None
    # A follower is often a little behind what its leader has just saved.
    is_ahead = peer.accumulator.is_leader() and saved.position > held.position
    return is_ahead or (saved.run_id != held.run_id and saved.steps > 0)


def _make_peer(
    stack: ExitStack,
    assembly: Assembly,
    directory: RunDirectory,
    tenancy: Tenancy,
    stop: StopRequest,
    sinks: list[Sink],
) -> Peer:
    config, task, replica = assembly
    model, device = replica.runner.model, replica.runner.device
    log.info(
        "Peer %s trains %s (%s parameters) on %s. Device: %s. V-trace: %s. Saving to %s",
        *(config.local_name, config.model, f"{replica.runner.model_size:,}", config.env.name),
        *(device, vtrace.implementation(device), config.savedir),
    )
    if defaults := announcement(config):
        log.info("%s", defaults)
    if readings := readings_in_words(model):
        log.info("The model reads %s.", readings)
    if unused := config.keys_set_in_vain():
        log.warning("These keys do nothing in this run, as in hihack: %s.", ", ".join(unused))

    group, accumulator = open_group(stack, config, config, replica.modules)
    accumulator.set_settings(config.update_settings() | dict(replica.identity.spaces))
    accumulator.set_seed(replica.identity.seed)
    accumulator.set_last_step(config.total_steps)
    accumulator.set_arithmetic(arithmetic_fingerprint(device, config))
    accumulator.set_checksum_tensors(replica.algorithm.replicated_tensors)
    monitor = Monitor(replica, group, accumulator, sinks, config)
    checkpointer = Checkpointer(
        directory.savedir, directory.localdir, replica, config, config.to_flags()
    )
    backlog = Backlog(directory.savedir, config, config.total_steps)
    evaluator = Evaluator(backlog, checkpointer.best, directory, sinks, config, task.specs)
    code_check = CodeCheck(replica.runner, task.observations, group)
    shared = group, accumulator, replica, monitor
    house = Housekeeper(*shared, checkpointer, backlog, evaluator, directory, tenancy, code_check)
    return Peer(*shared, house, stop, config.total_steps)


def _move_in(stack: ExitStack, peer: Peer, assembly: Assembly, sinks: list[Sink]) -> None:
    """Only once it is admitted, so that a peer that is refused leaves no trace."""
    config, replica, directory = assembly.config, assembly.replica, peer.house.directory
    flags = config.to_flags() | {"seed": replica.identity.seed}
    directory.create()
    directory.link_latest()
    size = replica.runner.model_size
    directory.describe_peer(
        flags=without_secrets(flags), model_numel=size, parent=replica.books.parent
    )
    sinks[:0] = stack.enter_context(open_sinks(config, flags, directory))
    stack.callback(peer.house.checkpointer.writer.drain)
    stack.enter_context(closing(peer.house.evaluator))
    announce_savedir(peer.group, peer.accumulator, config.savedir)


def _say_goodbye(peer: Peer, is_finished: bool) -> None:
    steps, seconds = peer.replica.trained_steps, peer.replica.books.train_time
    if is_finished:
        log.info("Finished: %s steps in %.1f s of training.", f"{steps:,}", seconds)
    elif peer.stop.signal:
        log.info(
            "Left on %s at %s steps. The same command resumes.", peer.stop.signal.name, f"{steps:,}"
        )
