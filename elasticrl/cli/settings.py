"""The options that choose a config, for every command that takes one."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elasticrl.config import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings to change")
    add_config_file_arguments(parser)


def add_config_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-name",
        "-cn",
        default="nethack",
        metavar="NAME",
        help="a shipped config or one in --config-path (default: %(default)s)",
    )
    parser.add_argument(
        "--config-path",
        "-cp",
        metavar="FOLDER",
        help="where your own YAML files are, relative to the working directory",
    )


def config_from(args: argparse.Namespace, *more: str) -> "Config":
    from elasticrl.config import load_config

    return load_config(args.config_name, args.config_path, [*args.overrides, *more])
