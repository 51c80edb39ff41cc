"""`profile`: where the time of a running loop's steps goes."""
