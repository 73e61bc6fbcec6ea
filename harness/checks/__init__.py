"""Op and optimizer checks: the only place where the oracle and a backend meet."""
