"""What the processes of a run say to each other, and the means by which they say it."""
