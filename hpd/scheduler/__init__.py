"""The scheduler. `step(state, event)` changes the state and returns actions; it performs none.

Nothing here does I/O or reads a clock: time arrives with events.
"""
