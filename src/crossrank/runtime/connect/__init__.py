"""How ranks find each other, their control connections, and which transport each pair uses."""
