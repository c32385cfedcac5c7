"""The commands and their flags. Each imports what it needs, since torch takes seconds to load."""
