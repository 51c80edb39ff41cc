"""Every use of a private name of torch's. Each was checked against torch 2.13."""
