"""What people read: lines, tables, live progress and exports."""
