"""One module per command. Each validates its options, opens its inputs, and calls the engine."""
