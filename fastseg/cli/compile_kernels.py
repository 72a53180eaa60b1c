"""`fastseg compile-kernels`."""

import click


@click.command("compile-kernels", short_help="Compile every kernel now, as for a container image.")
def command() -> None:
    """Compile every kernel into the cache, so that later runs start without compiling.

    The cache may then be made read-only. NUMBA_CACHE_DIR selects its directory.
    """
    from fastseg.kernels.compiler import compile_all_kernels

    click.echo(f"{compile_all_kernels()} kernels are compiled.")
