"""A federation under kills, partitions and packet loss, checked against its clients' ledgers."""
