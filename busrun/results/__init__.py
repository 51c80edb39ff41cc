"""The runs in a folder: what each has come to, giving their disk space back, and sending them to a tracker."""
