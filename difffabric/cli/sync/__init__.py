"""`difffabric sync`: the commands for a parameter server."""

import typer

from difffabric.cli.sync import compare, serve, train

app = typer.Typer(
    help="Learn when a parameter server should release its workers.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
app.command("train")(train.command)
app.command("compare")(compare.command)
app.command("serve")(serve.command)
