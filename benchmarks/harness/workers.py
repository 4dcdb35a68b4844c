"""Keeps each contender in a process of its own, and lets them take turns."""

import os
import random
import socket
import subprocess
import sys
from multiprocessing.connection import Connection

from . import BENCHMARKS


class Worker:
    """Holds `kind(*arguments)` in a new process. An error there is printed there."""

    def __init__(self, kind, *arguments, python=sys.executable, env=None):
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=BENCHMARKS,
                env=os.environ | (env or {}),
            )
        self._connection = Connection(ours.detach())
        self._connection.send((kind, arguments))
        self._is_ready = False

    def wait_until_ready(self):
        if not self._is_ready:
            self._is_ready = self._receive()

    def call(self, method, *arguments):
        self.wait_until_ready()
        self._connection.send((method, arguments))
        return self._receive()

    def _receive(self):
        try:
            return self._connection.recv()
        except (EOFError, ConnectionResetError):
            raise RuntimeError("A contender's process failed; its error is above.") from None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        self._connection.close()


def interleave(contenders, rounds, take_turn):
    """Each contender's results, from one turn a round in an order that changes."""
    results, shuffler = {name: [] for name in contenders}, random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            results[name].append(take_turn(contenders[name]))
    return results


def _serve(connection):
    kind, arguments = connection.recv()
    subject = kind(*arguments)
    connection.send(True)
    while True:
        method, arguments = connection.recv()
        connection.send(getattr(subject, method)(*arguments))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
