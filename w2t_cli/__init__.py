"""The `w2t` command."""
