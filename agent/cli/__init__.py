"""The `vrambudget-agent` command. Each subcommand is the `command` of the module that has its name."""

import importlib

import click

from vrambudget import _errors as library

from ..errors import AgentError, InputError

# Here, so that --help need not import every command.
_COMMANDS = {
    "discover": "List this machine's GPUs, their memory and the node's labels.",
    "doctor": "Check what an install needs, and give the fix for each failure.",
    "run": "Run the node agent.",
    "top": "Show who uses each GPU's memory.",
    "nodes": "Show GPU memory across the cluster.",
    "cleanup": "Remove what the agent left on this node.",
}


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            raise click.ClickException(f"{error.name} is missing: run pip install 'vrambudget[agent]'") from None
        except (AgentError, library.VramBudgetError) as error:
            failure = _BadInput if isinstance(error, InputError | library.InputError) else click.ClickException
            raise failure(" ".join(str(error).splitlines())) from None


class _BadInput(click.ClickException):
    exit_code = 2


@click.group("vrambudget-agent", cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="vrambudget", prog_name="vrambudget-agent")
def main() -> None:
    """Offer the GPU memory that is really free to the Kubernetes scheduler."""
