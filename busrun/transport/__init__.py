"""Sockets, keys and the connection file. The only package that imports zmq."""
