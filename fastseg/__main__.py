"""`python -m fastseg` is the `fastseg` command."""

from fastseg.cli import main

if __name__ == "__main__":
    main(prog_name="fastseg")
