"""The hub of a bus: pure state, and the server loop and journal around it."""
