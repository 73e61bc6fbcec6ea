"""What op checks and optimizer checks share."""
