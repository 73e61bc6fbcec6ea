"""Cases to checks and shards. Planning never looks at the hardware, and never imports torch."""
