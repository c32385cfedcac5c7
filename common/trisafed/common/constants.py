"""Numbers that several packages share. Importing them loads no library."""

GIVE_UP_SECONDS = 86400  # how long a client tries to reach its server
GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly, and have no period
