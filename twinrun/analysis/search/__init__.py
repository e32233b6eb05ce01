"""Which commit or setting to try next, and what a trial has shown."""
