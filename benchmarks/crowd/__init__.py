"""Many connected clients, each on a connection of its own."""
