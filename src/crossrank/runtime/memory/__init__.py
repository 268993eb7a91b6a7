"""Memory that several ranks map."""
