"""Starts one peer from its config, runs it, and leaves nothing behind."""

import logging
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from elasticrl import vtrace
from elasticrl.algorithms.optimizers.named import arithmetic_fingerprint
from elasticrl.config import Config
from elasticrl.config.stored import check_resume, lease_folder
from elasticrl.envs import EnvPool
from elasticrl.envs.adapters.swarming import Swarming
from elasticrl.envs.spaces.actions import options_of, parts_of
from elasticrl.errors import RunError, UserError, cause_of, unwritable_savedir
from elasticrl.evaluation.periodic import Evaluator
from elasticrl.files import CHECKPOINT, as_path
from elasticrl.hardware.gpus import choose_device, multiplying_in_tf32
from elasticrl.hardware.machine import available_cores
from elasticrl.models.auto import readings_in_words
from elasticrl.privacy import masked, without_secrets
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
from elasticrl.training.actor import Actor
from elasticrl.training.assembly import Assembly, assemble
from elasticrl.training.code_check import CodeCheck
from elasticrl.training.joining import announce_savedir, names_at_broker, open_group
from elasticrl.training.learner import Learner
from elasticrl.training.monitor import Monitor
from elasticrl.training.peer import Peer
from elasticrl.training.symptoms import Symptoms
from elasticrl.training.unroll_actor import UnrollActor, plays_whole_unrolls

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
                peer, assembly = prepared
                on_assembled(assembly)
                if (is_finished := _take_part(stack, peer, assembly, every)) is not None:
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
        evaluator = Evaluator(backlog, best, directory, [*own, *sinks], config)
        with closing(evaluator):
            return evaluator.finish(stop)


@contextmanager
def _explaining_failures(private: Collection[str]) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        error.args = (masked(str(error), private),)
        raise
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU is out of memory. Set micro_batch_size below batch_size, lower "
            f"actor_batch_size, or set autocast=true. ({str(error).partition(chr(10))[0][:200]})"
        ) from error


def _prepare(
    stack: ExitStack, config: Config, stop: StopRequest, sinks: list[Sink]
) -> tuple[Peer, Assembly] | None:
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
    plays_whole_unrolls(assembly)  # so that a refusal comes before the peer joins
    peer = _make_peer(stack, assembly, directory, tenancy, stop, sinks)
    peer.accumulator.set_provisional(tenancy.provisional_seconds)
    if resumed:
        peer.accumulator.set_progress(identity.progress)
        log.info("Resumed %s, at %s steps", resumed["path"], f"{identity.steps:,}")
    return peer, assembly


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


def _take_part(stack: ExitStack, peer: Peer, assembly: Assembly, sinks: list[Sink]) -> bool | None:
    """Whether the run is finished. None to start again, from a checkpoint that it has not seen."""
    if not peer.join():
        _say_goodbye(peer, is_finished=False)
        return False
    peer.tenancy.require_one_group(partial(names_at_broker, peer.group))
    if not peer.displaced and _has_missed_a_checkpoint(peer):
        return None
    _move_in(stack, peer, assembly, sinks)
    try:
        _train(stack, peer, assembly)
    except BaseException as error:
        if not (isinstance(error, KeyboardInterrupt) and peer.stop.signal):  # a second Ctrl-C
            _leave_after(error, peer)
        raise
    has_saved, is_finished = peer.leave(), peer.finished
    if peer.displaced and not (peer.stop or is_finished):
        return None
    if has_saved and is_finished and peer.backlog.add_last():
        is_finished = peer.evaluator.finish(peer.stop)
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
    held, saved = peer.replica.identity, peer.checkpointer.latest.look()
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
        *(config.local_name, config.model, f"{_size_of(model):,}", config.env.name),
        *(device, vtrace.implementation(device), config.savedir),
    )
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
    evaluator = Evaluator(backlog, checkpointer.best, directory, sinks, config)
    code_check = CodeCheck(replica.runner, task.observations, group)
    parts = (group, accumulator, replica, monitor, checkpointer, backlog, evaluator, directory)
    return Peer(*parts, tenancy, code_check, stop, config.total_steps)


