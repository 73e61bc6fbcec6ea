"""Case files to typed, immutable `Case` objects. Nothing here imports torch."""
