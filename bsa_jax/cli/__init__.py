"""The `bsa` command: arguments, progress and exit codes."""
