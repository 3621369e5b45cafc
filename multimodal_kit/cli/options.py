"""Arguments that several commands take, and the agent and the store that they name."""

import os
from argparse import ArgumentParser, Namespace

import multimodal_kit as kit
from multimodal_kit.errors import ConfigurationError

KEY = "MULTIMODAL_KIT_KEY"  # not an argument, which every user of the machine could see


def add_conversation_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default="local", help="provider:name (default: %(default)s)")
    parser.add_argument("--instructions", metavar="TEXT", help="for the model")
    parser.add_argument(
        "--store", metavar="DIR", help=f"keep conversations here, encrypted with ${KEY} if set"
    )
    parser.add_argument("--user", default="default", help="whose they are (default: %(default)s)")


def agent(arguments: Namespace, *, speaks: bool = False) -> "kit.Agent":
    return kit.Agent(
        arguments.model,
        instructions=arguments.instructions,
        ocr=kit.adapters.LocalOcr(),
        transcriber=kit.adapters.LocalTranscriber(),
        speaker=kit.adapters.LocalSpeaker() if speaks else None,
    )


def store(arguments: Namespace) -> "kit.Store":
    return kit.Store(arguments.store, encryption_key=_key()) if arguments.store else kit.Store()


def add_store_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "store", metavar="STORE", help=f"a folder or URL; its key, if any, is read from ${KEY}"
    )
    parser.add_argument("--database", metavar="URL", help="postgresql://... or an SQLite file")


def existing_store(arguments: Namespace, limits: "kit.Limits | None" = None) -> "kit.Store":
    """The store that the arguments name. It must exist, or a mistyped path would make an empty one."""
    database = arguments.database or os.path.join(arguments.store, "store.db")
    is_file = "://" not in database and "=" not in database
    if is_file and not os.path.isfile(os.path.expanduser(database)):
        raise ConfigurationError(f"There is no store at {arguments.database or arguments.store}.")
    return kit.Store(
        arguments.store, database=arguments.database, encryption_key=_key(), limits=limits
    )


def _key() -> str | None:
    return os.environ.get(KEY) or None
