"""The folders under runs/, in which a script that is given no bus has its own."""
