"""Settings for learning from recorded games."""

from dataclasses import dataclass

from elasticrl.errors import UserError, require_positive
from elasticrl.settings import LOCAL, setting


@dataclass
class DatasetConfig:
    default_role = LOCAL

    #: The name under which the index remembers `dataset_path`.
    dataset: str = setting("hihack", export=True)
    #: A folder of ttyrec files, at any depth. If null, the folder last indexed under the name
    #: `dataset`, or the one that an NLE or hihack database at `db_filename` gives for that name.
    dataset_path: str | None = setting(None, path=True)
    #: The index is kept in the folder `<db_filename>.index`. The file itself is never written.
    db_filename: str = "hihack.db"
    #: Use only this many games, held-out ones included. A larger number keeps those of a smaller.
    dataset_restrict_to_n_rngs: int | None = None
    #: Decides which games `dataset_restrict_to_n_rngs` keeps.
    dataset_restriction_seed: int = 2
    #: The fraction of games never trained on. Above 0, at least one game of two or more.
    dataset_holdout: float = 0.05
    #: Batches that each stream skips at the start, so that fewer lanes are in a game's opening.
    dataset_warmup: int = 0
    #: Games played side by side in one batch of demonstrations.
    ttyrec_batch_size: int = 128
    #: Frames of each game in one batch of demonstrations.
    ttyrec_unroll_length: int = 32
    #: Streams of demonstrations used in rotation, each with its own recurrent state.
    ttyrec_envpool_size: int = 1
    #: Threads that index and decode games.
    ttyrec_cpus: int = 12

    def check(self) -> None:
        require_positive(self, "ttyrec_batch_size", "ttyrec_unroll_length", "ttyrec_envpool_size")
        require_positive(self, "ttyrec_cpus", "dataset_restrict_to_n_rngs")
        require_positive(self, "dataset_warmup", or_zero=True)
        if not 0 <= self.dataset_holdout < 1:
            raise UserError(
                f"dataset_holdout must be at least 0 and below 1, not {self.dataset_holdout}."
            )
        for key in ("dataset", "dataset_path", "db_filename"):
            if getattr(self, key) == "":
                raise UserError(f"{key} must not be empty.")
