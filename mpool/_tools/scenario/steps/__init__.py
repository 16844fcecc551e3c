"""What each step does, and the state of a replay that the steps share."""
