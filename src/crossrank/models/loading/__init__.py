"""From a checkpoint's files to a rank's weights."""
