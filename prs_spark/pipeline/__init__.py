"""The `run` command, which executes a sequence of commands from a TOML file."""
