"""One module for each subcommand of `baylime`. None imports torch until it runs."""
