"""Runs Python commands in processes forked from a server that has already imported torch and transformers.

They are real processes, with their own signals and exit statuses, and they start in milliseconds instead of seconds.
Unlike new interpreters, they share one hash seed and skip Python's shutdown.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from functools import partial

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])
_popen = subprocess.Popen.__init__


class Forked:
    """The part of subprocess.Popen that the tests use. Standard error goes to standard output."""

    def __init__(self, command, folder, environment):
        self.args = command
        ours, theirs = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_run_child, args=(command, folder, environment, theirs))
        self._process.start()
        theirs.close()
        self.pid, self.kill = self._process.pid, self._process.kill
        self._reader = threading.Thread(target=self._read, args=(ours,), daemon=True)
        self._reader.start()

    def _read(self, pipe):
        with pipe, open(pipe.fileno(), errors="replace", closefd=False) as file:
            self._output = file.read()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout=None):
        self._reader.join(timeout)
        if self._reader.is_alive():
            raise subprocess.TimeoutExpired(self.args, timeout)
        self._process.join()
        return self._output, None


def _run_child(command, folder, environment, output):
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    # The inherited streams remember that they were opened on a seekable file.
    sys.stdout, sys.stderr = (open(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))  # noqa: SIM115
    os.chdir(folder)
    subprocess.Popen.__init__ = _fork_if_python
    _run_python(command, environment)


def _fork_if_python(self, args, **options):
    """Launchers and scripts start their own Python commands by forking too."""
    if args[0] == sys.executable:
        sys.stdout.flush()
        options["preexec_fn"] = partial(_instead_of_exec, args, dict(options.get("env") or os.environ))
    _popen(self, args, **options)


def _instead_of_exec(command, environment):
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # This also tells Popen that the command has started.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    _run_python(command, environment)


def _run_python(command, environment):
    """Does what `python SCRIPT ...` or `python -m MODULE ...` does, and never returns."""
    os.environ.clear()
    os.environ.update(environment)
    arguments, status = [str(argument) for argument in command[1:] if argument != "-u"], 0
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
