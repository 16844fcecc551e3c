"""A small name service, through which the processes of a job exchange addresses and keys."""
