"""What runs in the user's interpreter: Python 3.9 or later, and the standard library only."""
