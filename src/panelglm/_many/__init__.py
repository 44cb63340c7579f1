"""The calls that make many fits, and their result."""
