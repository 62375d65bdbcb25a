import pytest

from tests.slurm import gated


def sweep(lab, *settings):
    arguments = ["--multirun", "-cn", "debug", f"savedir={lab.savedir}", *settings]
    return lab.start("sweep", "-m", "elasticrl.experiment", *arguments)


def test_each_job_trains_in_a_folder_of_its_own(lab):
    assert sweep(lab, "seed=1,2", "total_steps=64").wait().count("Finished") == 2
    runs = {file.parent.name for file in lab.savedir.glob("*/checkpoint.tar")}
    assert runs == {"seed=1", "seed=2"}


@pytest.mark.slow
def test_a_signal_ends_the_whole_sweep(lab):
    process = sweep(lab, "seed=1,2", *gated.settings(lab.folder / "shut"))
    process.until_said("steps/s")
    process.stop()
    assert [folder.name for folder in lab.savedir.glob("seed=*")] == ["seed=1"]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (["batch_size=4,-1"], "batch_size must be"),
        (["seed=1,2", "hydra/launcher=nonsense"], "Hydra cannot launch"),
    ],
)
def test_a_mistake_is_one_line_before_any_job(lab, settings, complaint):
    (line,) = sweep(lab, *settings).wait(status=2).splitlines()
    assert complaint in line
    assert not lab.savedir.exists()


def test_jobs_never_share_a_folder(lab):
    sweep(lab, "savedir=run/${seed}", "seed=1,2", "entity=a/b,a_b", "total_steps=32").wait()
    assert len(list(lab.savedir.glob("[12]/seed=*/checkpoint.tar"))) == 4
