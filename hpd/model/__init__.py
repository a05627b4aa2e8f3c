"""What the scheduler works on: studies, trials and attempts, and its events and actions."""
