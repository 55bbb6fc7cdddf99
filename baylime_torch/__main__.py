"""`python -m baylime_torch` is the `baylime` command."""

from .cli import main

main()
