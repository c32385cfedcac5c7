"""The state folder. docs/state.md describes its format."""
