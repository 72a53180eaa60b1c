"""Options that several commands share, and `--help` in sections."""

from collections.abc import Callable
from typing import Any

import click

from fastseg.settings.model import GEOMETRY_GROUP, OPTIONS_BY_KEYWORD
from fastseg.settings.options import BOOLEAN, Option

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

RESOURCE_GROUP = "Resources"


class GroupedOption(click.Option):
    """An option that `GroupedCommand` lists under the heading `help_group`."""

    def __init__(self, *args: Any, help_group: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.help_group = help_group


class GroupedCommand(click.Command):
    """A command whose help has one section per `help_group`."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "help_group", "Options"), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def make_grouped_option(help_group: str | None, *flags: str, **attributes: Any) -> Decorator:
    return click.option(*flags, cls=GroupedOption, help_group=help_group, **attributes)


def make_settings_option(option: Option) -> Decorator:
    """Derive a click option. It yields unparsed text, or None so that a protocol's value holds."""
    choices = "|".join(map(str, option.value_type.choices))
    shows_default = option.default and "[default:" not in option.help
    return make_grouped_option(
        option.help_group,
        option.flag,
        default=None,
        metavar=option.metavar or choices,
        help=f"{option.help}  [default: {option.default}]" if shows_default else option.help,
        **({"is_flag": True} if option.value_type is BOOLEAN else {}),
    )


def combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that adds all `options`, in order."""

    def add_options(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


def make_choice(*choices: str) -> click.Choice:
    return click.Choice(choices, case_sensitive=False)


def make_memory_option(help: str) -> Decorator:
    return make_grouped_option(RESOURCE_GROUP, "--memory", metavar="SIZE", help=help)


case_options = combine_options(
    click.option(
        "--skip-missing", is_flag=True, help="Leave out the cases that no method has predicted."
    ),
    click.option(
        "--split-frames", is_flag=True, help="Make each time point of a 4D file a case of its own."
    ),
)
workers_option = make_grouped_option(
    RESOURCE_GROUP,
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="The number of cores to use.  [default: all available]",
)
images_option = make_grouped_option(
    GEOMETRY_GROUP,
    "--images",
    metavar="PATH",
    help="The scans, as volumes or DICOM series. RTSTRUCT and cropped files take their grids.",
)
settings_options = combine_options(*map(make_settings_option, OPTIONS_BY_KEYWORD.values()))
