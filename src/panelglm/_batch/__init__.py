"""The engine behind many fits of one model, and the bootstrap."""
