"""How messages travel: over Unix sockets between a rank and its workers, and over gloo between ranks."""
