from elasticrl.slurm.code import SUBMITTED_CODE, record_code, warn_if_changed


def test_a_job_names_the_files_that_have_changed(tmp_path, monkeypatch, caplog):
    files = {"mine.yaml": "defaults: [base]", "base.yaml": "", "other.yaml": "", "my_env.py": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    record = record_code(tmp_path, tmp_path / "mine.yaml", "my_env")
    assert "training/peer.py" in record.read_text()
    monkeypatch.setenv(SUBMITTED_CODE, str(record))
    warn_if_changed()
    assert not caplog.messages
    for name in ("base.yaml", "other.yaml", "my_env.py"):
        (tmp_path / name).write_text("# edited")
    warn_if_changed()
    assert caplog.messages[0].endswith(f"now: {tmp_path}/base.yaml, {tmp_path}/my_env.py.")
