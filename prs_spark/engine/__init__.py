"""The workflows behind the commands. Each takes datasets and a transaction, and commits its result."""
