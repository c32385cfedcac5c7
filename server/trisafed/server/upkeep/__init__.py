"""What an operator does to a state folder: verify, back up, restore and recover it."""
