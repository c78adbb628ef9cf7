import os
import shutil
import sys
import tempfile
from pathlib import Path

from replaybank.process.leftovers import remove_after_this_process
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


def main() -> None:
    config = parse_config()
    temporary = config.parent is not None and config.data_dir is None
    path = Path(tempfile.mkdtemp(prefix="replaybank-")) if temporary else config.data_dir or default_data_dir()
    if temporary:
        remove_after_this_process(path.absolute())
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
