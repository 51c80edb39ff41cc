"""What people read: lines, tables and live progress."""
