"""Damages copies of a state folder, and checks that none gives a wrong model in silence."""
