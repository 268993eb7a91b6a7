"""What lies between islands."""
