import os
import subprocess
import sys


def ending_of(action, stdout):
    code = f"import os, sys; from elasticrl import cli; sys.exit(cli.exit_status_of({action}))"
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    return done.returncode, done.stderr


def test_a_reader_that_has_gone_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as stdout:
        assert ending_of("lambda: print('line' * 9999)", stdout) == (0, "")


def test_any_other_broken_pipe_is_an_error():
    action = "lambda: (ends := os.pipe(), os.close(ends[0]), os.write(ends[1], b'?'))"
    status, errors = ending_of(action, subprocess.PIPE)
    assert status == 1
    assert "BrokenPipeError" in errors
