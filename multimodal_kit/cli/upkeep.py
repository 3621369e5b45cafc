"""`multimodal-kit store`: list, export, check, sweep and copy a store, and rotate its key.

Each action is a thin layer over a method of `store.maintenance`. Keys come from the environment,
because other users of a machine can see a command's arguments.
"""

import argparse
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import multimodal_kit as kit
from multimodal_kit.cli.options import KEY, add_store_arguments, existing_store
from multimodal_kit.errors import ConfigurationError

_NEW_KEY = "MULTIMODAL_KIT_NEW_KEY"
_DAY = 24 * 3600


def add_parsers(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("store", help="look after a store")
    add = partial(_add_command, parser.add_subparsers(required=True, metavar="ACTION").add_parser)

    command = add(sessions, "list sessions as lines of JSON, the last to be used first")
    command.add_argument("--user", help="only this user's")
    command.add_argument("--limit", type=int, default=50, help="(default: %(default)s)")

    command = add(export, "write a user's data, with its media, to a ZIP archive")
    command.add_argument("archive", metavar="ARCHIVE")
    command.add_argument("--user", required=True)
    command.add_argument("--session", metavar="ID", help="only this session")

    add(check, "read everything, and name what is damaged")

    command = add(sweep, "erase what has expired, and blobs that nothing names")
    for name in ("session", "trace"):
        command.add_argument(f"--{name}-days", type=float, help=f"erase {name}s older than this")

    command = add(copy, f"copy everything to an empty store, encrypted with ${_NEW_KEY} if set")
    command.add_argument("target", metavar="TARGET")
    command.add_argument("--target-database", metavar="URL")
    command.add_argument("--decrypt", action="store_true", help="allow a plain copy")

    add(rotate_key, f"replace the key in ${KEY} with the one in ${_NEW_KEY}")


def _add_command(
    add_parser: Callable[..., argparse.ArgumentParser], run: Callable[..., object], summary: str
) -> argparse.ArgumentParser:
    parser = add_parser(run.__name__.replace("_", "-"), help=summary, description=summary)
    add_store_arguments(parser)
    parser.set_defaults(run=run)
    return parser


async def sessions(arguments: argparse.Namespace) -> None:
    async with existing_store(arguments) as store:
        page = await store.maintenance.sessions(user=arguments.user, limit=arguments.limit)
    for summary in page.items:
        print(json.dumps(asdict(summary), default=str))


async def export(arguments: argparse.Namespace) -> None:
    async with existing_store(arguments) as store:
        await store.maintenance.export(
            arguments.archive, user=arguments.user, session=arguments.session
        )
    print(f"Wrote {arguments.archive}.")


async def check(arguments: argparse.Namespace) -> int:
    async with existing_store(arguments) as store:
        problems = await store.maintenance.check()
    for problem in problems:
        place = f"session {problem.session_id!r}" if problem.session_id else "library"
        print(f"user {problem.user!r}, {place}: {problem.cause}")
    print(f"Problems found: {len(problems)}.")
    return 1 if problems else 0


async def sweep(arguments: argparse.Namespace) -> None:
    days = arguments.session_days, arguments.trace_days
    session, trace = (None if count is None else count * _DAY for count in days)
    limits = kit.Limits(session_retention=session, trace_retention=trace)
    async with existing_store(arguments, limits) as store:
        swept = await store.maintenance.sweep()
    print("Removed:", ", ".join(f"{name} {count:,}" for name, count in asdict(swept).items()) + ".")


async def copy(arguments: argparse.Namespace) -> int:
    key = os.environ.get(_NEW_KEY) or None
    if os.environ.get(KEY) and not key and not arguments.decrypt:
        raise ConfigurationError(
            f"The copy would not be encrypted. Set {_NEW_KEY}, or add --decrypt."
        )
    target = kit.Store(arguments.target, database=arguments.target_database, encryption_key=key)
    async with existing_store(arguments) as store, target:
        copied = await store.maintenance.copy_to(target)
    print(f"Copied {copied.rows:,} rows, with their media.")
    if copied.damaged:
        print(f"Damaged files left out: {copied.damaged}. `multimodal-kit store check` names them.")
    return 1 if copied.damaged else 0


async def rotate_key(arguments: argparse.Namespace) -> None:
    if not (key := os.environ.get(_NEW_KEY)):
        raise ConfigurationError(f"Put the new key in {_NEW_KEY}, as 64 hexadecimal digits.")
    async with existing_store(arguments) as store:
        await store.maintenance.rotate_key(key)
    print("From now on only the new key opens the store.")
