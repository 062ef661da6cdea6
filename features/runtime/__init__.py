"""What every other folder builds on: errors, the console, compiled code and the base class of settings."""
