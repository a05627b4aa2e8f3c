"""Makes a trial's random numbers the same in every attempt, and carries them over a resume."""
