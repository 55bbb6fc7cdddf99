"""Reading the folders of results that `audit` writes: patterns, the report and comparisons."""
