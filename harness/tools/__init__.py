"""What is built on top of checks: hunts, mutants, saved failures and model scans."""
