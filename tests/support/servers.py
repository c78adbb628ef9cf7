"""Real server processes, and waiting for things to happen."""

import os
import re
import signal
import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "replaybank"]


class Server:
    """`replaybank serve` on a free port, which it keeps over restarts."""

    def __init__(self, data_dir, *flags, env=None, preexec_fn=None):
        self.data_dir, self.flags, self.port = data_dir, flags, 0
        self.env, self.preexec_fn = os.environ | (env or {}), preexec_fn
        self.log = data_dir.with_suffix(".log")
        self.process = None

    def start(self):
        command = [*COMMAND, "serve", f"--port={self.port}", f"--data-dir={self.data_dir}", *self.flags]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, text=True, env=self.env, preexec_fn=self.preexec_fn
            )
        with self.process.stdout:
            self.greeting = self.process.stdout.readline()
        ready = re.search(r"(https?)://\S+:(\d+)", self.greeting)
        assert ready, self.log.read_text()
        self.port, self.url = int(ready[2]), f"{ready[1]}://127.0.0.1:{ready[2]}"
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(20)

    def crash_and_restart(self):
        self.kill()
        self.start()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


def run_command(*arguments, **env):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=120)


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def waiting(buffer):
    return sum(line["callers"] for line in buffer.info()["waiting"])
