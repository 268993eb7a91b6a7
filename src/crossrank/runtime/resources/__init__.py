"""What the host allows a rank: CPUs, memory and address space."""
