"""The `replaybank` command."""

import argparse
import json
import os
import sys
from contextlib import suppress
from typing import Any

from .. import __version__
from ..client import Client, connect
from ..local import server_command
from ..process.arguments import ArgumentParser
from ..protocol.errors import Conflict, ReplayError
from . import report


def _ls(client: Client, arguments: argparse.Namespace) -> tuple[Any, str]:
    buffers = list(client.buffers().values())
    return buffers, report.buffer_table(buffers)


def _info(client: Client, arguments: argparse.Namespace) -> tuple[Any, str]:
    info = client.buffer(arguments.name, timeout=0).info(arguments.field)
    return info, report.buffer_page(info)


def _rm(client: Client, arguments: argparse.Namespace) -> tuple[Any, str]:
    names = list(dict.fromkeys(arguments.names))
    for name in names:  # A mistyped name stops the command before anything is deleted.
        with suppress(Conflict):  # A damaged buffer can be deleted too.
            client.buffer(name, timeout=0)
    snapshots = sum(len(client.snapshots(name)) for name in names)
    for name in names:
        client.delete(name)
    return {"deleted": names}, f"Deleted {', '.join(names)}{f', with {snapshots} snapshots' if snapshots else ''}."


def _snapshot(client: Client, arguments: argparse.Namespace) -> tuple[Any, str]:
    info = client.buffer(arguments.name, timeout=0).snapshot(arguments.label, replace=arguments.replace)
    return info, f"Kept {info['size']:,} rows of {arguments.name} as {arguments.label}."


def _snapshots(client: Client, arguments: argparse.Namespace) -> tuple[Any, str]:
    snapshots = client.snapshots(arguments.name)
    return snapshots, report.snapshot_table(snapshots)


def _drop_snapshot(client: Client, arguments: argparse.Namespace) -> tuple[Any, str]:
    client.buffer(arguments.name, timeout=0).drop_snapshot(arguments.label)
    return {"dropped": arguments.label}, f"Dropped {arguments.label}."


def _restore(client: Client, arguments: argparse.Namespace) -> tuple[Any, str]:
    info = client.restore(arguments.name, arguments.label, into=arguments.into).info()
    return info, f"Restored {info['size']:,} rows into {info['name']}."


def _export(client: Client, arguments: argparse.Namespace) -> tuple[Any, str]:
    exported = client.buffer(arguments.name, timeout=0).export(arguments.path, overwrite=arguments.overwrite)
    return exported._asdict(), f"Exported {exported.rows:,} rows to {arguments.path}."


def _import(client: Client, arguments: argparse.Namespace) -> tuple[Any, str]:
    keys = ("capacity", "kind", "max_bytes", "if_exists", "extras")
    options = {key: value for key in keys if (value := getattr(arguments, key)) is not None}
    info = client.import_dataset(arguments.name, arguments.path, **options).info()
    return info, f"Imported {info['counters']['appended']:,} rows into {arguments.name}."


def _parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(prog="replaybank", description="An experience replay service.")
    parser.add_argument("--version", action="version", version=f"replaybank {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("serve", help="run the server (see serve --help)")
    summary = "rebuild a damaged buffer from its readable rows, while the server is stopped"
    salvage = commands.add_parser("salvage", help=summary, description=summary)
    salvage.add_argument("name")
    salvage.add_argument("--data-dir", help="as for serve")
    shared = ArgumentParser(add_help=False)
    shared.add_argument("--url", help="the server [REPLAYBANK_URL, or http://127.0.0.1:8470]")
    shared.add_argument("--token", help="its token [REPLAYBANK_TOKEN]")
    shared.add_argument("--ca-file", help="certificates to trust [REPLAYBANK_CA_FILE]")
    shared.add_argument("--timeout", type=float, default=2, help="seconds to retry an unreachable server [2]")
    shared.add_argument("--json", action="store_true", help="print JSON")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, parents=[shared], help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    command("ls", _ls, "list the buffers")
    info = command("info", _info, "show one buffer")
    info.add_argument("name")
    info.add_argument("--field", action="append", default=[], help="add a field's episode statistics; may be repeated")
    command("rm", _rm, "delete buffers, with their rows and snapshots").add_argument("names", nargs="+", metavar="name")
    snapshot = command("snapshot", _snapshot, "keep a buffer's exact state on the server's disk")
    command("snapshots", _snapshots, "list a buffer's snapshots").add_argument("name")
    drop = command("drop-snapshot", _drop_snapshot, "delete a snapshot")
    restore = command("restore", _restore, "make a buffer what it was at a snapshot, or fork that")
    for labelled in (snapshot, drop, restore):
        labelled.add_argument("name")
        labelled.add_argument("label")
    snapshot.add_argument("--replace", action="store_true", help="drop a snapshot that has this label")
    restore.add_argument("--into", help="a free name for a fork [none: the buffer itself goes back]")
    export = command("export", _export, "write a buffer to an .npz file")
    export.add_argument("name")
    export.add_argument("path")
    export.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    load = command("import", _import, "make a buffer from an export, a D4RL-style file or a Minari dataset")
    load.add_argument("name")
    load.add_argument("path", help="an .npz or HDF5 file, or a Minari dataset's folder or local id")
    load.add_argument("--capacity", type=int, help="[the export's, and enough for every row]")
    load.add_argument("--kind", choices=["circular", "prioritized", "queue"], help="[the export's, or circular]")
    load.add_argument("--max-bytes", help="like 2GB [the export's, or no limit]")
    load.add_argument("--if-exists", choices=["error", "replace"], help="if the name is taken [error]")
    load.add_argument("--no-extras", dest="extras", action="store_false", help="leave out infos and other extra arrays")
    return parser


def _become_server(flags: list[str]) -> None:
    # Every account can read a process's arguments, so the token goes on in the environment.
    parser = ArgumentParser(prog="replaybank serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--token")
    known, flags = parser.parse_known_args(flags)
    if known.token is not None:
        os.environ["REPLAYBANK_TOKEN"] = known.token
    command = server_command()
    os.execv(command[0], [*command, *flags])


def main() -> None:
    try:
        if sys.argv[1:2] == ["serve"]:
            _become_server(sys.argv[2:])
        arguments = _parser().parse_args()
        if "data_dir" in arguments:
            place = [f"--data-dir={arguments.data_dir}"] if arguments.data_dir else []
            _become_server([f"--salvage={arguments.name}", *place])
        client = connect(arguments.url, token=arguments.token, timeout=arguments.timeout, ca_file=arguments.ca_file)
        result, text = arguments.run(client, arguments)
    except (ReplayError, OSError) as error:
        sys.exit(f"replaybank: {report.printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(json.dumps(result, indent=2) if arguments.json else text)
