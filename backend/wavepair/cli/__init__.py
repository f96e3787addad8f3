"""The `wavepair` command. docs/command-line.md is its manual."""
