"""One file for each model family, which puts its layers together."""
