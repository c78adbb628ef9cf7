import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from replaybank.protocol.errors import ReplayError

from .config import Config, default_data_dir, parse_config
from .listening import listening
from .persistence.files.directory import DataDirectory


def open_directory(path: Path, *, temporary: bool = False) -> DataDirectory:
    try:
        return DataDirectory(path, is_temporary=temporary)
    except OSError as error:
        sys.exit(f"replaybank: cannot use the data directory {path}: {error.strerror}; pass another with --data-dir")


def run(config: Config, path: Path, *, temporary: bool) -> None:
    if config.salvage:
        data = open_directory(path)
        from .persistence.salvage import salvage

        print(salvage(data, config.salvage, config.max_memory))
        return
    # The port and the directory come before the slow imports: a clash shows at once, and early callers queue.
    with listening(config) as (listener, config):
        data = open_directory(path, temporary=temporary)
        from .server import serve

        serve(config, listener, data)


def temporary_directory() -> Path:
    """A shell of its own removes it when this process ends, however that comes: its input then closes."""
    path = tempfile.mkdtemp(prefix="replaybank-")
    ends, _ = os.pipe()  # The other end stays open for as long as we live.
    command = ["/bin/sh", "-c", 'exec 3<&0; (read -r line <&3; rm -rf -- "$1") &', "replaybank-cleanup", path]
    quiet = subprocess.DEVNULL
    subprocess.run(command, stdin=ends, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True)
    os.close(ends)
    return Path(path)


def main() -> None:
    config = parse_config()
    temporary = config.parent is not None and config.data_dir is None
    path = temporary_directory() if temporary else config.data_dir or default_data_dir()
    try:
        run(config, path.absolute(), temporary=temporary)
    except ReplayError as error:
        sys.exit(f"replaybank: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        if temporary:
            shutil.rmtree(path, ignore_errors=True)
    sys.stdout.flush()
    os._exit(0)  # All is saved, and the interpreter's own shutdown is not safe beside a thread that still compiles.


main()