def _move_in(stack: ExitStack, peer: Peer, assembly: Assembly, sinks: list[Sink]) -> None:
    """Only once it is admitted, so that a peer that is refused leaves no trace."""
    config, replica, directory = assembly.config, assembly.replica, peer.directory
    flags = config.to_flags() | {"seed": replica.identity.seed}
    directory.create()
    directory.link_latest()
    size = _size_of(replica.runner.model)
    directory.describe_peer(
        flags=without_secrets(flags), model_numel=size, parent=replica.books.parent
    )
    sinks[:0] = stack.enter_context(open_sinks(config, flags, directory))
    stack.enter_context(closing(peer.checkpointer))
    stack.enter_context(closing(peer.evaluator))
    announce_savedir(peer.group, peer.accumulator, config.savedir)


def _size_of(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _train(stack: ExitStack, peer: Peer, assembly: Assembly) -> None:
    """Environments start only now, so that a peer that is refused has started none."""
    if peer.finished or peer.displaced:
        return
    config, task, replica = assembly
    runner, algorithm = replica.runner, replica.algorithm
    size = _size_of(runner.model)
    plan = resources.plan_cores(config, available_cores(), runner.device, size)
    torch.set_num_threads(plan.threads)
    env_seed, action_seed, learner_seed = _seeds(config, peer)
    torch.manual_seed(learner_seed)
    is_large = size >= resources.SMALLEST_MODEL_WORTH_A_THREAD
    if is_large if config.overlap_reducing == "auto" else config.overlap_reducing:
        peer.accumulator.overlap_reducing()
    is_built_in = type(runner.model).__module__.startswith("elasticrl.")
    if runner.device.type != "cpu" and (
        is_built_in if config.cuda_graph == "auto" else config.cuda_graph
    ):
        runner.capture_acting()

    stack.enter_context(closing(algorithm)).start([learner_seed])
    actor: Actor | UnrollActor | None = None
    if plays_whole_unrolls(assembly):
        actor = UnrollActor(assembly, plan.workers, env_seed)
        stack.callback(actor.close)
    elif algorithm.needs_environments:
        pool = EnvPool(
            partial(Swarming, task.create_env) if config.swarm_states else task.create_env,
            plan.workers,
            config.actor_batch_size,
            config.num_actor_batches,
            seed=env_seed,
            step_timeout=config.env.step_timeout,
            observation_keys=runner.observation_keys,
            vectorized=task.vectorized,
            first_ready=config.first_ready,
            agents=task.agents or 1,
        )
        own_stream = plan.overlap_acting and config.acting_stream
        stack.enter_context(pool)
        actor = Actor(pool, runner, config, action_seed, algorithm.observe, own_stream)
    learner = Learner(
        algorithm,
        peer.accumulator,
        actor,
        peer.stopwatch,
        overlap_acting=plan.overlap_acting,
        should_stop=lambda: bool(peer.stop),
    )
    is_discrete = all(map(options_of, parts_of(task.actions)))
    symptoms = Symptoms(replica.statistics, config, is_discrete=is_discrete)
    peer.train(actor, stack.enter_context(closing(learner)), symptoms)


def _seeds(config: Config, peer: Peer) -> list[int]:
    """A stream of its own for each restart and each peer, which a lone peer can repeat."""
    entropy = None
    if config.seed is not None:
        is_alone = len(peer.group.members()) == 1
        name = 0 if is_alone else zlib.crc32(config.local_name.encode(errors="replace"))
        entropy = [config.seed, peer.directory.launches(), peer.replica.trained_steps, name]
    return [int(word) for word in np.random.SeedSequence(entropy).generate_state(3)]


def _say_goodbye(peer: Peer, is_finished: bool) -> None:
    steps, seconds = peer.replica.trained_steps, peer.replica.books.train_time
    if is_finished:
        log.info("Finished: %s steps in %.1f s of training.", f"{steps:,}", seconds)
    elif peer.stop.signal:
        log.info(
            "Left on %s at %s steps. The same command resumes.", peer.stop.signal.name, f"{steps:,}"
        )
