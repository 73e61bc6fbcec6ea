"""Where and how a subject runs, and the guards around it."""
