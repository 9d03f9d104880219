"""The entry point of the `shardwright` command."""

from shardwright.core.system.interrupts import ending_the_process


def main() -> None:
    with ending_the_process():
        from shardwright.cli.app import run  # Imports take long enough to be interrupted.

        run()
