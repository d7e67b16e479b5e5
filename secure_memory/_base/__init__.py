"""What every part needs: the clock, files, input checks and logging."""
