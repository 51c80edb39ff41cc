"""Flower's side of the comparison, for its own environment: `flower_peer.py server|client PORT MEGABYTES ROUNDS`."""

import json
import sys
import time
from typing import Any

import flwr
import numpy as np

role, (port, megabytes, rounds) = sys.argv[1], map(int, sys.argv[2:])
address, longest = f"127.0.0.1:{port}", 2**30
weights = [np.ones(250_000, np.float32) for _ in range(megabytes)]


class Idle(flwr.client.NumPyClient):  # type: ignore[misc]
    def fit(self, parameters: Any, _config: Any) -> tuple[Any, int, dict[str, Any]]:
        return parameters, 1, {}


if role == "client":
    flwr.client.start_client(server_address=address, client=Idle().to_client(), grpc_max_message_length=longest)
else:
    ends: list[float] = []
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        initial_parameters=flwr.common.ndarrays_to_parameters(weights),
        evaluate_fn=lambda *_: ends.append(time.perf_counter()),
    )
    config = flwr.server.ServerConfig(num_rounds=rounds)
    flwr.server.start_server(server_address=address, config=config, strategy=strategy, grpc_max_message_length=longest)
    # The first round waits for the clients.
    print(json.dumps(np.diff(ends)[1:].tolist()))
